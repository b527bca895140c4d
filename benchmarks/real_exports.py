"""`init` and `validate` on real models from both of PyTorch's exporters: plain, optimized and quantized.

python -m benchmarks.real_exports FOLDER

The exports are kept in FOLDER, and made only once. The referee is ONNX Runtime's session on the whole file.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime

from repotool.config import parse_config
from repotool.config.schema import batch_axis, model_dims

_MODELS = {
    "encoder": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", ["last_hidden_state", "pooler_output"]),
    "classifier": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", ["logits"]),
    "cnn": ("microsoft/resnet-50", "AutoModelForImageClassification", ["logits"]),
}


def export(kind: str, path: Path, *, dynamo: bool) -> None:
    import torch
    import transformers

    name, loader, outputs = _MODELS[kind]
    network = getattr(transformers, loader).from_pretrained(name, attn_implementation="eager").eval()
    example = {"pixel_values": torch.rand(2, 3, 224, 224)}
    axes = {0: "batch"}
    if kind != "cnn":
        example = {key: torch.ones(2, 9, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
        axes[1] = "sequence"

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *tensors: Any) -> Any:
            result = self.network(**dict(zip(example, tensors, strict=True)))
            return tuple(result[output] for output in outputs)

    # The outputs' axes are left to the exporter, as they often are. It then names sizes that it didn't work out.
    options: dict[str, Any] = {"dynamic_axes": dict.fromkeys(example, axes), "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes for _ in example),), "external_data": False, "verbose": False}
    arguments = tuple(example.values())
    torch.onnx.export(
        Plain().eval(), arguments, path, input_names=list(example), output_names=outputs, dynamo=dynamo, **options
    )


def optimize(kind: str, source: Path, path: Path) -> None:
    if kind == "cnn":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    else:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(source), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def quantize(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer transposes weights, and then trips over their declared shapes.
    quantize_dynamic(model, path, weight_type=QuantType.QUInt8)


def exports(folder: Path) -> Iterator[Path]:
    for kind in _MODELS:
        for exporter in ("torchscript", "dynamo"):
            plain, optimized, quantized = (
                folder / f"{kind}_{exporter}_{form}.onnx" for form in ("plain", "optimized", "quantized")
            )
            if not plain.exists():
                export(kind, plain, dynamo=exporter == "dynamo")
            if not optimized.exists():
                optimize(kind, plain, optimized)
            if not quantized.exists():
                quantize(plain, quantized)
            yield from (plain, optimized, quantized)


def reported_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tensors = (*session.get_inputs(), *session.get_outputs())
    return {each.name: tuple(size if isinstance(size, int) else -1 for size in each.shape) for each in tensors}


def agrees(path: Path) -> bool:
    with tempfile.TemporaryDirectory() as repository:
        command = [sys.executable, "-m", "repotool"]
        subprocess.run([*command, "init", path, "--repo", repository, "--name", "m"], check=True, capture_output=True)
        config = parse_config((Path(repository) / "m" / "config.pbtxt").read_text())
        status = subprocess.run([*command, "validate", repository, "--strict"], capture_output=True).returncode
    written = {each.name: (*batch_axis(config), *model_dims(each)) for each in config.input}
    outputs = {each.name: (*batch_axis(config), *model_dims(each)) for each in config.output}
    is_same = written | outputs == reported_shapes(path)
    verdict = f"{'as' if is_same else 'NOT as'} reported; validate exits {status}"
    print(f"{path.stem}: max_batch_size {config.max_batch_size}, {outputs}, {verdict}", flush=True)
    return is_same and not status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    results = [agrees(path) for path in exports(folder)]
    print(f"{sum(results)} of {len(results)} exports agree")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

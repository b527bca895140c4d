"""The accuracy of `repotool quantize` on its defaults, judged by ONNX Runtime on samples that the command never saw.

Usage: python -m benchmarks.quantize_accuracy DIR [--models minilm ...] [--precisions fp8 ...] [--dynamo]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.quantize_inputs import MODELS, prepare
from repotool.tensors.compare import cosines

_BATCH = 20
_MOST_FOR_A_COSINE = 200


def run_model(model: Path, data: dict[str, np.ndarray]) -> np.ndarray:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [tensor.name for tensor in session.get_inputs()]
    starts = range(0, len(data[names[0]]), _BATCH)
    outputs = [session.run(None, {name: data[name][at : at + _BATCH] for name in names})[0] for at in starts]
    output = np.concatenate(outputs)
    return output if output.ndim == 2 else (output * data["attention_mask"][..., np.newaxis]).sum(axis=1)


def describe(name: str, expected: np.ndarray, actual: np.ndarray) -> str:
    if name == "minilm":
        return f"mean cosine of the pooled embedding {cosines(expected, actual).mean():.4f} on {len(actual)}"
    agrees = expected.argmax(axis=1) == actual.argmax(axis=1)
    is_sure = np.exp(expected - expected.max(axis=1, keepdims=True)).sum(axis=1) < 2
    return (
        f"top-1 {agrees[is_sure].mean():.1%} on {is_sure.sum()} over 0.5, and {agrees.mean():.1%} on all {agrees.size}"
    )


def quantize(model: Path, data: Path, output: Path, *flags: str) -> tuple[dict, float]:
    """The command's result, and its seconds from start to exit."""
    command = [sys.executable, "-m", "repotool", "quantize", model, "--calibration", data, "-o", output, *flags]
    start = time.perf_counter()
    finished = subprocess.run([*command, "--force", "--format", "json"], capture_output=True, text=True)
    if not finished.stdout:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["fp8", "int8"])
    parser.add_argument("--dynamo", action="store_true", help="Export with PyTorch's newer exporter.")
    options = parser.parse_args()
    for name in options.models:
        model, given, unseen = prepare(options.folder, name, dynamo=options.dynamo)
        data = {
            key: array[: _MOST_FOR_A_COSINE if name == "minilm" else None] for key, array in np.load(unseen).items()
        }
        cache = options.folder / f"{name}_expected.npy"
        if not cache.exists():
            np.save(cache, run_model(model, data))
        expected = np.load(cache)
        for precision in options.precisions:
            output = model.with_name(f"{model.stem}_{precision}.onnx")
            result, _ = quantize(model, given, output, *(f"--{part}" for part in precision.split("+")))
            verdict = describe(name, expected, run_model(output, data)) if result["passed"] else result["faults"]
            share, left = result["quantized_weight_share"], len(result["float_layers"])
            print(f"{model.stem} {precision}: {share:.1%} of weights ({left} layers in float), {verdict}", flush=True)


if __name__ == "__main__":
    main()

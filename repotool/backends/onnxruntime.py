"""The ONNX Runtime backend."""

from collections.abc import Iterator
from operator import attrgetter

from repotool.backends.completion import add_batcher, fill_lists, lacks_tensors
from repotool.backends.releases import GENERAL_IMAGE
from repotool.backends.spec import SWITCH, WHOLE_NUMBER, BackendSpec, ConfigFault, ModelKind, ParameterValues
from repotool.config import ModelConfig
from repotool.formats.signature import ModelFormat, Signature
from repotool.spelling import did_you_mean
from repotool.tensors.spec import VARIABLE

_ACCELERATORS = {"gpu_execution_accelerator": ("tensorrt", "cuda"), "cpu_execution_accelerator": ("openvino",)}


def can_batch(signature: Signature) -> bool:
    tensors = (*signature.required_inputs, *signature.outputs)
    return all(tensor.shape is None or tensor.shape[:1] == (VARIABLE,) for tensor in tensors)


def _complete(config: ModelConfig, signature: Signature, default_max_batch_size: int) -> None:
    if not lacks_tensors(config):
        return
    if can_batch(signature):
        config.max_batch_size = config.max_batch_size or default_max_batch_size
        add_batcher(config, config.max_batch_size)
    by_name = attrgetter("name")
    fill_lists(config, sorted(signature.required_inputs, key=by_name), sorted(signature.outputs, key=by_name))


def _check_accelerators(config: ModelConfig, release: str | None) -> Iterator[ConfigFault]:
    groups = config.instance_group
    on_cpu = bool(groups) and all(group.kind == group.KIND_CPU for group in groups)
    for side, names in _ACCELERATORS.items():
        for index, accelerator in enumerate(getattr(config.optimization.execution_accelerators, side)):
            if accelerator.name not in names and not (on_cpu and side.startswith("gpu")):
                where = ("optimization", "execution_accelerators", side, index, "name")
                message = f"ONNX Runtime has no {side} '{accelerator.name}'."
                yield ConfigFault("invalid-parameter", where, message, did_you_mean(accelerator.name, names))


SPEC = BackendSpec(
    "onnxruntime",
    "ONNX Runtime",
    aliases=("onnx", "ort"),
    kinds=(ModelKind("onnxruntime", "model.onnx", ModelFormat.ONNX, "onnxruntime_onnx", "either"),),
    is_inferred=True,
    is_checked=True,
    parameters={
        "intra_op_thread_count": WHOLE_NUMBER,
        "inter_op_thread_count": WHOLE_NUMBER,
        "execution_mode": ParameterValues(r"\s*[01](\D.*)?", "0 (sequential) or 1 (parallel)"),
        "enable_mem_arena": SWITCH,
        "enable_mem_pattern": SWITCH,
    },
    check_config=_check_accelerators,
    refuses_repeated_inputs=True,
    needs_exact_inputs=True,
    complete=_complete,
    depends_on_file=lacks_tensors,
    fills_only_blanks=True,
    completes_tensors=False,
    default_cpu_instances=2,
    thread_parameter="intra_op_thread_count",
    images=(GENERAL_IMAGE,),
)

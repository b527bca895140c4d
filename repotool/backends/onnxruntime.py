"""The ONNX Runtime backend."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from repotool.backends.completion import add_batcher, fill_lists, lacks_tensors
from repotool.backends.hash_order import in_hash_order
from repotool.backends.onnxruntime_settings import PARAMETERS, check_settings
from repotool.backends.releases import GENERAL_IMAGE, find_release, version_key
from repotool.backends.spec import BackendSpec, ModelKind
from repotool.config import ModelConfig
from repotool.formats.errors import SignatureUnavailableError, WrongFormatError
from repotool.formats.opening import open_model_file
from repotool.formats.reading import read_declared_signature
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.tensors.spec import VARIABLE

BF16_SINCE = "26.03"
UNOPTIMIZED = 2  # As `optimization.graph.level`.
# Until this ONNX Runtime, the shapes after these operators were not inferred again once constants had been folded.
_KEEPS_SIZES_SINCE = (1, 24)
_LOSING_OPERATORS = ("GreaterOrEqual", "LessOrEqual", "GroupNormalization", "OneHot")


def can_batch(signature: Signature) -> bool:
    return not unbatchable(signature, (*signature.required_inputs, *signature.outputs))


def unbatchable(signature: Signature, tensors: tuple[ModelTensor, ...]) -> list[ModelTensor]:
    """A tensor of unknown rank is a scalar to Triton, unless its own ONNX Runtime may know the rank."""
    known = (each for each in tensors if each.shape is not None or each.name not in signature.unsure_outputs)
    return [tensor for tensor in known if (tensor.shape or ())[:1] != (VARIABLE,)]


def _read_file(path: Path, config: ModelConfig, release: str | None) -> Signature:
    from repotool.formats.onnx_session import with_session_outputs

    if path.suffix.lower() == ".ort" and path.is_file():
        with open_model_file(path) as file:
            if re.match(rb"(?s).{4}ORTM", file.read(8)):
                raise SignatureUnavailableError(path, "is in ONNX Runtime's own format, which repotool doesn't read.")
        fault = "is not in ONNX Runtime's own format, which is what the suffix .ort makes it read."
        raise WrongFormatError(path, fault, f"Rename it to {path.stem}.onnx, in default_model_filename too.")
    runtime = find_release(release).least_onnx_runtime if release else None
    return with_session_outputs(
        read_declared_signature(path, ModelFormat.ONNX),
        optimize=config.optimization.graph.level != UNOPTIMIZED,
        lost_at=_LOSING_OPERATORS if runtime and version_key(runtime) < _KEEPS_SIZES_SINCE else (),
    )


def _complete(config: ModelConfig, signature: Signature, default_max_batch_size: int) -> None:
    if not lacks_tensors(config):
        return
    if can_batch(signature):
        config.max_batch_size = config.max_batch_size or default_max_batch_size
        add_batcher(config, config.max_batch_size)
    fill_lists(config, _as_listed(signature, signature.required_inputs), _as_listed(signature, signature.outputs))


def _as_listed(signature: Signature, tensors: tuple[ModelTensor, ...]) -> Iterator[ModelTensor]:
    by_name = {tensor.name: tensor for tensor in tensors}
    for name in in_hash_order(by_name):
        is_scalar = by_name[name].shape is None and name not in signature.unsure_outputs
        yield replace(by_name[name], shape=()) if is_scalar else by_name[name]


SPEC = BackendSpec(
    "onnxruntime",
    "ONNX Runtime",
    aliases=("onnx", "ort"),
    kinds=(ModelKind("onnxruntime", "model.onnx", ModelFormat.ONNX, "onnxruntime_onnx", "either"),),
    read_file=_read_file,
    is_inferred=True,
    is_checked=True,
    parameters=PARAMETERS,
    check_config=check_settings,
    refuses_repeated_inputs=True,
    needs_exact_inputs=True,
    complete=_complete,
    depends_on_file=lacks_tensors,
    fills_only_blanks=True,
    completes_tensors=False,
    default_cpu_instances=2,
    embedded_optimizations=("graph.level", "execution_accelerators.gpu_execution_accelerator"),
    thread_parameter="intra_op_thread_count",
    images=(GENERAL_IMAGE,),
)

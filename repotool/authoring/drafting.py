"""From a model file to everything that its folder needs. Nothing is written here."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from repotool.authoring.batch_axis import DEFAULT_MAX_BATCH_SIZE, Batching, choose_batching
from repotool.authoring.configs import (
    KIND_BY_FORMAT,
    config_text,
    ragged_config_text,
    require_servable,
    self_describing_config_text,
)
from repotool.authoring.hints import Hints, apply_hints, require_complete
from repotool.backends.onnxruntime import BF16_SINCE
from repotool.backends.pytorch import CALL_PATHS_SINCE
from repotool.errors import RepotoolError
from repotool.formats.errors import SignatureUnavailableError
from repotool.formats.onnx_rows import RowTrial
from repotool.formats.opening import data_file_faults, open_model_file
from repotool.formats.python import CLASS_NAME, read_python_model
from repotool.formats.ragged import is_ragged
from repotool.formats.reading import read_signature
from repotool.formats.sidecar import PlanRuntime, SidecarError, sidecar_path
from repotool.formats.signature import ModelFormat, Signature
from repotool.formats.tensorflow import CONVERSION_ADVICE
from repotool.formats.tensorrt_plan import plan_runtime
from repotool.formats.torch_types import with_call_names
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE

_LONGEST_NAME = 200


@dataclass(frozen=True)
class Draft:
    name: str
    config_text: str
    files: Mapping[str, Path | str]  # By their place in the version folder: a file to bring, or text to write.
    notes: tuple[str, ...] = ()


def draft_model(path: Path, name: str | None = None, hints: Hints | None = None) -> Draft:
    """Raises RepotoolError for a file that can't be read, or that no config would make Triton serve."""
    signature = read_model(path)
    require_compiled(signature)
    return draft_from_signature(signature, name or default_name(path), hints or Hints())


def read_model(path: Path) -> Signature:
    """The signature of a file that is whole, and of a kind that Triton has a backend for."""
    try:
        signature = read_signature(path)
    except SignatureUnavailableError as error:
        if isinstance(error, SidecarError) or not _is_plan(path):
            raise
        # With no GPU to open it, flags or a config that is already there can still describe it.
        return Signature(path, ModelFormat.TENSORRT, inputs_known=False, outputs_known=False)
    for fault in data_file_faults(signature):
        raise fault
    if (session := signature.session_fault) and session.kind == "invalid":
        refusal = f"ONNX Runtime {session.runtime_version} refuses {path}: {session.reason}."
        raise RepotoolError(refusal, "Export the model again, with its weights.")
    if signature.format is ModelFormat.TENSORFLOW:
        raise RepotoolError(f"{path} is taken for a TensorFlow model.", CONVERSION_ADVICE)
    if signature.format is ModelFormat.PYTHON:
        model = read_python_model(path)
        if model.methods_known and "execute" not in model.methods:
            raise RepotoolError(
                f"{path} defines no class {CLASS_NAME} with an `execute` method.",
                "`repotool init --scaffold python --name NAME` writes one to start from.",
            )
    require_servable(signature)
    return signature


def require_compiled(signature: Signature) -> None:
    if signature.format is ModelFormat.TORCH_EXPORT:
        raise RepotoolError(
            f"{signature.path} is a plain torch.export program, and Triton loads only compiled AOTInductor packages.",
            "Compile it: `repotool init FILE --repo DIR --compile`.",
        )


def draft_from_signature(signature: Signature, name: str, hints: Hints, filename: str = "") -> Draft:
    check_name(name)
    files = version_files(signature, filename)
    if _describes_itself(signature, hints):
        text = self_describing_config_text(name, hints.max_batch_size or 0, filename)
        return Draft(name, text, files, ("auto_complete_config in model.py is left to supply the tensors.",))
    if is_ragged(signature):
        if hints.inputs or hints.outputs or hints.example or hints.max_batch_size == 0:
            raise RepotoolError(
                "A ragged model takes batches of any length.", "Leave out the flags that say otherwise."
            )
        size = hints.max_batch_size or DEFAULT_MAX_BATCH_SIZE
        return Draft(name, ragged_config_text(signature, name, size, filename), files)
    is_unread_plan = signature.format is ModelFormat.TENSORRT and not signature.inputs_known
    if is_unread_plan and hints.max_batch_size is None:
        raise RepotoolError(
            f"{signature.path} is a TensorRT plan with no sidecar, and it can't be opened on this machine.",
            "Run this with the GPU and the TensorRT that built it. Or describe it: --max-batch-size N, as in its "
            "profile, with --input NAME:TYPE:DIMS and --output NAME:TYPE:DIMS for every tensor.",
        )
    signature = apply_hints(signature, hints)
    if hints.trial_run:
        from repotool.authoring.torch_tools import with_observed_outputs

        signature = with_observed_outputs(signature)
    require_complete(signature)
    require_servable(signature)
    signature = with_call_names(signature)
    batching = choose_batching(signature, hints.max_batch_size)
    return Draft(name, config_text(signature, name, batching, filename), files, _notes(signature, batching))


def version_files(signature: Signature, filename: str = "") -> dict[str, Path]:
    """The model file and those that must lie beside it, by their names in a version folder."""
    filename = filename or KIND_BY_FORMAT[signature.format].filename
    source = signature.path
    files = {data.location: source.parent / data.location for data in signature.data_files}
    if signature.format is ModelFormat.OPENVINO:  # The weights are found by the name of the XML file.
        files = {str(Path(filename).with_suffix(".bin")): weights for weights in files.values()}
    if signature.format is ModelFormat.TENSORRT and sidecar_path(source).is_file():
        files[sidecar_path(Path(filename)).name] = sidecar_path(source)
    if filename in files:
        raise RepotoolError(
            f"{source} keeps its weights in a file named {filename}, the name that the model itself must take.",
            "Save it again with another name for the external data.",
        )
    return {**files, filename: source}


def default_name(path: Path) -> str:
    """The file's name, or for a file that already lies in `NAME/1/`, that name."""
    path = path.absolute()
    stem = path.parent.parent.name if path.stem == "model" and path.parent.name.isdecimal() else path.stem
    return re.sub(r"[^\w-]+", "_", stem).strip("_-") or "model"


def checkpoint_name(source: Path) -> str:
    """The last part of a folder's path, or of a name on the Hub."""
    return re.sub(r"[^\w.-]+", "_", (source.resolve() if source.exists() else source).name).strip("._-") or "model"


def check_name(name: str) -> None:
    is_folder_name = name.isprintable() and not re.search(r"^$|^[. ]|[/\\]| $", name)
    if not is_folder_name or len(name.encode()) > _LONGEST_NAME:
        raise RepotoolError(
            f"{name!r} can't be a model's name, which is also its folder's name and a part of its URL.",
            "Give --name with letters, digits, '_' and '-'.",
        )


def _is_plan(path: Path) -> bool:
    with open_model_file(path) as file:
        return plan_runtime(file.read(4)) is not None


def _describes_itself(signature: Signature, hints: Hints) -> bool:
    if signature.format is not ModelFormat.PYTHON or hints.inputs or hints.outputs or hints.example:
        return False
    return read_python_model(signature.path).auto_completes


def _notes(signature: Signature, batching: Batching) -> tuple[str, ...]:
    notes = [batching.advice]
    if guessed := [repr(tensor.name) for tensor in signature.inputs if tensor.traced_shape is not None]:
        assumption = "The first axis is taken for the batch; if it isn't, give --max-batch-size 0. "
        notes.append(
            f"The dims of {', '.join(guessed)} are those of one example. "
            f"{assumption if batching.max_batch_size else ''}"
            "Where a size varies, give --input with -1 there."
        )
    if signature.format is ModelFormat.ONNX:
        notes += _onnx_notes(signature)
    if any(tensor.name.startswith("KWARGS[") for tensor in signature.inputs):
        notes.append(f"Triton binds tensors by names such as KWARGS[x] from {CALL_PATHS_SINCE}; before, by INPUT__0.")
    if signature.details.get("runtime") == PlanRuntime.RTX:
        notes.append("This is a TensorRT-RTX plan. `repotool serve` runs it; Triton is not expected to.")
    if signature.format is ModelFormat.PYTHON:
        notes.append("Only this one file is used. Any module of your own that it imports belongs beside model.py.")
    return tuple(filter(None, notes))


def _onnx_notes(signature: Signature) -> Iterator[str]:
    if any(tensor.datatype is DataType.BF16 for tensor in (*signature.required_inputs, *signature.outputs)):
        yield f"BF16 inputs and outputs need Triton {BF16_SINCE} or later."
    for name, doubt in () if signature.session_fault else signature.unsure_outputs.items():
        yield f"The sizes of {name!r} are in doubt: {doubt}. If Triton refuses them, remove every `output`."
    if (fault := signature.session_fault) and fault.kind == "no kernel":
        yield f"It loads only on a GPU, if at all. On the CPU, ONNX Runtime says: {fault.reason}."
    elif fault:
        library = " Name the operator's library in model_operations." if fault.kind == "unknown operator" else ""
        yield f"The outputs' dims are as declared, since ONNX Runtime can't open the file: {fault.reason}.{library}"
    elif all((tensor.shape or ())[:1] == (VARIABLE,) for tensor in signature.required_inputs):
        for name in RowTrial(signature).squeezed_outputs():
            yield f"For one row, {name!r} loses an axis. Export it with the axis named, as in squeeze(-1)."

"""Whether a model's first axis is a batch axis, and how large a batch to allow.

Triton joins requests along the first axis and cuts the outputs along it. A variable size is not proof that this is
safe: the axis may be time, or the boxes that a detector found, and then one caller would get another's answers.
"""

import re
from dataclasses import dataclass

from repotool.errors import RepotoolError
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.tensors.spec import VARIABLE, format_shape

DEFAULT_MAX_BATCH_SIZE = 32
_DEFAULT_FOR_TREES = 4096  # A row costs a forest almost nothing.
_TREES = (ModelFormat.XGBOOST_JSON, ModelFormat.XGBOOST_UBJ, ModelFormat.LIGHTGBM)
_LARGEST_BOUND_TAKEN = 1024  # A higher bound is an exporter's way to say "any", and no size to serve with.
_BATCH_NAME = re.compile(r"(?i)batch|^(bs|bsz)$")
_LENGTH_NAME = re.compile(r"(?i)(^|_)(seq|sequence|seqlen|time|timesteps|frames|tokens|len|length)($|_)")
_GENERATED_NAME = re.compile(r"(?i)|\?|none|unk.*|s\d+|.*_dim_\d+|.*dynamic.*")
_REEXPORT = {
    ModelFormat.ONNX: "export it again with a variable first axis on every input and output: "
    "torch.onnx.export(..., dynamic_shapes=({0: 'batch'},)), or dynamic_axes with the older exporter",
    ModelFormat.TENSORRT: "build the engine again, with a variable first axis whose profile starts at 1",
    ModelFormat.OPENVINO: "export it again with a variable first axis, or call model.reshape with -1 there",
    ModelFormat.TORCH_EXPORT: "export it again with a variable first axis on every input and output: "
    "dynamic_shapes=({0: torch.export.Dim('batch', max=64)},), and an example of at least 2 rows",
}
_REEXPORT[ModelFormat.TORCH_AOTI] = _REEXPORT[ModelFormat.TORCH_EXPORT]


@dataclass(frozen=True)
class Batching:
    max_batch_size: int
    reason: str = ""  # Why it is 0, where the user didn't ask for that.
    advice: str = ""  # What the user should know, as whole sentences.


def choose_batching(signature: Signature, requested: int | None = None) -> Batching:
    """For a signature whose shapes are all known. `requested` overrules a doubt, but not what Triton would refuse."""
    if requested == 0:
        return Batching(0)
    if obstacle := _obstacle(signature):
        remedy = _REEXPORT.get(signature.format, "give every input and output a variable first axis")
        if requested:
            raise RepotoolError(
                f"{signature.path} can't take --max-batch-size {requested}: {obstacle}.",
                f"Leave the flag out, or {remedy}.",
            )
        return Batching(0, obstacle, f"Batching is off: {obstacle}. To batch, {remedy}.")
    doubt = _doubt(signature)
    if doubt and not requested:
        advice = f"Batching is off: {doubt}. If the first axis is a batch axis after all, give --max-batch-size."
        return Batching(0, doubt, advice)
    bound = _largest_batch(signature)
    if requested and bound and requested > bound:
        raise RepotoolError(
            f"{signature.path} takes batches of at most {bound}, so --max-batch-size {requested} is too large.",
            f"Give {bound} or less, or make the model again with a higher bound.",
        )
    advice = f"Batching is on as you asked, but {doubt}. Compare batched answers with single ones." if doubt else ""
    return Batching(requested or _default_size(signature, bound), advice=advice)


def _default_size(signature: Signature, bound: int | None) -> int:
    if bound and (bound <= _LARGEST_BOUND_TAKEN or signature.format is ModelFormat.TENSORRT):
        return bound
    return _DEFAULT_FOR_TREES if signature.format in _TREES else DEFAULT_MAX_BATCH_SIZE


def _labelled(signature: Signature) -> list[tuple[str, ModelTensor]]:
    return [
        *((f"input {tensor.name!r}", tensor) for tensor in signature.required_inputs),
        *((f"output {tensor.name!r}", tensor) for tensor in signature.outputs),
    ]


def _largest_batch(signature: Signature) -> int | None:
    """Triton uses the first profile unless a config says otherwise."""
    limits = [bounds.maximum[0] for profile in signature.profiles[:1] for bounds in profile.values() if bounds.maximum]
    return min((limit for limit in limits if limit != VARIABLE), default=None)


def _obstacle(signature: Signature) -> str:
    """Why Triton could not batch the model at all."""
    if not signature.required_inputs:
        return "the model has no inputs"
    for label, tensor in _labelled(signature):
        if not tensor.shape:
            return f"{label} is a scalar"
        if tensor.shape[0] != VARIABLE:
            return f"the first axis of {label}, {format_shape(tensor.shape)}, is fixed"
    for name, bounds in (signature.profiles or ({},))[0].items():
        if bounds.minimum and bounds.minimum[0] > 1:
            return f"input {name!r} takes no fewer than {bounds.minimum[0]} rows"
    return ""


def _doubt(signature: Signature) -> str:
    """Why the first axis, though variable, doesn't look like a batch axis."""
    if doubt := _doubt_from_axis_names(signature):
        return doubt
    names = sorted({tensor.axis_name(0) for tensor in signature.required_inputs})
    chosen = [name for name in names if not _GENERATED_NAME.fullmatch(name) and not _BATCH_NAME.search(name)]
    differing = f"the inputs' first axes have different names, {' and '.join(map(repr, chosen))}" if chosen[1:] else ""
    if signature.format is ModelFormat.ONNX:
        from repotool.formats.onnx_rows import RowTrial

        trial = RowTrial(signature)
        return trial.objection() or ("" if not differing or trial.ties_first_axes() else differing)
    if signature.format is ModelFormat.TORCH_EXPORT:  # Its symbols are exact.
        for label, tensor in _labelled(signature):
            if tensor.axis_name(0) not in names:
                return f"{label} does not have one row for each row of the input"
    return ""


def _doubt_from_axis_names(signature: Signature) -> str:
    first_axes = {tensor.axis_name(0) for tensor in signature.required_inputs} - {""}
    for label, tensor in _labelled(signature):
        first, *others = tensor.axis_names or ("",)
        if _GENERATED_NAME.fullmatch(first) and signature.format is not ModelFormat.TORCH_EXPORT:
            first = ""
        if _LENGTH_NAME.search(first) and not _BATCH_NAME.search(first) and tensor in signature.inputs:
            return f"the first axis of {label} is named {first!r}"
        # Some converters give every variable axis one name, such as "?", which then says nothing.
        if first and (again := next((name for name in others if name in first_axes), "")):
            return f"the size {again!r} of the inputs' first axis is also a later axis of {label}"
        if not _BATCH_NAME.search(first) and (batch := next(filter(_BATCH_NAME.search, others), "")):
            return f"the axis {batch!r} of {label} is not its first"
    return ""

"""Whether a model's first axis, though variable, is something other than a batch axis.

Triton joins requests along the first axis and cuts the outputs along it. A variable size is not proof that this is
safe: the axis may be time, or the boxes that a detector found, and then one caller would get another's answers.
"""

import re

from repotool.formats.signature import ModelFormat, ModelTensor, Signature

_BATCH_NAME = re.compile(r"(?i)batch|^(bs|bsz)$")
_LENGTH_NAME = re.compile(r"(?i)(^|_)(seq|sequence|seqlen|time|timesteps|frames|tokens|len|length)($|_)")
_GENERATED_NAME = re.compile(r"(?i)|\?|none|unk.*|s\d+|.*_dim_\d+|.*dynamic.*")


def labelled_tensors(signature: Signature) -> list[tuple[str, ModelTensor]]:
    return [
        *((f"input {tensor.name!r}", tensor) for tensor in signature.required_inputs),
        *((f"output {tensor.name!r}", tensor) for tensor in signature.outputs),
    ]


def batch_axis_doubt(signature: Signature) -> str:
    """Why the first axis, though variable, doesn't look like a batch axis. Empty if it does."""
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
        for label, tensor in labelled_tensors(signature):
            if tensor.axis_name(0) not in names:
                return f"{label} does not have one row for each row of the input"
    return ""


def _doubt_from_axis_names(signature: Signature) -> str:
    first_axes = {tensor.axis_name(0) for tensor in signature.required_inputs} - {""}
    for label, tensor in labelled_tensors(signature):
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

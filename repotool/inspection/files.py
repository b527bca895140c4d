"""One model file's signature, as JSON and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from repotool.formats.opening import data_file_faults
from repotool.formats.signature import ModelTensor, Signature
from repotool.tensors.spec import VARIABLE, format_shape
from repotool.units import format_size

_UNKNOWN = "?"


def describe_file(signature: Signature) -> dict[str, Any]:
    """What the file doesn't hold is null."""
    return {
        "path": str(signature.path),
        "format": signature.format.value,
        "inputs": [asdict(tensor) for tensor in signature.inputs] if signature.inputs_known else None,
        "outputs": [asdict(tensor) for tensor in signature.outputs] if signature.outputs_known else None,
        "profiles": [{name: asdict(bounds) for name, bounds in profile.items()} for profile in signature.profiles],
        "weights_bytes": signature.weight_bytes,
        "parameters": signature.parameter_count,
        "ir_version": signature.ir_version,
        "opsets": dict(signature.opsets),
        "data_files": [data_file.location for data_file in signature.data_files],
        "details": dict(signature.details),
        "problems": [str(fault) for fault in data_file_faults(signature)],
    }


def file_lines(signature: Signature) -> Iterator[str]:
    yield f"{signature.path}: {signature.format.label}"
    yield from columns([(label, value) for label, value in _facts(signature) if value])
    yield ""
    rows: list[Sequence[str]] = []
    for side, tensors, known in (
        ("input", signature.inputs, signature.inputs_known),
        ("output", signature.outputs, signature.outputs_known),
    ):
        rows += [_tensor_row(side, tensor, signature) for tensor in tensors]
        rows += [] if known else [(side, _UNKNOWN, _UNKNOWN, _UNKNOWN, "not held in the file")]
    yield from columns(rows)
    for fault in data_file_faults(signature):
        yield f"\nproblem: {fault}"


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    """Aligned but never wrapped or cut, so that a name can be copied and a line can be searched for."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def printable(text: str) -> str:
    """Names come from the file, and may hold what a terminal would obey."""
    return text if text.isprintable() else repr(text)


def _facts(signature: Signature) -> Iterator[tuple[str, str]]:
    if signature.weight_bytes is not None:
        count = f", {signature.parameter_count:,} values" if signature.parameter_count else ""
        yield "weights", format_size(signature.weight_bytes) + count
    locations = [data_file.location for data_file in signature.data_files]
    yield "data files", ", ".join(locations) if len(locations) <= 3 else f"{len(locations)} beside it"
    yield "IR version", str(signature.ir_version or "")
    yield "opsets", ", ".join(f"{domain} {version}" for domain, version in signature.opsets.items())
    yield from ((label.replace("_", " "), value) for label, value in signature.details.items())


def _tensor_row(side: str, tensor: ModelTensor, signature: Signature) -> Sequence[str]:
    sizes = (tensor.axis_name(axis) or str(size) for axis, size in enumerate(tensor.shape or ()))
    shape = _UNKNOWN if tensor.shape is None else f"[{', '.join(sizes)}]"
    remarks = [f"also {alias}" for alias in tensor.aliases]
    if tensor.optional:
        remarks.append("has a default")
    if tensor.unsupported:
        remarks.append("Triton can't carry this type")
    if tensor.traced_shape is not None:
        remarks.append(f"traced with {format_shape(tensor.traced_shape)}")
    for profile in signature.profiles if side == "input" and VARIABLE in (tensor.shape or ()) else ():
        if bounds := profile.get(tensor.name):
            most = ", ".join("any" if size == VARIABLE else str(size) for size in bounds.maximum)
            remarks.append(f"from {format_shape(bounds.minimum)} to [{most}]")
    return side, tensor.name, tensor.unsupported or tensor.datatype or _UNKNOWN, shape, "; ".join(remarks)

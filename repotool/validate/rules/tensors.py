"""Inputs and outputs, their shapes, and the batch inputs and outputs of ragged batches."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

from repotool.backends import tensorrt
from repotool.config import FieldPath
from repotool.config.schema import ConfigTensor, datatype_of, enum_name
from repotool.formats.signature import ModelTensor, find_tensor
from repotool.repository.diagnostics import Related
from repotool.repository.model import Model
from repotool.spelling import did_you_mean
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, format_shape
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule

INCOMPLETE_TENSOR = Rule(
    "incomplete-tensor",
    ERROR,
    "An input or output lacks its `name`, `data_type` or `dims`. `dims` may not be empty.",
    "Add the field. One value for each row of a batch is `dims: [ 1 ]` with `reshape { shape: [ ] }`.",
)
INVALID_DIMS = Rule(
    "invalid-dims",
    ERROR,
    "A size in `dims` or `reshape` is 0 or below -1, or an image `format` has other than three dims.",
    "Write a positive size, or -1 for one that varies.",
)
INVALID_RESHAPE = Rule(
    "invalid-reshape",
    ERROR,
    "`reshape` doesn't hold the same elements as `dims`, or is empty in a model that doesn't batch.",
    "Give both as many -1 entries, with the same product of sizes before, between and after them.",
)
TENSORRT_ONLY = Rule(
    "tensorrt-only",
    ERROR,
    "`is_shape_tensor`, `is_non_linear_format_io` or an instance group's `profile` is set for another backend.",
    "Remove the field.",
)
DUPLICATE_TENSOR = Rule(
    "duplicate-tensor",
    WARNING,
    "Two inputs, or two outputs, have one name. Triton loads the model, and requests then fail or get the first.",
    "Rename or remove one.",
)
NO_TENSORS = Rule(
    "no-tensors",
    WARNING,
    "The model ends up with no inputs and no outputs. Triton loads it, and refuses every request that has a tensor.",
    "List the model's inputs and outputs in config.pbtxt.",
)
INVALID_BATCH_IO = Rule(
    "invalid-batch-io",
    ERROR,
    "A `batch_input` or `batch_output` has other than one `source_input`, names a tensor that the config lacks, or "
    "has a type other than `TYPE_INT32` and `TYPE_FP32`.",
    "Give it one of the config's inputs as its `source_input`.",
)


def check_tensors(model: Model) -> Diagnostics:
    first_of_name: dict[tuple[str | int, str], FieldPath] = {}
    for path, tensor in model.tensors():
        yield from _check_tensor(model, path, tensor)
        first = first_of_name.setdefault((path[0], tensor.name), path)
        is_refused = path[0] == "input" and model.spec.refuses_repeated_inputs  # And reported as an error.
        if tensor.name and first != path and not is_refused:
            related = (Related(model.place((*first, "name")), "the first"),)
            message = f"Two {path[0]}s are named '{tensor.name}'."
            yield DUPLICATE_TENSOR.at(model, (*path, "name"), message, related=related)
    if not first_of_name and model.spec.runs_script and not model.open_ended and model.versions:
        yield NO_TENSORS.at(model, ("input",), f"'{model.name}' has no inputs and no outputs.")
    yield from _check_batch_io(model)


def is_well_formed(tensor: ConfigTensor) -> bool:
    """False for a tensor that the rules here report, so that others need not report it again."""
    shapes = [*tensor.dims, *tensor.reshape.shape]
    sizes_are_valid = bool(tensor.dims) and all(size > 0 or size == VARIABLE for size in shapes)
    return bool(tensor.name and tensor.data_type and sizes_are_valid and _reshape_fault(tensor) is None)


def spaced(shape: Shape) -> str:
    return f"[ {', '.join(map(str, shape))} ]" if shape else "[ ]"


def dims_text(dims: Shape, batched: bool) -> str:
    return f"dims: {spaced(dims or (1,))}" + (" reshape { shape: [ ] }" if batched and not dims else "")


def reshapes_to(dims: Sequence[int], shape: Sequence[int]) -> bool:
    return _products(dims) == _products(shape)


def _in_file(model: Model, path: FieldPath, tensor: ConfigTensor) -> ModelTensor | None:
    if not (tensor.name and model.versions and (signature := model.versions[-1].signature)):
        return None
    return find_tensor(tensor.name, signature.inputs if path[0] == "input" else signature.outputs)


def _check_tensor(model: Model, path: FieldPath, tensor: ConfigTensor) -> Diagnostics:
    label = f"The {path[0]} '{tensor.name}'" if tensor.name else f"An {path[0]}"
    actual, batched = _in_file(model, path, tensor), model.config.max_batch_size > 0
    shape = actual.shape if actual else None
    may_be_completed = model.open_ended and model.spec.completes_tensors
    needed = ("name",) if may_be_completed else ("name", "data_type", "dims")
    lacking = [field for field in needed if not getattr(tensor, field)]
    if lacking:
        help = "Add it." if len(lacking) == 1 else "Add them."
        if actual and actual.datatype and shape and 0 not in shape:
            fields = {
                "data_type": f"data_type: {actual.datatype.config_name}",
                "dims": dims_text(shape[batched:], batched),
            }
            help = f"Write {' '.join(fields[field] for field in lacking)}."
        elif "dims" in lacking:
            one_value = "dims: [ 1 ] reshape { shape: [ ] }" if batched else "dims: [ 1 ]"
            help += f" dims may not be empty: a single value is {one_value}."
        yield INCOMPLETE_TENSOR.at(model, (*path, lacking[0]), f"{label} has no {' or '.join(lacking)}.", help)
    bad_sizes = [
        ((*path, *field, index), size)
        for field, sizes in ((("dims",), tensor.dims), (("reshape", "shape"), tensor.reshape.shape))
        for index, size in enumerate(sizes)
        if size < 1 and size != VARIABLE
    ]
    for where, size in bad_sizes[:1]:
        help = f"Write {dims_text(shape[batched:], batched)}." if shape else INVALID_DIMS.help
        if shape and 0 in shape:
            help = "The model's file fixes that size, and Triton allows none below 1. Export it with the axis variable."
        yield INVALID_DIMS.at(model, where, f"{label} has a size of {size}.", help)
    if tensor.HasField("reshape") and tensor.dims and not bad_sizes:
        yield from _check_reshape(model, path, tensor, label)
    for flag in ("is_shape_tensor", "is_non_linear_format_io"):
        if getattr(tensor, flag) and not tensorrt.is_plan(model.config):
            yield TENSORRT_ONLY.at(model, (*path, flag), f"{flag} is only for TensorRT plans.")
    is_image = path[0] == "input" and enum_name(tensor, "format") in ("FORMAT_NHWC", "FORMAT_NCHW")
    needs_three = is_image or (tensor.is_non_linear_format_io and model.spec is tensorrt.SPEC)
    if needs_three and len(tensor.dims) not in (0, 3):
        field = "format" if is_image else "is_non_linear_format_io"
        help = f"Give three dims, without the batch axis, or remove {field}."
        yield INVALID_DIMS.at(model, (*path, field), f"{label} has {len(tensor.dims)} dims, and {field} needs 3.", help)


def _check_reshape(model: Model, path: FieldPath, tensor: ConfigTensor, label: str) -> Diagnostics:
    where = (*path, "reshape", "shape")
    if not tensor.reshape.shape and model.config.max_batch_size == 0 and not model.open_ended:
        message = f"{label} has an empty reshape, which needs a max_batch_size above 0."
        yield INVALID_RESHAPE.at(model, where, message, "Remove the reshape: dims: [ 1 ] alone serves a scalar.")
    elif fault := _reshape_fault(tensor):
        shapes = f"{format_shape(tensor.dims)} to {format_shape(tensor.reshape.shape)}"
        message, help = f"{label} can't be reshaped from {shapes}: {fault}.", None
        if (actual := _in_file(model, path, tensor)) and actual.shape and 0 not in actual.shape:
            batched = model.config.max_batch_size > 0
            help = f"Write {dims_text(actual.shape[batched:], batched)} in place of these dims and their reshape."
            if reshapes_to(tensor.dims, actual.shape[batched:]):
                help = f"Write shape: {spaced(actual.shape[batched:])}."
        rest = tuple(tensor.reshape.shape[1:])
        if model.config.max_batch_size > 0 and tensor.reshape.shape and reshapes_to(tensor.dims, rest):
            message = f"The reshape of '{tensor.name}' includes the batch axis, which Triton puts before it."
            help = "Remove the reshape." if rest == tuple(tensor.dims) else f"Write shape: {format_shape(rest)}."
        yield INVALID_RESHAPE.at(model, where, message, help)


def _reshape_fault(tensor: ConfigTensor) -> str | None:
    if not tensor.HasField("reshape"):
        return None
    before, after = _products(tensor.dims), _products(tensor.reshape.shape)
    if len(before) != len(after):
        return "they differ in the number of sizes that vary"
    return None if before == after else "they differ in the number of elements"


def element_count(sizes: Sequence[int]) -> int:
    """Stops at what 64 bits hold, since a config may list any number of large sizes."""
    return reduce(lambda count, size: max(-(2**63), min(count * size, 2**63)), sizes, 1)


def _products(sizes: Sequence[int]) -> list[int]:
    """The elements in each run of fixed sizes."""
    cuts = [-1, *(index for index, size in enumerate(sizes) if size == VARIABLE), len(sizes)]
    return [element_count(sizes[start + 1 : end]) for start, end in pairwise(cuts)]


def _check_batch_io(model: Model) -> Diagnostics:
    config = model.config
    for side in ("batch_input", "batch_output"):
        for index, entry in enumerate(getattr(config, side)):
            path = (side, index)
            if enum_name(entry, "kind").lstrip("-").isdigit():
                yield INVALID_BATCH_IO.at(
                    model, (*path, "kind"), f"{entry.kind} is no kind of {side}.", "Name the kind."
                )
            if len(entry.source_input) != 1:
                message = f"A {side} takes one source_input, and this one has {len(entry.source_input)}."
                yield INVALID_BATCH_IO.at(model, (*path, "source_input"), message)
            yield from _check_references(model, (*path, "source_input"), entry.source_input, "input")
            if side == "batch_output":
                yield from _check_references(model, (*path, "target_name"), entry.target_name, "output")
            elif datatype_of(entry) not in (DataType.INT32, DataType.FP32):
                message = f"A batch_input can't be {enum_name(entry, 'data_type')}."
                yield INVALID_BATCH_IO.at(model, (*path, "data_type"), message, "Write TYPE_INT32 or TYPE_FP32.")


def _check_references(model: Model, path: FieldPath, names: Sequence[str], side: str) -> Diagnostics:
    known = [tensor.name for tensor in getattr(model.config, side)]
    for index, name in enumerate(names):
        if name not in known and not model.open_ended:
            yield INVALID_BATCH_IO.at(
                model, (*path, index), f"The config has no {side} '{name}'.", did_you_mean(name, known)
            )
        elif side == "output" and name in names[:index]:
            yield INVALID_BATCH_IO.at(model, (*path, index), f"'{name}' is a target twice.", "Remove one.")

"""Comparing a config with a model's file. Each backend's module says which comparisons Triton makes for it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from repotool.config import FieldPath, ModelConfig
from repotool.config.schema import ConfigTensor, Message, datatype_of, enum_name, model_config_pb2, model_dims
from repotool.formats.first_axis import batch_axis_doubt
from repotool.formats.signature import ModelTensor, Signature, find_tensor
from repotool.repository.diagnostics import ChangeConfig, Diagnostic
from repotool.repository.model import Model
from repotool.spelling import did_you_mean
from repotool.tensors.spec import VARIABLE, Shape, format_shape
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule, follow, quoted
from repotool.validate.rules.tensors import dims_text, is_well_formed, reshapes_to, spaced

UNKNOWN_TENSOR = Rule(
    "unknown-tensor",
    ERROR,
    "The config names an input or output that the model's file doesn't have.",
    "Use the file's own names, which `repotool inspect` shows.",
)
MISSING_TENSOR = Rule(
    "missing-tensor",
    ERROR,
    "The model's file has a tensor that the config leaves out. Triton fills in an empty list, never a partial one.",
    "List every input, and for TensorRT every output too.",
)
TYPE_MISMATCH = Rule(
    "type-mismatch",
    ERROR,
    "A tensor's `data_type` is not that of the model's file.",
    "Write the file's type, and have clients send that.",
)
SHAPE_MISMATCH = Rule(
    "shape-mismatch",
    ERROR,
    "A tensor's `dims` don't fit the model's file. With ONNX, a size that the file fixes can't be -1, and an "
    "output's size that varies must be.",
    "Write the file's shape, without its first axis if `max_batch_size` is above 0.",
)
BATCH_AXIS_IN_DIMS = Rule(
    "batch-axis-in-dims",
    ERROR,
    "With `max_batch_size` above 0, Triton puts the batch axis before `dims`, and these `dims` have it too.",
    "Drop the first size. If none is left, write `dims: [ 1 ]` with `reshape { shape: [ ] }`.",
    fixable=True,
)
CANNOT_BATCH = Rule(
    "cannot-batch",
    ERROR,
    "`max_batch_size` is above 0, but a tensor's first axis is fixed in the model's file.",
    "Write `max_batch_size: 0` with whole shapes in `dims`, or export the model again with a dynamic first axis.",
)
UNSUPPORTED_TENSOR = Rule(
    "unsupported-tensor",
    ERROR,
    "The backend can't carry this tensor: an ONNX sequence or map, a TorchScript argument that is no tensor, a type "
    "that it lacks, or an optional input where it allows none.",
    "Export the model with plain tensors of ordinary types.",
)
RUNTIME_MISMATCH = Rule(
    "runtime-mismatch",
    WARNING,
    "The config contradicts itself or the model's file in a way that Triton doesn't check when it loads: a scalar in "
    "a batch, say, or a state of another type. Requests then fail, or are answered wrongly.",
    "Make the edit that the message gives. `repotool inspect` shows the file's tensors.",
)

# Whether a size in the file allows a size in the config.
SizeTest = Callable[[int, int], bool]
Named = Sequence[tuple[FieldPath, str]]


def accepts(in_file: int, in_config: int) -> bool:
    return in_file in (VARIABLE, in_config)


def overlaps(in_file: int, in_config: int) -> bool:
    return VARIABLE in (in_file, in_config) or in_file == in_config


def fits(shape: Shape, dims: Shape, test: SizeTest) -> bool:
    return len(shape) == len(dims) and all(map(test, shape, dims))


@dataclass(frozen=True)
class Pair:
    """One tensor, as the config and the file have it."""

    path: FieldPath
    configured: ConfigTensor
    actual: ModelTensor

    @property
    def is_input(self) -> bool:
        return self.path[0] == "input"

    @property
    def is_optional(self) -> bool:
        return isinstance(self.configured, model_config_pb2.ModelInput) and self.configured.optional

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.configured, model_config_pb2.ModelInput) and self.configured.allow_ragged_batch


@dataclass(frozen=True)
class FileComparison:
    """One served version: `model.config` is as completed for it."""

    model: Model
    signature: Signature
    file: str  # As messages name it, such as "1/model.onnx".

    def pairs(self, *, malformed_too: bool = False) -> list[Pair]:
        sides = {"input": self.signature.inputs, "output": self.signature.outputs}
        found = ((path, tensor, find_tensor(tensor.name, sides[str(path[0])])) for path, tensor in self.model.tensors())
        return [
            Pair(path, tensor, actual)
            for path, tensor, actual in found
            if actual and (malformed_too or is_well_formed(tensor))
        ]

    def fed_names(self) -> Named:
        """Everything that Triton hands to the model."""
        config, sequences = self.model.config, self.model.config.sequence_batching
        return [
            *_named(("input",), config.input, "name"),
            *_named(("sequence_batching", "control_input"), sequences.control_input, "name"),
            *_named(("sequence_batching", "state"), sequences.state, "input_name"),
            *(
                (("batch_input", index, "target_name", number), name)
                for index, entry in enumerate(config.batch_input)
                for number, name in enumerate(entry.target_name)
            ),
        ]

    def fetched_names(self, with_state: bool = False) -> Named:
        config = self.model.config
        states = _named(("sequence_batching", "state"), config.sequence_batching.state, "output_name")
        return [*_named(("output",), config.output, "name"), *(states if with_state else ())]

    def check_names(self, side: str, names: Named, *, need_all: bool, rule: Rule = UNKNOWN_TENSOR) -> Diagnostics:
        """A misspelled name is one fault, not an unknown tensor and a missing one."""
        tensors = self.signature.inputs if side == "input" else self.signature.outputs
        given = [find_tensor(name, tensors) for _, name in names]
        unused = [tensor for tensor in tensors if tensor not in given]
        unknown = [entry for entry, tensor in zip(names, given, strict=True) if tensor is None]
        for path, name in unknown:
            if name:
                choices = [tensor.name for tensor in unused]
                help = (
                    did_you_mean(name, choices)
                    or f"Remove it: the file has {quoted(t.name for t in tensors) or 'none'}."
                )
                yield rule.at(self.model, path, f"{self.file} has no {side} '{name}'.", help)
        missing = [tensor for tensor in unused if not tensor.optional]
        if need_all and len(missing) > len(unknown):
            message = f"{self.file} has {side}s that the config lacks: {quoted(tensor.name for tensor in missing)}."
            help = f"Add {' '.join(f'{side} {self._describe(tensor)}' for tensor in missing)}."
            explains = tuple(
                (field, index, "source_input")
                for field in ("batch_input", "batch_output")
                for index, entry in enumerate(getattr(self.model.config, field))
                if any(tensor.name in entry.source_input for tensor in missing)
            )
            yield MISSING_TENSOR.at(self.model, (side,), message, help, explains=explains)

    def check_type(self, pair: Pair, rule: Rule = TYPE_MISMATCH) -> Diagnostics:
        wanted = pair.actual.datatype
        if wanted and datatype_of(pair.configured) != wanted:
            given = enum_name(pair.configured, "data_type")
            message = f"'{pair.configured.name}' is {wanted.config_name} in {self.file}, and {given} in the config."
            yield rule.at(self.model, (*pair.path, "data_type"), message, f"Write data_type: {wanted.config_name}.")

    def check_shape(self, pair: Pair, test: SizeTest, rule: Rule = SHAPE_MISMATCH) -> Diagnostics:
        """Compares all but the batch axis."""
        shape, dims = pair.actual.shape, model_dims(pair.configured)
        batched = self.model.config.max_batch_size > 0
        if shape is None or fits(shape[batched:], dims, test):
            return
        name, wanted = pair.configured.name, shape[batched:]
        if batched and fits(wanted, dims[1:], test) and not pair.configured.HasField("reshape") and shape:
            yield self._batch_axis_in_dims(pair, BATCH_AXIS_IN_DIMS if rule.severity is ERROR else rule)
            return
        where = (*pair.path, "reshape", "shape") if pair.configured.HasField("reshape") else (*pair.path, "dims")
        help = f"Write {dims_text(wanted, batched)}."
        if where[-1] == "shape":
            help = f"Write {dims_text(wanted, batched)} in place of these dims and their reshape."
            if reshapes_to(pair.configured.dims, wanted):
                help = f"Write shape: {spaced(wanted)}."
        if len(wanted) == len(dims):
            axis = next(axis for axis, sizes in enumerate(zip(wanted, dims, strict=True)) if not test(*sizes))
            message = (
                f"Axis {axis + batched} of '{name}' is {wanted[axis]} in {self.file}, and {dims[axis]} in the config."
            )
            yield rule.at(self.model, (*where, axis), message, help)
            return
        given = f"{format_shape((VARIABLE, *dims))}, with the batch axis" if batched else format_shape(dims)
        message = f"'{name}' has the shape {format_shape(shape)} in {self.file}, and the config makes it {given}."
        if not batched and shape[:1] == (VARIABLE,) and fits(shape[1:], dims, test):
            help = f"Set max_batch_size above 0, which adds the batch axis, or write dims: {spaced(shape)}."
        yield rule.at(self.model, where, message, help)

    def _batch_axis_in_dims(self, pair: Pair, rule: Rule) -> Diagnostic:
        dims, limit = tuple(pair.configured.dims), self.model.config.max_batch_size

        def drop_axis(config: ModelConfig) -> None:
            tensor = follow(config, pair.path)
            tensor.dims[:] = dims[1:] or [1]
            if not dims[1:]:
                tensor.reshape.SetInParent()

        source = (
            f"max_batch_size is {limit}"
            if self.model.written.max_batch_size
            else f"Triton sets max_batch_size to {limit}"
        )
        message = (
            f"The dims of '{pair.configured.name}' include the batch axis. {source}, so they mean "
            f"{format_shape((VARIABLE, *dims))}, and {self.file} has {format_shape(pair.actual.shape or ())}."
        )
        where, help = (*pair.path, "dims"), f"Write {dims_text(dims[1:], batched=True)}."
        config = self.model.config
        if ragged := [tensor.name for tensor in config.input if tensor.allow_ragged_batch]:
            if not pair.is_input:
                scatter = f'target_name: "{pair.configured.name}" kind: BATCH_SCATTER_WITH_INPUT_SHAPE'
                help = (
                    f"If it has a value for each element of the ragged '{ragged[0]}', add batch_output {{ {scatter} "
                    f'source_input: "{ragged[0]}" }}. If it has one for each row, w{help[1:]}'
                )
            return rule.at(self.model, where, message, help)
        if self.first_axis_doubt:
            message = f"The first axis of {self.file} seems to be no batch axis: {self.first_axis_doubt}. {source}."
            help = f"{self.unbatching_help(self.pairs())} If it is one, drop the first size from dims."
            return rule.at(self.model, ("max_batch_size",), message, help)
        is_sure = dims[0] in (VARIABLE, 1, limit)  # Another size may be meant as one that the file lacks.
        return rule.at(self.model, where, message, help, fix=ChangeConfig(drop_axis) if is_sure else None)

    def has_plain_rows(self) -> bool:
        """Whether every input starts with an axis that varies, and none is flattened on its way to the model."""
        config, inputs = self.model.config, self.signature.required_inputs
        is_ragged = bool(config.batch_input) or any(tensor.allow_ragged_batch for tensor in config.input)
        return bool(inputs) and not is_ragged and all((tensor.shape or ())[:1] == (VARIABLE,) for tensor in inputs)

    @cached_property
    def first_axis_doubt(self) -> str:
        """Why the file's first axis, though it varies, may be something other than rows."""
        return batch_axis_doubt(self.signature) if self.has_plain_rows() else ""

    def unbatching_help(self, pairs: Sequence[Pair]) -> str:
        """Every edit that turning batching off takes."""
        written = self.model.written
        shapes = {
            f"{dims_text(pair.actual.shape or (), batched=False)} for '{pair.configured.name}'": None for pair in pairs
        }
        needless = ["reshape"] if any(pair.configured.HasField("reshape") for pair in pairs) else []
        needless += ["dynamic_batching"] if written.HasField("dynamic_batching") else []
        # Where a list is left to Triton, it would turn batching on again.
        listing = "" if written.input and written.output else ", list every input and output"
        removal = f" Remove {' and '.join(needless)}." if needless else ""
        return f"Write max_batch_size: 0{listing}, and give whole shapes: {', '.join(list(shapes)[:8])}.{removal}"

    def _describe(self, tensor: ModelTensor) -> str:
        batched = self.model.config.max_batch_size > 0
        fields = [f'name: "{tensor.name}"']
        fields += [f"data_type: {tensor.datatype.config_name}"] if tensor.datatype else []
        fields += [dims_text(tensor.shape[batched:], batched)] if tensor.shape is not None else []
        return f"{{ {' '.join(fields)} }}"


def check_plainly(comparison: FileComparison) -> Diagnostics:
    """For a backend without a comparison of its own: names, types and shapes must agree, where the file has them."""
    if comparison.signature.inputs_known:
        yield from comparison.check_names("input", comparison.fed_names(), need_all=True)
    if comparison.signature.outputs_known:
        yield from comparison.check_names("output", comparison.fetched_names(), need_all=False)
    for pair in comparison.pairs():
        yield from comparison.check_type(pair)
        yield from comparison.check_shape(pair, overlaps)


def _named(path: FieldPath, entries: Iterable[Message], field: str) -> Named:
    return [((*path, index, field), getattr(entry, field)) for index, entry in enumerate(entries)]

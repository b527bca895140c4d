"""What Triton's ONNX Runtime backend loads unchecked, and then answers wrongly, or never."""

from repotool.config import FieldPath
from repotool.config.schema import batch_axis, datatype_of, enum_name
from repotool.formats.onnx_rows import RowTrial
from repotool.formats.signature import ModelTensor, find_tensor
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, format_shape
from repotool.validate.rule import Diagnostics, quoted
from repotool.validate.rules.sequences import CORRID
from repotool.validate.rules.signatures import (
    RUNTIME_MISMATCH,
    FileComparison,
    Pair,
    accepts,
    fits,
    overlaps,
)
from repotool.validate.rules.tensors import dims_text
from repotool.validate.rules.warmup import RISKY_WARMUP

_STRING_IDS_SINCE = "25.01"


def check_requests(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    yield from _check_scalars(comparison, pairs)
    yield from _check_rows(comparison, pairs)
    yield from _check_states(comparison)
    yield from _check_batch_inputs(comparison)
    yield from _check_batch_outputs(comparison)
    yield from _check_random_indices(comparison)
    yield from _check_string_ids(comparison)


def _check_scalars(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    model = comparison.model
    # An output of unknown rank is answered in the shape that it turns out to have.
    scalars = [pair for pair in pairs if pair.actual.shape == () or (pair.is_input and pair.actual.shape is None)]
    if not scalars or model.config.max_batch_size <= 1:
        return
    names = quoted(pair.configured.name for pair in scalars)
    are_inputs = all(pair.is_input for pair in scalars)
    outcome = "every row of a batch gets the first row's value" if are_inputs else "a batch of two rows fails"
    message = f"{names} {'are scalars' if scalars[1:] else 'is a scalar'} in {comparison.file}, so {outcome}."
    help = f"{comparison.unbatching_help(pairs)} To batch, export {names} with the shape [batch, 1]."
    yield RUNTIME_MISMATCH.at(model, (*scalars[0].path, "name"), message, help)


def _check_rows(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    model, config, signature = comparison.model, comparison.model.config, comparison.signature
    if not signature.may_change_rows or not comparison.has_plain_rows():
        return
    trial, listed = RowTrial(signature), {pair.actual.name: pair for pair in pairs if not pair.is_input}
    if config.max_batch_size > 0 and not config.batch_output and (fault := trial.row_count_fault(listed)):
        message = f"In {comparison.file}, {fault}. Triton cuts it by the input's rows all the same."
        yield RUNTIME_MISMATCH.at(model, ("max_batch_size",), message, comparison.unbatching_help(pairs))
        return
    for name in trial.squeezed_outputs():
        if name in listed:
            message = (
                f"For one row, '{name}' loses an axis in {comparison.file}, so that request fails or is misshapen."
            )
            help = "Export it with the axis named, as in squeeze(-1): a bare squeeze() also drops a batch of one."
            yield RUNTIME_MISMATCH.at(model, (*listed[name].path, "name"), message, help)


def _check_states(comparison: FileComparison) -> Diagnostics:
    """One diagnostic for each state: its two ends nearly always agree with each other."""
    model, signature = comparison.model, comparison.signature
    rows = batch_axis(model.config)
    for index, state in enumerate(model.config.sequence_batching.state):
        path = ("sequence_batching", "state", index)
        ends = (find_tensor(state.input_name, signature.inputs), find_tensor(state.output_name, signature.outputs))
        also = ", in its initial_state too" if state.initial_state else ""
        for end in filter(None, ends):
            if fault := list(_check_type(comparison, path, datatype_of(state), end, also)):
                yield from fault
                break
            if state.dims and end.shape and not fits(end.shape, (*rows, *state.dims), overlaps):
                message = (
                    f"The state '{end.name}' is {format_shape(end.shape)} in {comparison.file}, and the config makes "
                    f"it {format_shape((*rows, *state.dims))}. Every request fails."
                )
                help = f"Write {dims_text(end.shape[len(rows) :], batched=False)}{also}."
                if not end.shape[len(rows) :]:
                    help = "Export the state with an axis after the batch axis: its dims can't be empty."
                yield RUNTIME_MISMATCH.at(model, (*path, "dims"), message, help)
                break


def _check_type(
    comparison: FileComparison, path: FieldPath, given: DataType | None, actual: ModelTensor, also: str = ""
) -> Diagnostics:
    if given and actual.datatype and given != actual.datatype:
        wanted = actual.datatype.config_name
        message = (
            f"'{actual.name}' is {wanted} in {comparison.file}, and {given.config_name} in the config. "
            "Every request fails."
        )
        help = f"Write data_type: {wanted}{also}."
        if path[0] == "batch_input" and actual.datatype not in (DataType.INT32, DataType.FP32):
            help = f"Export '{actual.name}' as {given}: a batch_input is INT32 or FP32."
        yield RUNTIME_MISMATCH.at(comparison.model, (*path, "data_type"), message, help)


def _check_batch_inputs(comparison: FileComparison) -> Diagnostics:
    model = comparison.model
    for index, entry in enumerate(model.config.batch_input):
        path, kind = ("batch_input", index), enum_name(entry, "kind")
        source = next((each for each in model.config.input if each.name in entry.source_input), None)
        for actual in filter(None, (find_tensor(name, comparison.signature.inputs) for name in entry.target_name)):
            if datatype_of(entry) in (DataType.INT32, DataType.FP32):
                yield from _check_type(comparison, path, datatype_of(entry), actual)
            given = (VARIABLE, len(source.dims)) if source and kind == "BATCH_ITEM_SHAPE" else (VARIABLE,)
            if source and actual.shape and not fits(actual.shape, given, accepts):
                message = f"{kind} gives the shape {format_shape(given)}, and '{actual.name}' is "
                message += f"{format_shape(actual.shape)} in {comparison.file}. Requests fail."
                help = f"Export '{actual.name}' with the shape {format_shape(given)}."
                yield RUNTIME_MISMATCH.at(model, (*path, "kind"), message, help)


def _check_batch_outputs(comparison: FileComparison) -> Diagnostics:
    """Triton takes the shape from the config, and only each -1 from the same axis of the input."""
    model, config = comparison.model, comparison.model.config
    inputs = {tensor.name: tuple(tensor.dims) for tensor in config.input}
    sources = {
        name: each.source_input[0] for each in config.batch_output if each.source_input for name in each.target_name
    }
    for index, output in enumerate(config.output):
        dims, like = tuple(output.dims), inputs.get(sources.get(output.name, ""))
        actual = find_tensor(output.name, comparison.signature.outputs)
        if not like or not actual or not dims:
            continue
        varying = [[axis for axis, size in enumerate(each) if size == VARIABLE] for each in (dims, like)]
        if varying[0] != varying[1]:
            message = (
                f"Triton cuts '{output.name}' by its dims, {format_shape(dims)}, which don't vary as those of "
                f"'{sources[output.name]}' do, {format_shape(like)}. Requests get each other's values, or garbage."
            )
            help = f"Write {dims_text((*like, *(actual.shape or ())[1:]), batched=False)}."
            yield RUNTIME_MISMATCH.at(model, ("output", index, "dims"), message, help)


def _check_random_indices(comparison: FileComparison) -> Diagnostics:
    model = comparison.model
    drawn = [
        (("model_warmup", index, "inputs", name, "value", "random_data"), name)
        for index, sample in enumerate(model.config.model_warmup)
        for name, given in sorted(sample.inputs.items())
        if given.random_data and "INT" in enum_name(given, "data_type")
    ]
    if not drawn:
        return
    from repotool.formats.onnx_indices import index_limits

    limits = index_limits(comparison.signature.path)
    for where, name in drawn:
        if name in limits:
            message = f"'{name}' indexes a table of {limits[name]:,} entries, and random_data is any bits."
            yield RISKY_WARMUP.at(model, where, message)


def _check_string_ids(comparison: FileComparison) -> Diagnostics:
    model, release = comparison.model, comparison.model.options.triton_release
    for index, tensor in enumerate(model.config.sequence_batching.control_input):
        is_text = any(
            enum_name(each, "kind") == CORRID and datatype_of(each) is DataType.BYTES for each in tensor.control
        )
        if is_text and release and release < _STRING_IDS_SINCE:
            message = f"Triton {release} pads a string correlation ID, so every request to '{model.name}' fails."
            help = f"Export '{tensor.name}' as UINT64 and use integer IDs, or use Triton {_STRING_IDS_SINCE} or later."
            yield RUNTIME_MISMATCH.at(model, ("sequence_batching", "control_input", index), message, help)

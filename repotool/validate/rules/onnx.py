"""A config against an ONNX file, as Triton's ONNX Runtime backend compares them."""

import operator
from dataclasses import replace

from repotool.backends.completion import lacks_tensors
from repotool.backends.onnxruntime import UNOPTIMIZED, can_batch, unbatchable
from repotool.config.schema import datatype_of, enum_name, model_dims
from repotool.formats.onnx_rows import RowTrial
from repotool.formats.signature import ModelTensor, find_tensor
from repotool.tensors.spec import VARIABLE, format_shape
from repotool.validate.rule import ERROR, HINT, Diagnostics, Rule, quoted
from repotool.validate.rules.files import UNREAD_SIGNATURE
from repotool.validate.rules.onnx_graph import check_graph
from repotool.validate.rules.onnx_requests import check_requests
from repotool.validate.rules.sequences import CORRID, CORRID_TYPES, FLAG_TYPES
from repotool.validate.rules.signatures import (
    CANNOT_BATCH,
    RUNTIME_MISMATCH,
    SHAPE_MISMATCH,
    TYPE_MISMATCH,
    UNKNOWN_TENSOR,
    UNSUPPORTED_TENSOR,
    FileComparison,
    Pair,
    accepts,
    fits,
    overlaps,
)

BATCHING_OFF = Rule(
    "batching-off",
    HINT,
    "Every tensor in the model's file starts with an axis that varies, but `max_batch_size` is 0.",
    "If that axis is the batch: set `max_batch_size`, drop the first size from `dims`, and add `dynamic_batching { }`.",
)
OPTIMIZATION_OFF = Rule(
    "optimization-off",
    HINT,
    "For ONNX Runtime, `optimization { graph { level: 2 } }` turns graph optimization off; it is not a higher level.",
    "Remove `level` to get every optimization.",
)


CROWDED_THREADS = Rule(
    "crowded-threads",
    HINT,
    "Each CPU instance of an ONNX model has its own pool, with a thread for every core, so several compete.",
    "Set the parameter `intra_op_thread_count` to the cores divided by the instances.",
)
COLD_START = Rule(
    "cold-start",
    HINT,
    "ONNX Runtime's TensorRT accelerator builds its engine on the first request, which can take minutes.",
    "Add `model_warmup`, or build the engine beforehand with `repotool build-engine`.",
)


def check_onnx(comparison: FileComparison) -> Diagnostics:
    model = comparison.model
    faults = list(check_graph(comparison))
    yield from faults
    if any(fault.severity is ERROR for fault in faults):
        return  # The file must change, and its tensors may change with it.
    pairs = comparison.pairs()
    faults = [*_check_inputs(comparison, pairs), *_check_controls(comparison), *_check_shapes(comparison, pairs)]
    faults += comparison.check_names("output", comparison.fetched_names(), need_all=False)
    states = comparison.fetched_names(with_state=True)[len(model.config.output) :]
    faults += comparison.check_names("output", states, need_all=False, rule=RUNTIME_MISMATCH)
    faults += (fault for pair in pairs for fault in comparison.check_type(pair))
    yield from faults
    if not any(fault.severity is ERROR for fault in faults):
        yield from check_requests(comparison, pairs)
        yield from _advise(comparison)


def _check_inputs(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    """The backend looks up the names of inputs and controls. Beyond that, it only counts."""
    config, sequences = comparison.model.config, comparison.model.config.sequence_batching
    count = sum(not tensor.optional for tensor in config.input) + len(config.batch_input) + len(sequences.state)
    count += sum(len(tensor.control) for tensor in sequences.control_input)
    is_miscounted = count != len(comparison.signature.required_inputs)
    named = list(comparison.check_names("input", comparison.fed_names(), need_all=True))
    repeated = list(_check_fed_once(comparison))
    optional = [fault for pair in pairs if pair.is_input for fault in _check_optional(comparison, pair)]
    if repeated:  # The repeated name stands in the place of the missing one.
        named = [fault for fault in named if fault.code == UNKNOWN_TENSOR.code]
    for fault in (*named, *repeated, *optional):
        is_looked_up = fault in named and fault.config_field[-1] == "name"
        is_refused = is_miscounted or is_looked_up or (fault in optional and config.max_batch_size > 0)
        yield fault if is_refused else replace(fault, code=RUNTIME_MISMATCH.code, severity=RUNTIME_MISMATCH.severity)
    for index, entry in enumerate(config.batch_input):
        if is_miscounted and len(entry.target_name) != 1 and not (named or repeated or optional):
            message = f"The backend counts a batch_input as one input, and this one has {len(entry.target_name)} names."
            where = ("batch_input", index, "target_name")
            yield UNKNOWN_TENSOR.at(comparison.model, where, message, "Write a batch_input for each target_name.")


def _check_fed_once(comparison: FileComparison) -> Diagnostics:
    required = [tensor.name for tensor in comparison.signature.required_inputs]
    names = [name for _, name in comparison.fed_names()]
    unfed, fed = [name for name in required if name not in names], set()
    listed_inputs = {tensor.name for tensor in comparison.model.config.input}
    supplied = {name: path for path, name in comparison.fed_names() if path[0] != "input" and name in listed_inputs}
    if supplied and not comparison.model.written.input:
        message = (
            f"Without a list of inputs, Triton counts {quoted(supplied)} among them, and supplies the same itself."
        )
        where = next(iter(supplied.values()))
        yield UNKNOWN_TENSOR.at(comparison.model, where, message, "List the other inputs under `input`.")
        return
    for path, name in comparison.fed_names():
        if name in required and name in fed:
            message = f"'{name}' is fed twice" + (f", and nothing feeds {quoted(unfed)}." if unfed else ".")
            help = f"Rename this one to '{unfed[0]}'." if unfed else "Remove one of the two."
            if path[0] != "input" and name in listed_inputs and not unfed:
                help = f"Triton supplies it, so take '{name}' out of `input`."
            yield UNKNOWN_TENSOR.at(comparison.model, path, message, help)
        fed.add(name)


def _check_optional(comparison: FileComparison, pair: Pair) -> Diagnostics:
    """An input may be optional only if the file has an initializer for it, and then it must be."""
    model, tensor, where = comparison.model, pair.configured, (*pair.path, "optional")
    is_barred = model.config.max_batch_size > 0 or pair.is_ragged
    if pair.is_optional and not pair.actual.optional:
        message = f"'{tensor.name}' can't be optional: {comparison.file} has no default value for it."
        yield UNSUPPORTED_TENSOR.at(model, where, message, "Remove optional.")
    elif pair.actual.optional and not pair.is_optional:
        message = f"'{tensor.name}' is an initializer in {comparison.file}, not a required input."
        help = "Remove the input." if is_barred else "Remove the input, or add optional: true."
        yield UNSUPPORTED_TENSOR.at(model, (*pair.path, "name"), message, help)
    elif pair.is_optional and is_barred:
        message = f"'{tensor.name}' can't be optional in an ONNX model that takes batches."
        yield UNSUPPORTED_TENSOR.at(model, where, message, "Remove the input: the file's own value is then used.")


def _check_shapes(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    model, config, signature = comparison.model, comparison.model.config, comparison.signature
    scattered = {name for entry in config.batch_output for name in entry.target_name}
    # A batch_output with a misspelled target is reported, and the output that it meant would only echo that.
    is_unclear = not scattered <= {tensor.name for tensor in config.output}

    def is_compared(pair: Pair) -> bool:
        is_refused = pair.actual.optional and config.max_batch_size > 0
        return not is_refused if pair.is_input else not is_unclear and pair.configured.name not in scattered

    plain = [pair for pair in pairs if is_compared(pair) and pair.actual.shape and not pair.is_ragged]
    listed = [pair for pair in comparison.pairs(malformed_too=True) if is_compared(pair) and not pair.is_ragged]
    if axis_faults := list(_check_batch_axis(comparison, listed)):
        yield from axis_faults
        return  # Its help gives every tensor's dims.
    for pair in filter(is_compared, pairs):
        name, shape, where = pair.configured.name, pair.actual.shape, (*pair.path, "dims")
        doubt = "" if pair.is_input else signature.unsure_outputs.get(name, "")
        if doubt and model.written.output and not signature.session_fault:
            message = f"The sizes of '{name}' were not checked: {doubt}."
            help = "Load the model in Triton to check them, or leave `output` out for Triton to complete."
            yield UNREAD_SIGNATURE.at(model, where, message, help)
        if pair.is_ragged and shape != (VARIABLE,):
            has = f"is {format_shape(shape)}" if shape is not None else "has no rank"
            message = f"A ragged input reaches the model flat, but '{name}' {has} in {comparison.file}."
            help = "Export the model with the shape [-1] for it, or remove allow_ragged_batch."
            yield SHAPE_MISMATCH.at(model, (*pair.path, "allow_ragged_batch"), message, help)
        elif pair in plain:
            yield from comparison.check_shape(pair, accepts if pair.is_input else overlaps if doubt else operator.eq)
        elif not (shape or doubt) and any(size != 1 for size in model_dims(pair.configured)):
            if shape is None:
                yield SHAPE_MISMATCH.at(model, where, f"{_describe(pair.actual)}.", _rank_help(pair.actual))
            else:
                message = f"'{name}' is a scalar in {comparison.file}."
                yield SHAPE_MISMATCH.at(model, where, message, "Write dims: [ 1 ].")


def _describe(tensor: ModelTensor) -> str:
    if tensor.shape is None:
        return f"ONNX Runtime knows no rank for '{tensor.name}', so Triton takes it for a scalar"
    return f"'{tensor.name}' " + (f"has the shape {format_shape(tensor.shape)}" if tensor.shape else "is a scalar")


def _rank_help(tensor: ModelTensor) -> str:
    return f"Export the model with the true shape declared for '{tensor.name}'. Any of its sizes may be variable."


def _check_batch_axis(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    """Faults of `max_batch_size` alone, which would otherwise show once for every tensor."""
    model, signature = comparison.model, comparison.signature
    ranked = [pair for pair in pairs if pair.actual.shape]
    if model.config.max_batch_size > 0:
        completes = model.options.auto_complete and lacks_tensors(model.written)
        everything = (*signature.required_inputs, *signature.outputs)
        if not (fixed := unbatchable(signature, everything if completes else tuple(pair.actual for pair in ranked))):
            return
        example = _describe(fixed[0])
        if fixed[1:]:
            example += f", and there is no variable first axis on {quoted(tensor.name for tensor in fixed[1:4])} either"
        help = f"{comparison.unbatching_help(pairs)} To batch, export it with a variable first axis on every tensor."
        if not model.written.input and not model.written.output:
            help = "Remove max_batch_size. To batch, export it with a variable first axis on every tensor."
        if fixed[0].shape and comparison.has_plain_rows() and RowTrial(signature).keeps_rows(fixed[0].name):
            example += ", but only because the file declares a size that its graph doesn't fix"
            help = (
                "Make the outputs' first axes variable too, and drop the inner shapes: del model.graph.value_info[:]."
            )
        yield CANNOT_BATCH.at(
            model,
            ("max_batch_size",),
            f"{comparison.file} takes no batches: {example}.",
            _rank_help(fixed[0]) if fixed[0].shape is None else help,
            explains=tuple((*pair.path, field) for pair in pairs for field in ("dims", "reshape")),
        )
    elif len(ranked) > 1 and can_batch(signature) and all(map(_lacks_first_axis, ranked)):
        message = f"The dims leave out the first axis that {comparison.file} has, but max_batch_size is 0."
        help = "Write max_batch_size: 8, or any size above 0, or put -1 first in every dims."
        if comparison.first_axis_doubt:
            help = f"Put -1 first in every dims. It seems to be no batch axis: {comparison.first_axis_doubt}."
        reshapes = tuple((*pair.path, "reshape") for pair in ranked)
        yield SHAPE_MISMATCH.at(model, ("max_batch_size",), message, help, explains=(("dynamic_batching",), *reshapes))


def _lacks_first_axis(pair: Pair) -> bool:
    return fits((pair.actual.shape or ())[1:], model_dims(pair.configured), accepts)


def _check_controls(comparison: FileComparison) -> Diagnostics:
    model = comparison.model
    batched = model.config.max_batch_size > 0
    for index, tensor in enumerate(model.config.sequence_batching.control_input):
        actual, where = (
            find_tensor(tensor.name, comparison.signature.inputs),
            ("sequence_batching", "control_input", index),
        )
        if actual is None or not tensor.control:
            continue
        control = tensor.control[0]
        flag_type = next((datatype for name, datatype in FLAG_TYPES.items() if getattr(control, name)), None)
        datatype = datatype_of(control) if enum_name(control, "kind") == CORRID else flag_type
        if actual.shape is not None and actual.shape[batched:] != (1,):
            message = f"The control '{tensor.name}' has the shape {format_shape(actual.shape)} in {comparison.file}."
            yield SHAPE_MISMATCH.at(model, where, message, f"Export it as {'[-1, 1]' if batched else '[1]'}.")
        if datatype and actual.datatype and datatype != actual.datatype:
            message = (
                f"The control '{tensor.name}' is {actual.datatype} in {comparison.file}, and {datatype} in the config."
            )
            lists = {each: name for name, each in FLAG_TYPES.items()}
            help = f"Export it as {datatype}."
            if flag_type and actual.datatype in lists:
                help = f"Write {lists[actual.datatype]} in place of {lists[flag_type]}."
            elif not flag_type and actual.datatype in CORRID_TYPES:
                help = f"Write data_type: {actual.datatype.config_name}."
            yield TYPE_MISMATCH.at(model, where, message, help)


def _advise(comparison: FileComparison) -> Diagnostics:
    model, config = comparison.model, comparison.model.config
    tensors = [tensor for _, tensor in model.tensors()]
    is_plain = tensors and not config.WhichOneof("scheduling_choice") and config.max_batch_size == 0
    varies = can_batch(comparison.signature) and all(tensor.dims[:1] == [VARIABLE] for tensor in tensors)
    is_barred = any(tensor.optional for tensor in config.input)
    if is_plain and varies and not is_barred and comparison.has_plain_rows() and not comparison.first_axis_doubt:
        yield BATCHING_OFF.at(model, ("max_batch_size",), "The model may be able to take batches, but they are off.")
    on_cpu = sum(group.count for group in config.instance_group if group.kind == group.KIND_CPU)
    if on_cpu > 1 and "intra_op_thread_count" not in config.parameters:
        yield CROWDED_THREADS.at(model, ("instance_group",), f"Each of {on_cpu} CPU instances uses every core.")
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    if any(each.name == "tensorrt" for each in accelerators) and not config.model_warmup:
        yield COLD_START.at(model, ("optimization", "execution_accelerators"), "The first request builds the engine.")
    if config.optimization.graph.level == UNOPTIMIZED:
        yield OPTIMIZATION_OFF.at(model, ("optimization", "graph", "level"), "Level 2 turns graph optimization off.")

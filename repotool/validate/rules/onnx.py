"""A config against an ONNX file, as Triton's ONNX Runtime backend compares them."""

import operator

from repotool.backends.completion import lacks_tensors
from repotool.backends.onnxruntime import can_batch
from repotool.backends.releases import find_release
from repotool.config.schema import datatype_of, enum_name, model_dims
from repotool.formats.signature import find_tensor
from repotool.tensors.spec import VARIABLE, format_shape
from repotool.validate.rule import HINT, Diagnostics, Rule, quoted
from repotool.validate.rules.backend import NOT_IN_RELEASE
from repotool.validate.rules.files import UNREAD_SIGNATURE
from repotool.validate.rules.sequences import CORRID, FLAG_TYPES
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
    model, signature = comparison.model, comparison.signature
    yield from _check_release(comparison)
    if strange := [tensor for tensor in (*signature.inputs, *signature.outputs) if tensor.unsupported]:
        help = "Export it with plain tensors; with skl2onnx, pass options={'zipmap': False}."
        message = (
            f"'{strange[0].name}' in {comparison.file} is of type {strange[0].unsupported}, which Triton can't carry."
        )
        # The backend lists every tensor before it looks at the config, and gives up on one that is no tensor.
        is_listed = any(tensor.name == strange[0].name for _, tensor in model.tensors())
        if is_listed or strange[0].unsupported in ("sequence", "map", "optional", "sparse tensor", "opaque"):
            yield UNSUPPORTED_TENSOR.at(model, signature.path, message, help)
            return
    yield from comparison.check_names("input", comparison.fed_names(), need_all=True)
    yield from comparison.check_names("output", comparison.fetched_names(), need_all=False)
    states = comparison.fetched_names(with_state=True)[len(model.config.output) :]
    yield from comparison.check_names("output", states, need_all=False, rule=RUNTIME_MISMATCH)
    yield from _check_fed_once(comparison)
    pairs = comparison.pairs()
    for pair in pairs:
        yield from comparison.check_type(pair)
        yield from _check_optional(comparison, pair) if pair.is_input else ()
    yield from _check_shapes(comparison, pairs)
    yield from _check_controls(comparison)
    yield from _advise(comparison)


def _check_release(comparison: FileComparison) -> Diagnostics:
    model, signature = comparison.model, comparison.signature
    if not model.options.triton_release:
        return
    release = find_release(model.options.triton_release)
    limits = release.onnx_limits
    found = {"IR version": signature.ir_version or 0, "opset": signature.opsets.get("ai.onnx", 0)}
    over = [(what, found[what], limit) for what, limit in zip(found, limits, strict=True) if found[what] > limit]
    if over and release.onnx_runtime is None:
        message = f"Whether Triton {release.name} reads {over[0][0]} {over[0][1]} is not known to this repotool."
        yield UNREAD_SIGNATURE.at(model, signature.path, message, "")
    elif over:
        has = " and ".join(f"{what} {value}" for what, value, _ in over)
        reads = " and ".join(f"{what} {limit}" for what, _, limit in over)
        runtime = f"Triton {release.name} has ONNX Runtime {release.onnx_runtime}"
        help = f"Export it with {reads} or lower, or use a newer Triton."
        yield NOT_IN_RELEASE.at(
            model, signature.path, f"{comparison.file} has {has}. {runtime}, which reads up to {reads}.", help
        )


def _check_fed_once(comparison: FileComparison) -> Diagnostics:
    """The backend counts inputs, controls, states and batch inputs together."""
    required, fed = {tensor.name for tensor in comparison.signature.required_inputs}, set()
    for path, name in comparison.fed_names():
        if name in required and name in fed:
            message = f"'{name}' is fed twice, so the config has more inputs than {comparison.file}."
            help = "Name it once. List the ordinary inputs under `input`, and leave controls and states out of it."
            yield UNKNOWN_TENSOR.at(comparison.model, path, message, help)
        fed.add(name)


def _check_optional(comparison: FileComparison, pair: Pair) -> Diagnostics:
    """An input may be optional only if the file has an initializer for it, and then it must be."""
    model, tensor, where = comparison.model, pair.configured, (*pair.path, "optional")
    if pair.is_optional and not pair.actual.optional:
        message = f"'{tensor.name}' can't be optional: {comparison.file} has no default value for it."
        yield UNSUPPORTED_TENSOR.at(model, where, message, "Remove optional.")
    elif pair.actual.optional and not pair.is_optional:
        message = f"'{tensor.name}' is an initializer in {comparison.file}, not a required input."
        yield UNSUPPORTED_TENSOR.at(model, (*pair.path, "name"), message, "Remove it, or add optional: true.")
    elif pair.is_optional and (model.config.max_batch_size or pair.is_ragged):
        message = f"'{tensor.name}' can't be optional in an ONNX model that takes batches."
        yield UNSUPPORTED_TENSOR.at(model, where, message, "Remove the input, or write max_batch_size: 0.")


def _check_shapes(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    model, config = comparison.model, comparison.model.config
    scattered = {name for entry in config.batch_output for name in entry.target_name}
    plain = []
    for pair in pairs:
        name, shape, where = pair.configured.name, pair.actual.shape, (*pair.path, "dims")
        if shape is None:
            message = f"{comparison.file} doesn't state the shape of '{name}', so its dims were not checked."
            yield UNREAD_SIGNATURE.at(model, where, message, "Run onnx.shape_inference on the model, and save it.")
        elif pair.is_ragged:
            if shape != (VARIABLE,):
                message = (
                    f"A ragged input reaches the model flat, but '{name}' is {format_shape(shape)} in "
                    f"{comparison.file}."
                )
                help = "Export the model with the shape [-1] for it, or remove allow_ragged_batch."
                yield SHAPE_MISMATCH.at(model, (*pair.path, "allow_ragged_batch"), message, help)
        elif not shape:
            if any(size != 1 for size in model_dims(pair.configured)):
                yield SHAPE_MISMATCH.at(
                    model, where, f"'{name}' is a scalar in {comparison.file}.", "Write dims: [ 1 ]."
                )
        elif pair.is_input or name not in scattered:
            plain.append(pair)
    axis_faults = list(_check_batch_axis(comparison, plain))
    yield from axis_faults
    for pair in plain:
        is_right_but_for_batching = _lacks_first_axis(pair) or fits(
            pair.actual.shape or (), model_dims(pair.configured), accepts
        )
        if not (axis_faults and is_right_but_for_batching):
            yield from comparison.check_shape(pair, accepts if pair.is_input else operator.eq)


def _check_batch_axis(comparison: FileComparison, pairs: list[Pair]) -> Diagnostics:
    """Faults of `max_batch_size` alone, which would otherwise show once for every tensor."""
    model, signature = comparison.model, comparison.signature
    if model.config.max_batch_size > 0:
        completes = model.options.auto_complete and lacks_tensors(model.written)
        tensors = [*signature.required_inputs, *signature.outputs] if completes else [pair.actual for pair in pairs]
        if fixed := [tensor for tensor in tensors if tensor.shape is not None and tensor.shape[:1] != (VARIABLE,)]:
            example = f"'{fixed[0].name}' has the shape {format_shape(fixed[0].shape or ())}"
            if fixed[1:]:
                example += f", and the first axis of {quoted(tensor.name for tensor in fixed[1:4])} is fixed too"
            yield CANNOT_BATCH.at(model, ("max_batch_size",), f"{comparison.file} takes no batches: {example}.")
    elif len(pairs) > 1 and can_batch(signature) and all(map(_lacks_first_axis, pairs)):
        message = f"The dims leave out the first axis that {comparison.file} has, but max_batch_size is 0."
        help = "Write max_batch_size: 8, or any size above 0, or put -1 first in every dims."
        yield SHAPE_MISMATCH.at(model, ("max_batch_size",), message, help)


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
            yield TYPE_MISMATCH.at(model, where, message, "Use the *_false_true list or the data_type that matches.")


def _advise(comparison: FileComparison) -> Diagnostics:
    model, config = comparison.model, comparison.model.config
    tensors = [tensor for _, tensor in model.tensors()]
    is_plain = tensors and not config.WhichOneof("scheduling_choice") and config.max_batch_size == 0
    if is_plain and can_batch(comparison.signature) and all(tensor.dims[:1] == [VARIABLE] for tensor in tensors):
        yield BATCHING_OFF.at(model, ("max_batch_size",), "The model may be able to take batches, but they are off.")
    on_cpu = sum(group.count for group in config.instance_group if group.kind == group.KIND_CPU)
    if on_cpu > 1 and "intra_op_thread_count" not in config.parameters:
        yield CROWDED_THREADS.at(model, ("instance_group",), f"Each of {on_cpu} CPU instances uses every core.")
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    if any(each.name == "tensorrt" for each in accelerators) and not config.model_warmup:
        yield COLD_START.at(model, ("optimization", "execution_accelerators"), "The first request builds the engine.")
    if config.optimization.graph.level == 2:
        yield OPTIMIZATION_OFF.at(model, ("optimization", "graph", "level"), "Level 2 turns graph optimization off.")

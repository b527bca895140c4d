"""The batch size, the dynamic batcher, its queues, and the response cache."""

from repotool.config import FieldPath
from repotool.config.schema import Batcher, model_config_pb2
from repotool.formats.first_axis import batch_axis_doubt
from repotool.repository.model import Model, Version
from repotool.tensors.spec import VARIABLE
from repotool.units import format_duration
from repotool.validate.rule import ERROR, HINT, WARNING, Diagnostics, Rule, quoted

INVALID_BATCH_SIZE = Rule(
    "invalid-batch-size",
    ERROR,
    "`max_batch_size` is negative, or a `preferred_batch_size` is outside 1 to `max_batch_size`. Triton checks this "
    "before it completes the config, so `max_batch_size` must be written.",
    "Raise `max_batch_size`, or remove the size.",
)
INVALID_PRIORITY = Rule(
    "invalid-priority",
    ERROR,
    "`default_priority_level`, or a key of `priority_queue_policy`, is outside 1 to `priority_levels`.",
    "Give a level in that range; 1 is the highest.",
)
ORDERING_CONFLICT = Rule(
    "ordering-conflict",
    ERROR,
    "`preserve_ordering` is set beside something that reorders requests: several priority levels, or "
    "a `DELAY` timeout.",
    "Remove one of the two.",
)
CACHE_CONFLICT = Rule(
    "cache-conflict",
    ERROR,
    "The response cache is on for a sequence model or a decoupled one.",
    "Remove `response_cache`.",
)
INVALID_METRICS = Rule(
    "invalid-metrics",
    ERROR,
    "A `metric_control` lacks its metric's `family`, or its histogram's `buckets`.",
    "Give `metric_identifier { family: ... }` and `histogram_options { buckets: [ ... ] }`.",
)
IDLE_SETTING = Rule(
    "idle-setting",
    WARNING,
    "A setting has no effect: a batcher where `max_batch_size` is 0, priority settings without `priority_levels`, or a "
    "`timeout_action` without a timeout.",
    "Add the setting that it depends on, or remove it.",
)
DELAY_PAST_TIMEOUT = Rule(
    "delay-past-timeout",
    WARNING,
    "The batcher may hold a request for longer than the queue's timeout, so requests fail when traffic is light.",
    "Make `max_queue_delay_microseconds` much smaller than `default_timeout_microseconds`.",
)
NO_DYNAMIC_BATCHING = Rule(
    "no-dynamic-batching",
    HINT,
    "The model takes batches, but without a batcher each request runs alone.",
    "Add `dynamic_batching { }`. `repotool analyze` measures what it gains.",
)
VARIABLE_SHAPE_BATCHING = Rule(
    "variable-shape-batching",
    HINT,
    "The dynamic batcher joins only requests whose inputs have equal shapes, so with varying sizes few batches form.",
    "Pad requests to a few fixed sizes, or set `allow_ragged_batch` if the model can take a ragged batch.",
)
LONG_QUEUE_DELAY = Rule(
    "long-queue-delay",
    HINT,
    "`max_queue_delay_microseconds` is a second or more. When traffic is light, each request waits that long.",
    "The unit is microseconds: 1000 is a millisecond. `repotool analyze` finds the best delay.",
)


def check_batching(model: Model) -> Diagnostics:
    config = model.config
    may_get_batcher = model.open_ended or model.spec.always_adds_batcher or not model.spec.is_checked
    if model.written.max_batch_size < 0:
        help = "Write 0 for a model that takes no batches, or else the largest batch."
        yield INVALID_BATCH_SIZE.at(
            model, ("max_batch_size",), f"max_batch_size is {model.written.max_batch_size}.", help
        )
    elif config.HasField("dynamic_batching"):
        yield from check_preferred_sizes(model, ("dynamic_batching",), model.written.dynamic_batching)
        yield from _advise_batcher(model)
    elif config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice") and not may_get_batcher:
        yield from _advise_adding_batcher(model)
    yield from _check_priorities(model)
    yield from _check_queues(model)
    yield from _check_cache_and_metrics(model)


def check_preferred_sizes(model: Model, path: FieldPath, batcher: Batcher) -> Diagnostics:
    limit = model.written.max_batch_size
    for index, size in enumerate(batcher.preferred_batch_size):
        if not 1 <= size <= limit:
            fault = "is not positive" if size < 1 else f"is above max_batch_size, {limit}"
            raised = f"Write max_batch_size: {max(batcher.preferred_batch_size)}"
            help = f"{raised}, or remove it."
            if size < 1:
                help = "Remove it."
            elif any(map(_has_fixed_first_axis, model.versions)):
                help = "Remove the batcher: the model's file has no variable first axis to batch along."
            elif model.config.max_batch_size == 0 and all(each.dims[:1] == [VARIABLE] for _, each in model.tensors()):
                help = f"{raised}, and leave the batch axis out of dims; or remove the batcher."
            where = (*path, "preferred_batch_size", index)
            yield INVALID_BATCH_SIZE.at(model, where, f"The preferred batch size {size} {fault}.", help)
            if size >= 1:
                return  # One max_batch_size is the cause of them all.


def _advise_adding_batcher(model: Model) -> Diagnostics:
    signatures = (version.signature for version in model.versions if version.signature)
    if any(each.may_change_rows and batch_axis_doubt(each) for each in signatures):
        return  # One caller's rows would affect another's.
    help = NO_DYNAMIC_BATCHING.help
    if model.spec.runs_script:
        help = f"If execute() runs its requests as one batch, a{help[1:]}"
    yield NO_DYNAMIC_BATCHING.at(model, ("max_batch_size",), "Requests are never batched together.", help)


def _advise_batcher(model: Model) -> Diagnostics:
    config, batcher = model.config, model.config.dynamic_batching
    if config.max_batch_size == 0:
        if not model.open_ended and not batcher.preferred_batch_size and not _tunes_queue(batcher):
            message = "dynamic_batching forms no batches, since max_batch_size is 0."
            help = "Set max_batch_size, and leave the batch axis out of dims; or remove dynamic_batching."
            if any(_has_fixed_first_axis(version) for version in model.versions):
                help = "Remove it: the model's file has no variable first axis to batch along."
            yield IDLE_SETTING.at(model, ("dynamic_batching",), message, help)
        return
    varying = [tensor.name for tensor in config.input if VARIABLE in tensor.dims and not tensor.allow_ragged_batch]
    if varying and config.max_batch_size > 1:
        message = f"Only requests with equal shapes of {quoted(varying)} are batched together."
        help = "Pad requests to a few fixed sizes."
        if model.spec.runs_script:  # It gets each request apart, so it needs no other change.
            help = "If execute() takes requests of different sizes, add allow_ragged_batch: true to those inputs."
        yield VARIABLE_SHAPE_BATCHING.at(model, ("dynamic_batching",), message, help)
    if batcher.max_queue_delay_microseconds >= 1_000_000:
        message = f"A lone request waits {format_duration(batcher.max_queue_delay_microseconds / 1e6)} for company."
        yield LONG_QUEUE_DELAY.at(model, ("dynamic_batching", "max_queue_delay_microseconds"), message)


def _has_fixed_first_axis(version: Version) -> bool:
    tensors = (*version.signature.required_inputs, *version.signature.outputs) if version.signature else ()
    return any(tensor.shape is not None and tensor.shape[:1] != (VARIABLE,) for tensor in tensors)


def _tunes_queue(batcher: model_config_pb2.ModelDynamicBatching) -> bool:
    """The batcher also provides priorities, timeouts and ordering, which work without batches."""
    return bool(batcher.priority_levels or batcher.preserve_ordering or batcher.HasField("default_queue_policy"))


def _check_priorities(model: Model) -> Diagnostics:
    batcher, path = model.config.dynamic_batching, ("dynamic_batching",)
    levels = batcher.priority_levels
    if not levels:
        if batcher.priority_queue_policy:
            message = "priority_queue_policy has no effect without priority_levels."
            yield IDLE_SETTING.at(model, (*path, "priority_queue_policy"), message)
        return
    if not 1 <= batcher.default_priority_level <= levels:
        message = f"default_priority_level is {batcher.default_priority_level}, outside 1 to {levels}."
        yield INVALID_PRIORITY.at(model, (*path, "default_priority_level"), message)
    for level in sorted(batcher.priority_queue_policy):
        if not 1 <= level <= levels:
            message = f"There is a queue policy for level {level}, outside 1 to {levels}."
            yield INVALID_PRIORITY.at(model, (*path, "priority_queue_policy", level, "key"), message)
    if batcher.preserve_ordering and levels > 1:
        message = f"preserve_ordering can't be kept with {levels} priority levels."
        yield ORDERING_CONFLICT.at(model, (*path, "preserve_ordering"), message)


def _check_queues(model: Model) -> Diagnostics:
    batcher = model.config.dynamic_batching
    policies: dict[FieldPath, model_config_pb2.ModelQueuePolicy] = {
        ("dynamic_batching", "default_queue_policy"): batcher.default_queue_policy
    }
    for level, policy in sorted(batcher.priority_queue_policy.items()):
        policies["dynamic_batching", "priority_queue_policy", level, "value"] = policy
    for path, policy in policies.items():
        timeout, delays = policy.default_timeout_microseconds, policy.timeout_action == policy.DELAY
        if timeout and delays and batcher.preserve_ordering:
            yield ORDERING_CONFLICT.at(model, (*path, "timeout_action"), "preserve_ordering can't be kept with DELAY.")
        elif delays and not timeout:
            message = "timeout_action has no effect without default_timeout_microseconds."
            yield IDLE_SETTING.at(model, (*path, "timeout_action"), message)
        elif not delays and 0 < timeout <= batcher.max_queue_delay_microseconds:
            message = (
                f"Requests time out after {timeout} us, and may be held for {batcher.max_queue_delay_microseconds}."
            )
            yield DELAY_PAST_TIMEOUT.at(model, (*path, "default_timeout_microseconds"), message)


def _check_cache_and_metrics(model: Model) -> Diagnostics:
    config = model.config
    if config.response_cache.enable and (
        config.HasField("sequence_batching") or config.model_transaction_policy.decoupled
    ):
        kind = "sequence" if config.HasField("sequence_batching") else "decoupled"
        yield CACHE_CONFLICT.at(
            model, ("response_cache", "enable"), f"The responses of a {kind} model can't be cached."
        )
    for index, control in enumerate(config.model_metrics.metric_control):
        lacking = (
            "family" if not control.metric_identifier.family else "" if control.histogram_options.buckets else "buckets"
        )
        if lacking:
            yield INVALID_METRICS.at(
                model, ("model_metrics", "metric_control", index), f"This control has no {lacking}."
            )

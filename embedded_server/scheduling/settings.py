"""What a config says about batching, in seconds and rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from repotool.config import ModelConfig, model_config_pb2


@dataclass(frozen=True)
class QueuePolicy:
    """The rules of one priority level. Zero means no limit."""

    timeout: float = 0.0
    allow_timeout_override: bool = False
    demote_on_timeout: bool = False  # DELAY, rather than REJECT.
    max_size: int = 0

    @classmethod
    def from_config(cls, policy: model_config_pb2.ModelQueuePolicy) -> "QueuePolicy":
        return cls(
            policy.default_timeout_microseconds / 1e6,
            policy.allow_timeout_override,
            policy.timeout_action == policy.DELAY,
            policy.max_queue_size,
        )


def has_fixed_shapes(config: ModelConfig) -> bool:
    """Whether any two requests may share a batch, so that Triton need not look at each as it arrives."""
    return not any(each.is_shape_tensor or (-1 in each.dims and not each.allow_ragged_batch) for each in config.input)


@dataclass(frozen=True)
class BatchSettings:
    max_rows: int = 0  # Zero where there is no batcher: each request runs alone.
    preferred: tuple[int, ...] = ()  # Empty stands for `max_rows`.
    delay: float = 0.0
    instances: int = 1
    priority_levels: int = 0
    default_priority: int = 0
    queue: QueuePolicy = QueuePolicy()
    level_queues: Mapping[int, QueuePolicy] = field(default_factory=dict)
    fixed_shapes: bool = False

    @classmethod
    def from_config(cls, config: ModelConfig, instances: int) -> "BatchSettings":
        if not config.HasField("dynamic_batching"):
            return cls(instances=instances)
        batching = config.dynamic_batching
        return cls(
            max_rows=max(1, config.max_batch_size),
            preferred=tuple(batching.preferred_batch_size),
            delay=batching.max_queue_delay_microseconds / 1e6,
            instances=instances,
            priority_levels=batching.priority_levels,
            default_priority=batching.default_priority_level,
            queue=QueuePolicy.from_config(batching.default_queue_policy),
            level_queues={level: QueuePolicy.from_config(own) for level, own in batching.priority_queue_policy.items()},
            fixed_shapes=has_fixed_shapes(config),
        )

    @property
    def prefetches(self) -> bool:
        """Whether batches form while every instance is busy. Triton's do, unless a rule needs requests left queued."""
        limited = self.queue.timeout or self.queue.allow_timeout_override or self.queue.max_size
        return bool(self.max_rows) and not (self.priority_levels or limited)

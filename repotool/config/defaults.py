"""What Triton fills in before it serves a config."""

from repotool.config.schema import Batcher, ModelConfig, copy_config

DEFAULT_SEQUENCE_IDLE_MICROSECONDS = 1_000_000


def normalized(config: ModelConfig) -> ModelConfig:
    """A copy with the defaults that don't depend on the machine."""
    config = copy_config(config)
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    batchers: list[Batcher] = [config.dynamic_batching] if config.HasField("dynamic_batching") else []
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        if not sequences.max_sequence_idle_microseconds:
            sequences.max_sequence_idle_microseconds = DEFAULT_SEQUENCE_IDLE_MICROSECONDS
        batchers += [sequences.oldest] if sequences.HasField("oldest") else []
    for batcher in batchers:
        if not batcher.preferred_batch_size and config.max_batch_size > 0:
            batcher.preferred_batch_size.append(config.max_batch_size)
    if not config.HasField("ensemble_scheduling"):
        for name in ("input_pinned_memory", "output_pinned_memory"):
            if not config.optimization.HasField(name):
                getattr(config.optimization, name).enable = True
    return config

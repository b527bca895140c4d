"""What Triton fills in before it serves a config."""

from collections.abc import Sequence

from repotool.config.schema import ModelConfig, copy_config, model_config_pb2

DEFAULT_SEQUENCE_IDLE_MICROSECONDS = 1_000_000
_TWO_CPU_INSTANCES = ("onnxruntime", "tensorflow")


def normalized(config: ModelConfig) -> ModelConfig:
    """A copy with the defaults that don't depend on the machine."""
    config = copy_config(config)
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    batchers = [config.dynamic_batching] if config.HasField("dynamic_batching") else []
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


def with_instance_groups(config: ModelConfig, gpus: Sequence[int]) -> ModelConfig:
    """A copy in which each group has the name, kind, count and GPUs that Triton gives it on a machine with `gpus`."""
    config = copy_config(config)
    if config.HasField("ensemble_scheduling"):
        return config
    kinds = model_config_pb2.ModelInstanceGroup
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == kinds.KIND_AUTO:
            group.kind = kinds.KIND_GPU if gpus and set(group.gpus) <= set(gpus) else kinds.KIND_CPU
        if group.count < 1:
            group.count = 2 if group.kind == kinds.KIND_CPU and config.backend in _TWO_CPU_INSTANCES else 1
        if group.kind == kinds.KIND_GPU and not group.gpus:
            group.gpus.extend(gpus)
    return config

"""The kind of device that a config asks for, and what `--device cpu` does to it."""

from repotool.config.schema import ModelConfig, copy_config


def asks_for_gpu(config: ModelConfig) -> bool:
    return any(group.kind == group.KIND_GPU or group.gpus for group in config.instance_group)


def moved_to_cpu(config: ModelConfig) -> ModelConfig:
    """Every group on the CPU, with as many instances as the GPUs that it names, or else one GPU, would hold."""
    config = copy_config(config)
    if not config.HasField("ensemble_scheduling"):
        for group in config.instance_group or [config.instance_group.add()]:
            if group.kind == group.KIND_GPU or group.gpus:
                group.count = max(1, group.count) * max(1, len(group.gpus))
            group.kind = group.KIND_CPU
            group.ClearField("gpus")
    return config


def leaves_device_open(config: ModelConfig) -> bool:
    """Whether a group goes to a GPU where there is one, and none insists on it."""
    kinds = [group.kind == group.KIND_AUTO for group in config.instance_group]
    return not (asks_for_gpu(config) or config.HasField("ensemble_scheduling")) and any(kinds or [True])

"""From a config's instance groups to the instances that this machine will run."""

from typing import Literal

from embedded_server.backends.interface import Placement
from repotool.backends import backend_spec
from repotool.config import ModelConfig, copy_config
from repotool.config.schema import InstanceGroup
from repotool.errors import RepotoolError
from repotool.gpus import Device
from repotool.repository import with_instance_groups

_KINDS: dict[int, Literal["CPU", "GPU", "MODEL"]] = {
    InstanceGroup.KIND_CPU: "CPU",
    InstanceGroup.KIND_GPU: "GPU",
    InstanceGroup.KIND_MODEL: "MODEL",
}


def place_groups(config: ModelConfig, device: Device, gpu_count: int) -> ModelConfig:
    """The config with each group's name, kind, count and GPUs filled in."""
    config, engine = copy_config(config), backend_spec(config.backend).engine
    for group in config.instance_group:
        if group.kind == InstanceGroup.KIND_AUTO and group.gpus:  # Triton loads such a group on those GPUs or nowhere.
            group.kind = InstanceGroup.KIND_GPU
    if device is Device.CPU:
        for group in config.instance_group:
            if group.kind == InstanceGroup.KIND_GPU:
                # As many instances as the named GPUs, or else one GPU, would hold.
                group.kind, group.count = InstanceGroup.KIND_CPU, max(1, group.count) * max(1, len(group.gpus))
                group.ClearField("gpus")
            elif group.kind == InstanceGroup.KIND_MODEL and engine and engine.follows_instance_group:
                # It would take a GPU by itself.
                group.kind = InstanceGroup.KIND_CPU
    config = with_instance_groups(config, range(gpu_count))
    for group in config.instance_group:
        if group.kind == InstanceGroup.KIND_GPU and not gpu_count:
            raise RepotoolError(
                f"instance group {group.name} of model {config.name} has kind KIND_GPU but no GPUs are available.",
                "Serve it with --device cpu.",
            )
        if group.kind == InstanceGroup.KIND_GPU and (absent := [gpu for gpu in group.gpus if not 0 <= gpu < gpu_count]):
            raise RepotoolError(
                f"instance group {group.name} of model {config.name} names GPU {absent[0]}, "
                f"and this machine has GPUs 0 to {gpu_count - 1}.",
                "Change its gpus, or serve it with --device cpu.",
            )
    if config.instance_group and all(group.passive for group in config.instance_group):
        raise RepotoolError(f"Every instance group of model {config.name} is passive, so nothing would answer.")
    return config


def placements(config: ModelConfig) -> list[tuple[Placement, bool]]:
    """Each instance of a placed config, and whether it is passive: loaded, but sent no requests."""
    instances = []
    for group in config.instance_group:
        kind = _KINDS[group.kind]
        for index in range(group.count):
            for gpu in group.gpus if kind == "GPU" else [0]:
                instances.append((Placement(f"{group.name}_{index}", kind, gpu, tuple(group.profile)), group.passive))
    return instances

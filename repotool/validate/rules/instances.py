"""Instance groups. No verdict depends on the GPUs of the machine that validates."""

from repotool.backends.tensorrt import is_plan, profile_index
from repotool.config import FieldPath
from repotool.config.schema import InstanceGroup, enum_name
from repotool.repository.model import Model
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule
from repotool.validate.rules.tensors import TENSORRT_ONLY

INVALID_INSTANCE_GROUP = Rule(
    "invalid-instance-group",
    ERROR,
    "An instance group can load on no machine: it lists `gpus` with `KIND_CPU` or `KIND_MODEL`, has a GPU outside "
    "0 to 31 or a malformed `profile`, or its kind is one that the backend lacks.",
    "List `gpus` only with `KIND_GPU`. TensorRT runs only on GPUs, and OpenVINO only on the CPU.",
)
RESOURCE_CONFLICT = Rule(
    "resource-conflict",
    WARNING,
    "A rate limiter's resource is global in one place and per device in another. With "
    "`--rate-limit`, Triton refuses it.",
    "Give `global` the same value wherever the resource is named.",
)
NO_ACTIVE_INSTANCE = Rule(
    "no-active-instance",
    WARNING,
    "Every instance group is `passive`, so no request is ever run.",
    "Remove `passive` from one group.",
)
_MOST_GPUS = 32  # Twice what NVIDIA's largest servers have.


def check_instances(model: Model) -> Diagnostics:
    groups = model.config.instance_group
    scopes: dict[str, bool] = {}
    for index, group in enumerate(groups):
        path = ("instance_group", index)
        yield from _check_devices(model, path, group)
        yield from _check_profiles(model, path, group)
        for number, resource in enumerate(group.rate_limiter.resources):
            is_global = getattr(resource, "global")
            if scopes.setdefault(resource.name, is_global) != is_global:
                message = f"The resource '{resource.name}' is both global and per device."
                yield RESOURCE_CONFLICT.at(model, (*path, "rate_limiter", "resources", number), message)
    if groups and all(group.passive for group in groups):
        yield NO_ACTIVE_INSTANCE.at(model, ("instance_group", 0, "passive"), "Every instance is passive.")


def _check_devices(model: Model, path: FieldPath, group: InstanceGroup) -> Diagnostics:
    kind = enum_name(group, "kind")
    if kind not in ("KIND_AUTO", *model.spec.instance_kinds):
        help = f"Write {model.spec.instance_kinds[0]}."
        yield INVALID_INSTANCE_GROUP.at(
            model, (*path, "kind"), f"The {model.backend} backend can't run as {kind}.", help
        )
    elif group.gpus and kind in ("KIND_CPU", "KIND_MODEL"):
        help = "Remove gpus, or write kind: KIND_GPU."
        yield INVALID_INSTANCE_GROUP.at(model, (*path, "gpus"), f"A group of {kind} can't list gpus.", help)
    else:
        # With KIND_AUTO, a GPU that isn't there turns the group into a CPU group, which may list none.
        for index, gpu in enumerate(group.gpus):
            if not 0 <= gpu < _MOST_GPUS:
                help = "GPUs count from 0 on each server. Leave gpus out to use them all."
                yield INVALID_INSTANCE_GROUP.at(model, (*path, "gpus", index), f"There is no GPU {gpu}.", help)


def _check_profiles(model: Model, path: FieldPath, group: InstanceGroup) -> Diagnostics:
    if group.profile and not is_plan(model.config):
        yield TENSORRT_ONLY.at(model, (*path, "profile"), "profile is only for TensorRT plans.")
        return
    for index, name in enumerate(group.profile):
        if profile_index(name) is None:
            help = 'Name a profile by its index, such as "0".'
            yield INVALID_INSTANCE_GROUP.at(model, (*path, "profile", index), f"'{name}' is not a profile.", help)

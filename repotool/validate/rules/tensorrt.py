"""A config against a TensorRT plan's tensors and profiles, and the plan against its sidecar."""

from repotool.backends.releases import find_release, loads_plan
from repotool.backends.tensorrt import largest_batch, profile_index, selected_profiles
from repotool.config.schema import model_dims
from repotool.formats.sidecar import PlanRuntime, SidecarError, read_sidecar
from repotool.formats.tensorrt_plan import plan_runtime
from repotool.repository.model import Model, Version
from repotool.tensors.spec import VARIABLE, format_shape
from repotool.validate.rule import ERROR, NOTE, WARNING, Diagnostics, Rule
from repotool.validate.rules.signatures import SHAPE_MISMATCH, FileComparison, Pair, overlaps

OUTSIDE_PROFILE = Rule(
    "outside-profile",
    ERROR,
    "`max_batch_size` or a fixed size in `dims` is outside the plan's optimization profile, or an "
    "instance group names a "
    "profile that the plan lacks.",
    "Keep the config within the profile, or build the plan again with wider `--min-shapes` and `--max-shapes`.",
)
BELOW_PROFILE = Rule(
    "below-profile",
    WARNING,
    "The plan's smallest batch is above 1. Triton loads it, and smaller batches fail.",
    "Build the plan again with a batch of 1 in `--min-shapes`.",
)
STALE_PLAN = Rule(
    "stale-plan",
    WARNING,
    "The model that a plan was built from has changed since.",
    "Run `repotool build-engine` again.",
)
PLAN_VERSION = Rule(
    "plan-version",
    WARNING,
    "The plan was built by another TensorRT than the release given by `--triton-release` has. Plans load only in the "
    "version that built them.",
    "Build it with that release's TensorRT.",
)
PLAN_VERSION_UNCHECKED = Rule(
    "plan-version-unchecked",
    NOTE,
    "repotool doesn't know which TensorRT this release of Triton has.",
    "Compare the plan's version with NVIDIA's release notes.",
)
RTX_PLAN = Rule(
    "rtx-plan",
    WARNING,
    "The plan is for TensorRT-RTX, a runtime of its own. `repotool serve` loads it; Triton is not known to.",
    "For Triton, build it with `--runtime tensorrt`.",
)


def check_tensorrt(comparison: FileComparison) -> Diagnostics:
    yield from comparison.check_names("input", comparison.fed_names(), need_all=True)
    yield from comparison.check_names("output", comparison.fetched_names(with_state=True), need_all=True)
    yield from _check_batch_range(comparison)
    scattered = {name for entry in comparison.model.config.batch_output for name in entry.target_name}
    for pair in comparison.pairs():
        yield from comparison.check_type(pair)
        tensor = pair.configured
        if tensor.is_shape_tensor:
            yield from _check_shape_tensor(comparison, pair)
        elif not (tensor.name in scattered or pair.is_ragged):
            faults = list(comparison.check_shape(pair, overlaps)) if pair.actual.shape else []
            yield from faults or _check_sizes(comparison, pair)


def _check_shape_tensor(comparison: FileComparison, pair: Pair) -> Diagnostics:
    """A signature doesn't mark shape tensors, but they are only ever one list of sizes."""
    if len(shape := pair.actual.shape or ()) > 1:
        message = f"'{pair.configured.name}' is no shape tensor: it is {format_shape(shape)} in {comparison.file}."
        yield SHAPE_MISMATCH.at(comparison.model, (*pair.path, "is_shape_tensor"), message, "Remove is_shape_tensor.")


def _check_batch_range(comparison: FileComparison) -> Diagnostics:
    model, config, signature = comparison.model, comparison.model.config, comparison.signature
    for index, group in enumerate(config.instance_group):
        for number, name in enumerate(group.profile):
            if (profile_index(name) or 0) >= len(signature.profiles):
                message = f"{comparison.file} has no profile {name}: it has {len(signature.profiles)}, counted from 0."
                yield OUTSIDE_PROFILE.at(
                    model, ("instance_group", index, "profile", number), message, "Name one of those."
                )
    profiles = selected_profiles(config, signature)
    if not profiles or config.max_batch_size <= 0 or any(tensor.allow_ragged_batch for tensor in config.input):
        return
    largest = largest_batch(config, signature)
    smallest = min(max((sizes.minimum[0] for sizes in each.values() if sizes.minimum), default=1) for each in profiles)
    if config.max_batch_size > largest:
        message = (
            f"max_batch_size is {config.max_batch_size}, and {comparison.file} takes batches of at most {largest}."
        )
        help = f"Write max_batch_size: {largest}, or build the plan again with larger --max-shapes."
        yield OUTSIDE_PROFILE.at(model, ("max_batch_size",), message, help)
    if smallest > 1:
        yield BELOW_PROFILE.at(model, ("max_batch_size",), f"{comparison.file} takes no batch smaller than {smallest}.")


def _check_sizes(comparison: FileComparison, pair: Pair) -> Diagnostics:
    batched, name = comparison.model.config.max_batch_size > 0, pair.configured.name
    for profile in selected_profiles(comparison.model.config, comparison.signature):
        if not pair.is_input or name not in profile:
            continue
        bounds = zip(
            model_dims(pair.configured), profile[name].minimum[batched:], profile[name].maximum[batched:], strict=False
        )
        for axis, (size, least, most) in enumerate(bounds):
            if size != VARIABLE and not least <= size <= most:
                message = f"Axis {axis + batched} of '{name}' is {size}, and {comparison.file} takes {least} to {most}."
                yield OUTSIDE_PROFILE.at(comparison.model, (*pair.path, "dims", axis), message)


def check_plan(model: Model, version: Version) -> Diagnostics:
    """What can be told of a plan whether or not its tensors can be read."""
    plan = version.file
    assert plan is not None
    try:
        with plan.open("rb") as file:
            runtime = plan_runtime(file.read(4))
        sidecar = read_sidecar(plan) if version.signature else None
    except (OSError, SidecarError):  # Reading the signature has reported it, or TensorRT stood in for the sidecar.
        return
    name = f"{version.number}/{plan.name}"
    if changed := sidecar and sidecar.changed_sources(plan):
        yield STALE_PLAN.at(model, plan, f"{changed[0]} has changed since {name} was built from it.")
    if runtime is PlanRuntime.RTX or (sidecar and sidecar.runtime is PlanRuntime.RTX):
        yield RTX_PLAN.at(model, plan, f"{name} is a TensorRT-RTX plan.")
    elif sidecar and model.options.triton_release:
        release = find_release(model.options.triton_release)
        built = f"{name} was built by TensorRT {sidecar.tensorrt_version}"
        if release.tensorrt is None:
            yield PLAN_VERSION_UNCHECKED.at(model, plan, f"{built}; which one Triton {release.name} has is not known.")
        elif not loads_plan(release.tensorrt, sidecar.tensorrt_version, sidecar.is_version_compatible):
            yield PLAN_VERSION.at(model, plan, f"{built}, and Triton {release.name} has {release.tensorrt}.")

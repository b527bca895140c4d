"""Which of NVIDIA's images holds a repository's backends, and in which release."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from analyzer.export.packages import imported_packages, requirements
from repotool.backends import SPECS, releases
from repotool.backends.releases import IMAGES, TritonImage
from repotool.backends.spec import BackendSpec
from repotool.errors import RepotoolError
from repotool.formats.errors import ModelFileError
from repotool.formats.sidecar import PlanRuntime, read_sidecar
from repotool.formats.signature import ModelFormat
from repotool.repository import Model

_REGISTRY = "nvcr.io/nvidia/tritonserver"
_OWN_IMAGE = "Export each with --model, or build an image that has them all and give it with --image."


class Image(NamedTuple):
    reference: str
    release: str | None  # None for an image of the user's own whose tag doesn't tell.
    notes: Sequence[str] = ()
    requirements: Sequence[str] = ()


def choose_image(models: Sequence[Model], release: str | None, own: str | None) -> Image:
    if own:
        return _own_image(own, release)
    flavor = _choose_flavor(models)
    plans = _plan_versions(models)
    if release and release < flavor.first:
        raise RepotoolError(
            f"export writes for the {flavor.suffix} image of Triton {flavor.first} and later, not {release}.",
            "Give a newer --triton-release.",
        )
    release = release or _newest_fitting(flavor, models, plans)
    _require_same_tensorrt(plans, release)
    notes = []
    if lacking := requirements(models, flavor.packages):
        notes.append(
            f"The Python models need {', '.join(lacking)}, which NVIDIA's image may lack. "
            "Build the Dockerfile, push it, and export again with --image."
        )
    if release > flavor.last:
        notes.append(f"repotool knows the {flavor.suffix} image up to {flavor.last}: check that {release} has one.")
    if plans:
        notes.append(
            "A TensorRT plan loads only on the kind of GPU, and the exact version of TensorRT, that built it. "
            f"Compare both with the nodes, and with the release notes of Triton {release}."
        )
    return Image(f"{_REGISTRY}:{release}-{flavor.suffix}", release, notes, lacking)


def _own_image(reference: str, release: str | None) -> Image:
    name, _, tag = reference.rpartition("/")[2].partition(":")
    if not re.fullmatch(r"[A-Za-z0-9][\w./:@-]*", reference, re.ASCII):
        raise RepotoolError(f"--image {reference!r} is not an image's name.", "Write REGISTRY/NAME:TAG.")
    if not name or tag in ("", "latest"):
        raise RepotoolError(f"--image {reference} is not pinned.", "Add the tag of one build, or its @sha256: digest.")
    with suppress(RepotoolError):
        release = release or releases.parse_release(tag)
    return Image(reference, release)


def _choose_flavor(models: Sequence[Model]) -> TritonImage:
    needs = {model.name: spec for model in models if (spec := _needed_backend(model))}
    for flavor in IMAGES:
        if all(flavor in spec.images for spec in needs.values()):
            return flavor
    examples = {spec.name: name for name, spec in needs.items() if spec.images != IMAGES}
    listed = " and ".join(f"{backend} (for '{name}')" for backend, name in examples.items())
    help = _OWN_IMAGE if len(examples) > 1 else "Build an image that has it, and give that with --image."
    raise RepotoolError(
        f"None of NVIDIA's Triton images has the backend{'s' if len(examples) > 1 else ''} {listed}.", help
    )


def _needed_backend(model: Model) -> BackendSpec | None:
    """None where the image need hold none."""
    if model.is_ensemble:
        return None
    folders = [model.folder, *(version.folder for version in model.versions)]
    if any(entry.name == f"libtriton_{model.backend}.so" for folder in folders for entry in folder.iterdir()):
        return None
    imports = imported_packages(model)
    engines = [spec for spec in SPECS.values() if spec.engine and spec.engine.package in imports]
    return engines[-1] if engines else model.spec


def _plan_versions(models: Sequence[Model]) -> dict[str, str | None]:
    """For each plan, the TensorRT that built it, such as 10.13, or None if no sidecar says."""
    versions: dict[str, str | None] = {}
    with_plans = [model for model in models if model.spec.model_file(model.config)[1] is ModelFormat.TENSORRT]
    plans = [version.file for model in with_plans for version in model.versions]
    for plan in filter(None, plans):
        sidecar = None
        with suppress(ModelFileError):
            sidecar = read_sidecar(plan)
        if sidecar and sidecar.runtime is PlanRuntime.RTX:
            raise RepotoolError(
                f"{plan} is a TensorRT-RTX plan, which Triton's images have no runtime for.",
                "Build it again with `repotool build-engine --runtime tensorrt`.",
            )
        versions[str(plan)] = ".".join(sidecar.tensorrt_version.split(".")[:2]) if sidecar else None
    return versions


def _newest_fitting(flavor: TritonImage, models: Sequence[Model], plans: dict[str, str | None]) -> str:
    """An engine fits one release at most, so that is never guessed."""
    help = "Give the release whose TensorRT built it with --triton-release, or an image with --image."
    if built := next((model.spec for model in models if model.spec.built_for_one_release), None):
        raise RepotoolError(f"A {built.title} engine loads only in the release that built it.", help)
    years = range(int(flavor.first[:2]), int(flavor.last[:2]) + 1)
    names = [f"{year}.{month:02}" for year in years for month in range(1, 13)]
    names = [name for name in names if flavor.first <= name <= flavor.last]
    for dropped_in in (model.spec.dropped_in for model in models if model.spec.dropped_in):
        names = [name for name in names if name < dropped_in]
    for plan, version in plans.items():
        if version is None:
            raise RepotoolError(f"{plan} has no sidecar to say which TensorRT built it.", help)
        names = [name for name in names if releases.find_release(name).tensorrt == version]
        if not names:
            fault = f"{plan} was built by TensorRT {version}, and repotool knows no release that has it"
            raise RepotoolError(f"{fault}{' and fits the other models' if len(models) > 1 else ''}.", help)
    return names[-1]


def _require_same_tensorrt(plans: dict[str, str | None], release: str) -> None:
    held = releases.find_release(release).tensorrt
    for plan, version in plans.items():
        if held and version and version != held:
            raise RepotoolError(
                f"{plan} was built by TensorRT {version}, and Triton {release} has {held}.",
                "Give another release, or build the plan again. For a version-compatible plan, use --image.",
            )

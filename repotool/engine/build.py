"""From a model file to an installed engine. Cheap checks come first, and the repository is touched last."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from repotool import __version__
from repotool.authoring.batch_axis import Batching, choose_batching
from repotool.authoring.drafting import default_name
from repotool.authoring.hints import Hints, apply_hints
from repotool.config.schema import model_dims
from repotool.data.samples import Preprocess
from repotool.engine.build_process import Builder, BuilderSettings
from repotool.engine.destination import Destination
from repotool.engine.engine_check import batches_within, check_engine
from repotool.engine.profiles import KnownShapes, ShapeOptions, choose_profile, with_batch_profiles
from repotool.engine.toolchain import Toolchain
from repotool.engine.torch_export import export_to_onnx
from repotool.errors import RepotoolError
from repotool.files import file_sha256
from repotool.formats.sidecar import Sidecar, SourceFile
from repotool.formats.signature import ModelFormat, ModelTensor, Profile, Signature
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.options import QuantizeOptions, Thresholds
from repotool.quantize.quantizer import NoReferenceError, coarsest_precision, open_reference, quantize_model
from repotool.quantize.samples import Samples, collect_samples
from repotool.quantize.source import Source, model_files, open_source, without_padding
from repotool.runtimes.tensorrt import TensorRtRuntime
from repotool.tensors.spec import VARIABLE, TensorSpec


@dataclass(frozen=True)
class BuildOptions:
    model: Signature
    repository: Path
    name: str | None
    quantize: QuantizeOptions
    toolchain: Toolchain
    shapes: ShapeOptions
    thresholds_for: Callable[[Precision], Thresholds]  # A graph that is built as it is has a precision of its own.
    settings: BuilderSettings
    input_hints: tuple[TensorSpec, ...] = ()
    tuned_batches: tuple[int, ...] = ()
    force: bool = False
    preprocess: Preprocess | None = None
    samples: Samples | None = None  # In place of a file's.


class BuildStatus(StrEnum):
    INSTALLED = "installed"
    UNCHANGED = "unchanged"
    REFUSED = "refused"


@dataclass(frozen=True)
class BuildOutcome:
    status: BuildStatus
    profile: Profile
    quantization: Mapping[str, Any] | None = None
    engine_check: Mapping[str, Any] | None = None
    plan: Path | None = None
    note: str = ""
    unchecked: str = ""  # Why the engine has not run, though there is a GPU for it.


def build_and_install(options: BuildOptions, scratch: Path, progress: Progress) -> BuildOutcome:
    original = options.model
    source_name = default_name(original.path)
    precision = _precision_of(options)
    earlier = options.repository / f"{source_name}_{options.quantize.precision}"  # A rebuild must stay a rebuild.
    name = options.name or (earlier.name if earlier.is_dir() else f"{source_name}_{precision}")
    destination = Destination.find(options.repository, name, original.path, source_name)
    with progress.step("Loading the model" if original.format is ModelFormat.ONNX else "Exporting to ONNX"):
        hashes = {path: file_sha256(path) for path in model_files(original) if path.is_file()}
        source, exported = _as_onnx(original, options, scratch)
    samples = (
        collect_samples(source, options.quantize, scratch, progress, options.preprocess)
        if options.quantize.calibration
        else options.samples
    )
    profile = choose_profile(source, options.shapes, _known_shapes(destination, samples, exported))
    profiles = with_batch_profiles(profile, options.tuned_batches, source)
    description = _describe_build(options, profile)
    fingerprint = hashlib.sha256(json.dumps([description, *hashes.values()], sort_keys=True).encode()).hexdigest()
    latest = destination.latest_sidecar()
    if latest and latest.fingerprint == fingerprint and not options.force:
        plan = destination.plan_path(destination.latest_version)
        return BuildOutcome(BuildStatus.UNCHANGED, profile, latest.quantization, latest.engine_check, plan)

    builder = Builder(options.toolchain, profiles, original.path, options.settings)
    outcome, built = _build_and_check(options, source, samples, builder, scratch, progress)
    if built is None:
        return outcome
    version = destination.latest_version + 1
    plan = destination.plan_path(version)
    signature = replace(built, outputs=tuple(_with_declared_sizes(each, source.signature) for each in built.outputs))
    sidecar = Sidecar(
        plan_sha256=file_sha256(built.path),
        runtime=options.toolchain.runtime,
        tensorrt_version=options.toolchain.version,
        gpu=options.toolchain.gpu.name if options.toolchain.gpu else None,
        compute_capabilities=options.toolchain.capabilities,
        precision=precision,
        inputs=signature.inputs,
        outputs=signature.outputs,
        profiles=signature.profiles,
        sources=tuple(SourceFile(_relative(path, plan.parent), sha256) for path, sha256 in hashes.items()),
        fingerprint=fingerprint,
        quantization=outcome.quantization,
        engine_check=outcome.engine_check,
        settings=description,
    )
    batching = _choose_batching(signature, source, options.shapes.max_batch_size)
    with progress.step("Installing the engine"):
        destination.install(signature, batching, sidecar, version, scratch)
    return replace(outcome, plan=plan, note=destination.policy_note(version) or batching.advice)


def _precision_of(options: BuildOptions) -> Precision:
    """A graph that is built as it is has its own."""
    is_as_it_is = options.quantize.precision is Precision.FP32 and options.model.format is ModelFormat.ONNX
    return coarsest_precision(options.model.path) if is_as_it_is else options.quantize.precision


def _build_and_check(
    options: BuildOptions, source: Source, samples: Samples | None, builder: Builder, scratch: Path, progress: Progress
) -> tuple[BuildOutcome, Signature | None]:
    """No signature if a gate refuses."""
    quantize, profile, plan = options.quantize, builder.profiles[0], scratch / "model.plan"
    if quantize.precision is Precision.FP32 and options.toolchain.gpu is None:
        return BuildOutcome(BuildStatus.INSTALLED, profile), builder.run(source.path, plan, progress)
    if samples is None:
        usual = {name: shapes.optimum[source.batched :] for name, shapes in profile.items()}
        samples = collect_samples(source, replace(quantize, shapes=usual), scratch, progress)
    outcome = BuildOutcome(BuildStatus.REFUSED, profile)
    if quantize.precision is Precision.FP32:
        quantize = replace(quantize, thresholds=options.thresholds_for(coarsest_precision(source.path)))
        try:
            onnx, reference = source.path, open_reference(source, samples, quantize, scratch, progress)
        except NoReferenceError as error:
            outcome = BuildOutcome(BuildStatus.INSTALLED, profile, unchecked=error.cause)
            return outcome, builder.run(source.path, plan, progress)
    else:
        builder.run(source.path, None, progress)
        graph, result, reference = quantize_model(source, samples, quantize, scratch, progress)
        onnx, outcome = graph.write_beside_spool(), replace(outcome, quantization=result)
        if not result["passed"]:
            return outcome, None
    batches = batches_within(profile, reference.held_out) if options.toolchain.gpu else None
    signature = builder.run(onnx, plan, progress)
    if batches:
        with progress.step("Running the engine"), TensorRtRuntime(plan, allow_host_code=True) as engine:
            check = check_engine(engine, profile, source.path, reference, batches, quantize.thresholds, samples)
        outcome = replace(outcome, engine_check=check)
        if not check["passed"]:
            return outcome, None
    return replace(outcome, status=BuildStatus.INSTALLED), signature


def _choose_batching(engine: Signature, source: Source, requested: int | None) -> Batching:
    if not source.batched:
        return source.batching
    batching = choose_batching(engine)
    return replace(batching, max_batch_size=min(batching.max_batch_size, requested or batching.max_batch_size))


def _as_onnx(original: Signature, options: BuildOptions, scratch: Path) -> tuple[Source, Profile]:
    if original.format is ModelFormat.ONNX:
        path, bounds = original.path, {}
    else:
        path = scratch / "exported" / f"{original.path.stem}.onnx"
        path.parent.mkdir()
        described = apply_hints(original, _hints(original, options))
        bounds = dict(export_to_onnx(described, options.shapes, path))
    size = options.shapes.max_batch_size
    source, _ = without_padding(open_source(path, size), scratch, size)  # TensorRT must know every shape beforehand.
    if not source.inputs:
        raise RepotoolError(f"{original.path} has no inputs.", "Export it again with an example input.")
    return source, bounds


def _hints(original: Signature, options: BuildOptions) -> Hints:
    """A scripted module records no types or shapes, and the calibration data has both."""
    data = options.quantize.calibration
    is_silent = any(tensor.datatype is None for tensor in original.required_inputs) and not options.input_hints
    example = data if is_silent and data and data.suffix.lower() == ".npz" else None
    return Hints(inputs=options.input_hints, example=example)


def _known_shapes(destination: Destination, samples: Samples | None, exported: Profile) -> KnownShapes:
    """The engine's own config sets the batch size, as the user may have tuned it. Its `dims` may be outdated."""
    configs = [config for config in (destination.config, destination.source_config) if config is not None]
    inputs = destination.source_config.input if destination.source_config is not None else ()
    return KnownShapes(
        max_batch_size=next((config.max_batch_size for config in configs if config.max_batch_size > 0), 0),
        configured={each.name: model_dims(each) for each in inputs},
        observed=samples.shapes if samples else {},
        exported=exported,
    )


def _describe_build(options: BuildOptions, profile: Profile) -> dict[str, Any]:
    """Everything but the source that decides what is built."""
    toolchain, gpu = options.toolchain, options.toolchain.gpu and options.toolchain.gpu.name
    settings = options.settings
    newer = {  # Left out at their defaults, so that an engine from before they existed is still up to date.
        "tuned_batches": sorted(set(options.tuned_batches)) or None,
        "optimization_level": settings.optimization_level,
        "version_compatible": settings.version_compatible or None,
        "plugins": [file_sha256(path) for path in settings.plugins] or None,
    }
    return {
        **options.quantize.to_json(),
        **{key: value for key, value in newer.items() if value is not None},
        "profile": {name: asdict(shapes) for name, shapes in profile.items()},
        "input_hints": [asdict(spec) for spec in options.input_hints],
        "workspace": settings.workspace,
        "toolchain": [toolchain.runtime, toolchain.version, toolchain.capabilities, gpu],
        "repotool": __version__,
    }


def _with_declared_sizes(output: ModelTensor, source: Signature) -> ModelTensor:
    """The builder may work out a size that the parser left open, and Triton refuses -1 for a size that is fixed."""
    declared = next((each.shape for each in source.outputs if each.name == output.name), None)
    if declared is None or output.shape is None or len(declared) != len(output.shape):
        return output
    pairs = zip(output.shape[1:], declared[1:], strict=True)
    return replace(output, shape=(*output.shape[:1], *(other if size == VARIABLE else size for size, other in pairs)))


def _relative(path: Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
    except ValueError:  # On Windows, another drive.
        return path.resolve().as_posix()

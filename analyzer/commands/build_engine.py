"""`repotool build-engine`."""

import json
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from analyzer.commands import engine_options as shared
from analyzer.commands.engine_display import print_quantization, print_refusal, print_verdict
from repotool.authoring.hints import parse_tensors
from repotool.backends.releases import parse_release
from repotool.cloud import refuse_url
from repotool.engine.build_process import BuilderSettings
from repotool.engine.profiles import ShapeOptions, format_profile
from repotool.engine.toolchain import choose_toolchain
from repotool.errors import RepotoolError
from repotool.formats.reading import read_signature
from repotool.formats.sidecar import PlanRuntime
from repotool.output.console import stderr, stdout
from repotool.output.formats import Format, TextOrJson
from repotool.output.progress import show_progress
from repotool.precision import Precision
from repotool.quantize.options import QuantizeOptions
from repotool.units import format_size, parse_size

if TYPE_CHECKING:
    from repotool.engine.build import BuildOptions, BuildOutcome

FORMAT_VERSION = 1
_SHAPES = "NAME:D0xD1,..."
_builder = partial(Option, rich_help_panel="TensorRT")
_profile = partial(Option, rich_help_panel="Shapes")


def build_engine(
    model: Annotated[Path, typer.Argument(help="ONNX, TorchScript or an exported .pt2. It is never changed.")],
    repo: Annotated[str, Option(metavar="DIR", help="The model repository to install into.")],
    name: Annotated[str | None, Option(help="The model's name [default: MODEL_PRECISION].")] = None,
    fp8: shared.Fp8 = False,
    int8: shared.Int8 = False,
    int4: shared.Int4 = False,
    fp16: shared.Fp16 = False,
    bf16: shared.Bf16 = False,
    fp32: shared.Fp32 = False,
    calibration: shared.Calibration = None,
    synthetic: shared.Synthetic = False,
    runtime: Annotated[PlanRuntime, _builder(help="rtx needs no GPU to build.")] = PlanRuntime.TENSORRT,
    sm: Annotated[list[str] | None, _builder(metavar="89", help="The GPU to build for [default: this one].")] = None,
    min_shapes: Annotated[
        list[str] | None,
        _profile("--min-shapes", "--minShapes", metavar=_SHAPES, help="With the batch axis, as trtexec."),
    ] = None,
    opt_shapes: Annotated[
        list[str] | None, _profile("--opt-shapes", "--optShapes", metavar=_SHAPES, help="The shapes to tune for.")
    ] = None,
    max_shapes: Annotated[
        list[str] | None, _profile("--max-shapes", "--maxShapes", metavar=_SHAPES, help="The largest shapes.")
    ] = None,
    max_batch_size: Annotated[int | None, _profile(min=1, help="[default: the config's, or 32]")] = None,
    tune_batch: Annotated[
        list[int] | None, _profile(min=1, metavar="SIZE", help="Add a profile tuned for this batch size. Repeatable.")
    ] = None,
    inputs: Annotated[
        list[str] | None, _profile("--input", metavar="NAME:TYPE:DIMS", help="For TorchScript that doesn't record it.")
    ] = None,
    workspace: Annotated[
        str | None, _builder(metavar="SIZE", help="Limit a layer's scratch memory, as in 2GiB.")
    ] = None,
    timing_cache: Annotated[
        Path | None, _builder(metavar="FILE", help="Reuse and update kernel timings [default: in ~/.cache/repotool].")
    ] = None,
    optimization_level: Annotated[
        int | None, _builder(min=0, max=5, help="Higher builds for longer, to find faster kernels [default: 3].")
    ] = None,
    version_compatible: Annotated[
        bool, _builder("--version-compatible", help="Let later TensorRTs of this major version load the plan.")
    ] = False,
    plugin: Annotated[
        list[Path] | None, _builder(metavar="FILE", exists=True, dir_okay=False, help="A plugin library. Repeatable.")
    ] = None,
    triton_release: Annotated[
        str | None, _builder(metavar="YY.MM", help="Refuse to build a plan that this Triton can't load.")
    ] = None,
    max_samples: shared.MaxSamples = QuantizeOptions.max_samples,
    method: shared.CalibrationMethod = QuantizeOptions.method,
    percentile: shared.Percentile = QuantizeOptions.percentile,
    block_size: shared.BlockSize = QuantizeOptions.block_size,
    min_cosine: shared.MinCosine = None,
    min_top1: shared.MinTop1 = None,
    max_error: shared.MaxError = None,
    min_quantized: shared.MinQuantized = QuantizeOptions.min_quantized,
    exclude: shared.Exclude = None,
    classifier: shared.Classifier = None,
    force: Annotated[bool, Option("--force", help="Add a version even if nothing has changed.")] = False,
    output_format: TextOrJson = Format.TEXT,
) -> None:
    """Build a TensorRT engine and install it with its config, or refuse because the accuracy is gone.

    A rebuild adds a version, unless nothing has changed. Exits 1 if the accuracy gate refuses.

    \b
    Example:
      repotool build-engine model.onnx --fp8 --fp16 --calibration samples.npz --repo models
    """
    precision, base = shared.choose_precisions(fp8=fp8, int8=int8, int4=int4, fp16=fp16, bf16=bf16, fp32=fp32)
    quantize = QuantizeOptions(
        precision=precision,
        base=base,
        thresholds=shared.choose_thresholds(precision, min_cosine, min_top1, max_error),
        calibration=shared.choose_calibration(precision, calibration, synthetic),
        max_samples=max_samples,
        method=method,
        percentile=percentile,
        block_size=block_size,
        min_quantized=min_quantized,
        exclude=tuple(exclude or ()),
        classifiers=tuple(classifier or ()),
    )
    if version_compatible and runtime is PlanRuntime.RTX:
        raise RepotoolError("--version-compatible is for --runtime tensorrt.", "Drop one of them.")
    refuse_url(repo, "build-engine")
    from analyzer.preprocessing import examples_for
    from repotool.engine.build import BuildOptions, BuildStatus, build_and_install

    options = BuildOptions(
        model=read_signature(model),
        repository=Path(repo),
        name=name,
        quantize=quantize,
        shapes=ShapeOptions.parse([min_shapes or (), opt_shapes or (), max_shapes or ()], max_batch_size),
        input_hints=parse_tensors(inputs or (), "--input"),
        tuned_batches=tuple(tune_batch or ()),
        thresholds_for=partial(shared.choose_thresholds, cosine=min_cosine, top1=min_top1, error=max_error),
        settings=BuilderSettings(
            workspace=parse_size(workspace, "--workspace") if workspace else None,
            timing_cache=timing_cache,
            optimization_level=optimization_level,
            version_compatible=version_compatible,
            plugins=tuple(plugin or ()),
        ),
        force=force,
        preprocess=partial(examples_for, model.absolute().parent.parent),
        toolchain=choose_toolchain(runtime, sm or (), (precision, base)),
    )
    if triton_release:
        stderr.print(options.toolchain.check_release(parse_release(triton_release), version_compatible))
    with tempfile.TemporaryDirectory(prefix="repotool-") as folder, show_progress() as progress:
        outcome = build_and_install(options, Path(folder), progress)
    if output_format is Format.JSON:
        fields = {"format_version": FORMAT_VERSION, **asdict(outcome), "engine_ran": bool(outcome.engine_check)}
        print(json.dumps(fields, indent=2, default=str))
    elif outcome.status is BuildStatus.UNCHANGED:
        stdout.print(f"Skipped: {outcome.plan} is unchanged and up to date. --force builds it again.")
    else:
        _print_checks(outcome)
        _print_installation(outcome, options)
    if outcome.status is BuildStatus.REFUSED:
        raise typer.Exit(print_refusal(outcome.engine_check or outcome.quantization or {}, "nothing was installed"))


def _print_checks(outcome: "BuildOutcome") -> None:
    if outcome.quantization:
        print_quantization(outcome.quantization)
        stdout.print()
    if check := outcome.engine_check:
        stdout.print(f"Accuracy of the engine on {check['samples']} held-out samples:")
        print_verdict(check)
        stdout.print(
            f"A batch of {check['timed_batch_size']} takes {check['engine_ms']:.3g} ms, against "
            f"{check['source_ms']:.3g} ms for the source in ONNX Runtime on {check['source_device'].upper()}.\n"
        )


def _print_installation(outcome: "BuildOutcome", options: "BuildOptions") -> None:
    if outcome.plan is None:
        return
    toolchain = options.toolchain
    targets = ", ".join(f"SM {capability}" for capability in toolchain.capabilities)
    size = format_size(outcome.plan.stat().st_size)
    stdout.print(f"Installed {outcome.plan} ({size}; {toolchain.runtime.label} {toolchain.version}, {targets})")
    for line in format_profile(outcome.profile):
        stdout.print(f"  {line}")
    if outcome.note:
        stdout.print(outcome.note)
    if not outcome.engine_check:
        above = " The accuracy above is that of the quantized graph, on the CPU." if outcome.quantization else ""
        stdout.print(f"The engine has not run: {outcome.unchecked or 'this machine has no such GPU.'}{above}")
    if options.settings.version_compatible:
        stdout.print("Triton loads it only with --backend-config=tensorrt,version-compatible=true.")
    if toolchain.runtime is PlanRuntime.RTX:
        stdout.print("This is a TensorRT-RTX plan. Triton's TensorRT backend is not expected to load it.")
    if options.quantize.precision.is_quantized and (outcome.quantization or {}).get("base_precision") == Precision.FP32:
        stdout.print("What is not quantized runs in FP32. Adding --fp16 makes the engine smaller, and usually faster.")

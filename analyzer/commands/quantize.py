"""`repotool quantize`."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from analyzer.commands import engine_options as shared
from analyzer.commands.engine_display import print_quantization, print_refusal
from repotool.errors import RepotoolError
from repotool.output.console import stdout
from repotool.output.formats import Format, TextOrJson
from repotool.output.progress import show_progress
from repotool.precision import Precision
from repotool.quantize.options import QuantizeOptions
from repotool.tensors.spec import parse_shapes


def quantize(
    model: Annotated[Path, typer.Argument(help="An ONNX file. It is never changed.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write [default: MODEL_PRECISION.onnx, here].")
    ] = None,
    fp8: shared.Fp8 = False,
    int8: shared.Int8 = False,
    int4: shared.Int4 = False,
    fp16: shared.Fp16 = False,
    bf16: shared.Bf16 = False,
    calibration: shared.Calibration = None,
    synthetic: shared.Synthetic = False,
    shape: shared.SampleShapes = None,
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
    force: Annotated[bool, typer.Option("--force", help="Replace an output file that differs.")] = False,
    output_format: TextOrJson = Format.TEXT,
) -> None:
    """Quantize an ONNX model for TensorRT, and write it only if it stays accurate on held-out samples.

    Needs neither a GPU nor PyTorch. Exits 1 if the accuracy gate refuses.

    \b
    Example:
      repotool quantize model.onnx --fp8 --calibration samples.npz
    """
    precision, base = shared.choose_precisions(fp8=fp8, int8=int8, int4=int4, fp16=fp16, bf16=bf16)
    options = QuantizeOptions(
        precision=precision,
        base=base,
        thresholds=shared.choose_thresholds(precision, min_cosine, min_top1, max_error),
        calibration=shared.choose_calibration(precision, calibration, synthetic),
        shapes=parse_shapes(shape or ()),
        max_samples=max_samples,
        method=method,
        percentile=percentile,
        block_size=block_size,
        min_quantized=min_quantized,
        exclude=tuple(exclude or ()),
        classifiers=tuple(classifier or ()),
    )
    if options.precision is Precision.FP32:
        raise RepotoolError("No precision was chosen.", "Give one of --fp8, --int8, --int4, --fp16 and --bf16.")
    from analyzer.preprocessing import examples_for
    from repotool.graphs.ragged import with_ragged_inputs
    from repotool.quantize.output_file import OutputFile
    from repotool.quantize.quantizer import quantize_model
    from repotool.quantize.samples import collect_samples
    from repotool.quantize.source import open_source, without_padding

    source = open_source(model)
    target = OutputFile.claim(output or Path(f"{source.path.stem}_{options.precision}.onnx"), source, options, force)
    with tempfile.TemporaryDirectory(prefix="repotool-") as folder, show_progress() as progress:
        encoder, padding = without_padding(source, Path(folder))
        samples = collect_samples(
            encoder, options, Path(folder), progress, partial(examples_for, model.absolute().parent.parent)
        )
        graph, result, _ = quantize_model(encoder, samples, options, Path(folder), progress)
        if result["passed"]:
            with progress.step("Writing the model"):
                target.write(with_ragged_inputs(graph, padding) if padding else graph, result)
    if output_format is Format.JSON:
        print(json.dumps({**result, "file": str(target.path) if result["passed"] else None}, indent=2))
    else:
        print_quantization(result)
        if result["passed"]:
            stdout.print(f"Wrote {target.path}")
    if not result["passed"]:
        raise typer.Exit(print_refusal(result, "nothing was written"))

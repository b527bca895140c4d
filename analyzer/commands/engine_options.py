"""The flags that `quantize` and `build-engine` share."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from repotool.errors import RepotoolError
from repotool.precision import Precision
from repotool.quantize.options import DEFAULT_THRESHOLDS, LEAST_SAMPLES, Method, Thresholds

_precision = partial(Option, rich_help_panel="Precision")
_calibration = partial(Option, rich_help_panel="Calibration")
_gate = partial(Option, rich_help_panel="Accuracy gate")
_layers = partial(Option, rich_help_panel="Layers left in float")

Fp8 = Annotated[bool, _precision("--fp8", help="FP8 weights and activations.")]
Int8 = Annotated[bool, _precision("--int8", help="INT8 weights and activations.")]
Int4 = Annotated[bool, _precision("--int4", help="INT4 weights.")]
Fp16 = Annotated[bool, _precision("--fp16", help="FP16. With one of the above, for the rest.")]
Bf16 = Annotated[bool, _precision("--bf16", help="BF16, likewise.")]
Fp32 = Annotated[bool, _precision("--fp32", help="Build the graph as it is. The default.")]
BlockSize = Annotated[int, _precision(help="INT4 weights that share a scale: 64 or 128.")]
Calibration = Annotated[
    Path | None, Option(metavar="FILE", help="Real inputs: .npz, .npy, JSON Lines, CSV, or perf_analyzer's JSON.")
]
Synthetic = Annotated[bool, _calibration("--synthetic", help="Use made-up inputs: only for trying speed.")]
SampleShapes = Annotated[
    list[str] | None, _calibration(metavar="NAME:D1,D2", help="A sample's shape, where the data lacks it.")
]
MaxSamples = Annotated[int, _calibration(min=LEAST_SAMPLES, help="Use this many, chosen at random.")]
CalibrationMethod = Annotated[Method, _calibration(help="How activations' ranges are chosen; mse is least error.")]
Percentile = Annotated[float, _calibration(min=50, max=100, help="For --method percentile.")]
MinCosine = Annotated[float | None, _gate(min=0, max=1, help="The least mean cosine [default: by precision].")]
MinTop1 = Annotated[
    float | None, _gate(min=0, max=1, help="The least top-1 agreement; 0 is off [default: by precision].")
]
MaxError = Annotated[float | None, _gate(min=0, help="The largest absolute error.")]
Classifier = Annotated[list[str] | None, _gate(metavar="OUTPUT", help="Check its top-1 too. Repeatable.")]
MinQuantized = Annotated[float, _layers(min=0, max=1, help="Keep this share of the weights quantized.")]
Exclude = Annotated[list[str] | None, _layers(metavar="LAYER", help="By name; * is a wildcard. Repeatable.")]


def choose_precisions(**flags: bool) -> tuple[Precision, Precision]:
    """That of the layers, and that of the rest."""
    chosen = [precision for precision in Precision if flags.get(precision)]
    quantized = [precision for precision in chosen if precision.is_quantized]
    floats = [precision for precision in chosen if not precision.is_quantized]
    for rivals in (quantized, floats):
        if len(rivals) > 1:
            raise RepotoolError(f"--{rivals[0]} and --{rivals[1]} exclude each other.", "Give one of them.")
    base = next(iter(floats), Precision.FP32)
    return next(iter(quantized), base), base


def choose_thresholds(
    precision: Precision, cosine: float | None, top1: float | None, error: float | None
) -> Thresholds:
    usual = DEFAULT_THRESHOLDS[precision]
    return Thresholds(usual.cosine if cosine is None else cosine, usual.top1 if top1 is None else top1, error)


def choose_calibration(precision: Precision, path: Path | None, synthetic: bool) -> Path | None:
    if path and synthetic:
        raise RepotoolError("--calibration and --synthetic exclude each other.", "Keep --calibration.")
    if precision.is_quantized and not path and not synthetic:
        raise RepotoolError(
            f"--{precision} needs real inputs, to calibrate and to check the accuracy.",
            "Give --calibration samples.npz: a few hundred samples, one array for each input, under the input's name, "
            "samples along the first axis. To try the speed alone, --synthetic makes some up.",
        )
    return path

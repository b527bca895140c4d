"""The flags that `quantize` and `build-engine` share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from repotool.errors import RepotoolError
from repotool.precision import Precision
from repotool.quantize.options import DEFAULT_THRESHOLDS, LEAST_SAMPLES, Method, Thresholds

_PRECISION, _CALIBRATION, _GATE, _LAYERS = "Precision", "Calibration", "Accuracy gate", "Layers left in float"

Fp8 = Annotated[bool, Option("--fp8", help="FP8 weights and activations.", rich_help_panel=_PRECISION)]
Int8 = Annotated[bool, Option("--int8", help="INT8 weights and activations.", rich_help_panel=_PRECISION)]
Int4 = Annotated[bool, Option("--int4", help="INT4 weights.", rich_help_panel=_PRECISION)]
Fp16 = Annotated[bool, Option("--fp16", help="FP16. With one of the above, for the rest.", rich_help_panel=_PRECISION)]
Bf16 = Annotated[bool, Option("--bf16", help="BF16, likewise.", rich_help_panel=_PRECISION)]
Fp32 = Annotated[bool, Option("--fp32", help="Build the graph as it is. The default.", rich_help_panel=_PRECISION)]
BlockSize = Annotated[int, Option(help="INT4 weights that share a scale: 64 or 128.", rich_help_panel=_PRECISION)]
Calibration = Annotated[
    Path | None, Option(metavar="FILE", help="Real inputs: .npz, .npy, JSON Lines, CSV, or perf_analyzer's JSON.")
]
Synthetic = Annotated[
    bool, Option("--synthetic", help="Use made-up inputs: only for trying speed.", rich_help_panel=_CALIBRATION)
]
SampleShapes = Annotated[
    list[str] | None,
    Option(metavar="NAME:D1,D2", help="A sample's shape, where the data lacks it.", rich_help_panel=_CALIBRATION),
]
MaxSamples = Annotated[
    int, Option(min=LEAST_SAMPLES, help="Use this many, chosen at random.", rich_help_panel=_CALIBRATION)
]
CalibrationMethod = Annotated[
    Method, Option(help="How activations' ranges are chosen; mse is least error.", rich_help_panel=_CALIBRATION)
]
Percentile = Annotated[float, Option(min=50, max=100, help="For --method percentile.", rich_help_panel=_CALIBRATION)]
MinCosine = Annotated[
    float | None, Option(min=0, max=1, help="The least mean cosine [default: by precision].", rich_help_panel=_GATE)
]
MinTop1 = Annotated[
    float | None,
    Option(min=0, max=1, help="The least top-1 agreement; 0 is off [default: by precision].", rich_help_panel=_GATE),
]
MaxError = Annotated[float | None, Option(min=0, help="The largest absolute error.", rich_help_panel=_GATE)]
Classifier = Annotated[
    list[str] | None, Option(metavar="OUTPUT", help="Check its top-1 too. Repeatable.", rich_help_panel=_GATE)
]
MinQuantized = Annotated[
    float, Option(min=0, max=1, help="Keep this share of the weights quantized.", rich_help_panel=_LAYERS)
]
Exclude = Annotated[
    list[str] | None, Option(metavar="LAYER", help="By name; * is a wildcard. Repeatable.", rich_help_panel=_LAYERS)
]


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

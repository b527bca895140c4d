"""The flags that `quantize` and `build-engine` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from repotool.errors import RepotoolError
from repotool.precision import Precision
from repotool.quantize.options import DEFAULT_THRESHOLDS, LEAST_SAMPLES, Method, QuantizeOptions, Thresholds
from repotool.tensors.spec import parse_shapes

Fp8 = Annotated[bool, Option("--fp8", help="FP8 weights and activations.")]
Int8 = Annotated[bool, Option("--int8", help="INT8 weights and activations.")]
Int4 = Annotated[bool, Option("--int4", help="INT4 weights.")]
Fp16 = Annotated[bool, Option("--fp16", help="FP16. With one of the above, for all that is not quantized.")]
Bf16 = Annotated[bool, Option("--bf16", help="BF16, likewise.")]
Calibration = Annotated[
    Path | None, Option(metavar="FILE", help="Real inputs: .npz, .npy, JSON Lines, CSV, or perf_analyzer's JSON.")
]
Synthetic = Annotated[bool, Option("--synthetic", help="Use made-up inputs: for trying speed, not for production.")]
MaxSamples = Annotated[int, Option(min=LEAST_SAMPLES, help="Of a larger file, use this many, chosen at random.")]
CalibrationMethod = Annotated[Method, Option(help="How activations' ranges are chosen; mse is least error.")]
Percentile = Annotated[float, Option(min=50, max=100, help="For --method percentile.")]
BlockSize = Annotated[int, Option(help="For --int4, the weights that share a scale: 64 or 128.")]
MinCosine = Annotated[float | None, Option(min=0, max=1, help="The gate's least mean cosine [default: by precision].")]
MinTop1 = Annotated[
    float | None,
    Option("--min-top1", min=0, max=1, help="Its least top-1 agreement; 0 is off [default: by precision]."),
]
MaxError = Annotated[float | None, Option(min=0, help="Its largest absolute error [default: none].")]
MinQuantized = Annotated[float, Option(min=0, max=1, help="The search keeps this share of the weights quantized.")]
Exclude = Annotated[list[str] | None, Option(metavar="LAYER", help="Leave it in float; * is a wildcard. Repeatable.")]
Classifier = Annotated[list[str] | None, Option(metavar="OUTPUT", help="Gate this output's top-1 too. Repeatable.")]


def read_settings(flags: Mapping[str, Any]) -> QuantizeOptions:
    """`flags` are a command's parameters, by name."""
    precision, base = _read_precisions(flags)
    if flags["calibration"] and flags["synthetic"]:
        raise RepotoolError("--calibration and --synthetic exclude each other.", "Keep --calibration.")
    if precision.is_quantized and not flags["calibration"] and not flags["synthetic"]:
        raise RepotoolError(
            f"--{precision} needs real inputs, to calibrate and to check the accuracy.",
            "Give --calibration samples.npz: a few hundred samples, one array for each input, under the input's name, "
            "samples along the first axis. To try the speed alone, --synthetic makes some up.",
        )
    if flags["block_size"] not in (64, 128):
        raise RepotoolError(f"TensorRT has no INT4 blocks of {flags['block_size']}.", "Give --block-size 64 or 128.")
    defaults = DEFAULT_THRESHOLDS[precision]
    return QuantizeOptions(
        precision=precision,
        base=base,
        thresholds=Thresholds(
            cosine=defaults.cosine if flags["min_cosine"] is None else flags["min_cosine"],
            top1=defaults.top1 if flags["min_top1"] is None else flags["min_top1"],
            max_error=flags["max_error"],
        ),
        shapes=parse_shapes(flags.get("shape") or ()),
        exclude=tuple(flags["exclude"] or ()),
        classifiers=tuple(flags["classifier"] or ()),
        calibration=flags["calibration"] and Path(flags["calibration"]),
        **{name: flags[name] for name in ("max_samples", "method", "percentile", "block_size", "min_quantized")},
    )


def _read_precisions(flags: Mapping[str, Any]) -> tuple[Precision, Precision]:
    """That of the layers, and that of the rest."""
    chosen = [precision for precision in Precision if flags.get(precision)]
    quantized = [precision for precision in chosen if precision.is_quantized]
    floats = [precision for precision in chosen if not precision.is_quantized]
    for rivals in (quantized, floats):
        if len(rivals) > 1:
            raise RepotoolError(f"--{rivals[0]} and --{rivals[1]} exclude each other.", "Give one of them.")
    base = next(iter(floats), Precision.FP32)
    return next(iter(quantized), base), base

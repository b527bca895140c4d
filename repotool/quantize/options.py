"""What the user asks of the quantizer. Light, so that `--help` is fast."""

import math
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from repotool.errors import RepotoolError
from repotool.files import file_sha256
from repotool.precision import Precision
from repotool.tensors.spec import Shape

LEAST_SAMPLES = 16


class Method(StrEnum):
    """How the range of an activation is chosen."""

    MAX = "max"
    PERCENTILE = "percentile"
    MSE = "mse"


def _require_finite(flags: dict[str, float | None]) -> None:
    """NaN is neither above nor below a limit, so it passes a flag's range, and then every comparison."""
    for flag, value in flags.items():
        if value is not None and not math.isfinite(value):
            raise RepotoolError(f"{flag} is {value}, which nothing can fail.", "Give a finite number.")


@dataclass(frozen=True)
class Thresholds:
    cosine: float
    top1: float
    max_error: float | None = None

    def __post_init__(self) -> None:
        _require_finite({"--min-cosine": self.cosine, "--min-top1": self.top1, "--max-error": self.max_error})
        if not (self.cosine or self.top1) and self.max_error is None:
            raise RepotoolError(
                "With --min-cosine 0 and --min-top1 0, the accuracy gate would pass a ruined model.",
                "Raise one of them, or give --max-error.",
            )

    @property
    def top1_with_toss_ups(self) -> float:
        """Near-ties flip under any rounding, so five times as many changes are allowed once they are counted."""
        return max(0.0, 1 - 5 * (1 - self.top1))

    @property
    def relative_error(self) -> float:
        """A cosine is blind to scale. This is three times the error that the least cosine implies."""
        return float(3 * (2 * (1 - self.cosine)) ** 0.5)


DEFAULT_THRESHOLDS = {
    Precision.FP32: Thresholds(cosine=0.9999, top1=0.99),
    Precision.FP16: Thresholds(cosine=0.999, top1=0.99),
    Precision.BF16: Thresholds(cosine=0.995, top1=0.98),
    Precision.FP8: Thresholds(cosine=0.99, top1=0.98),
    Precision.INT8: Thresholds(cosine=0.99, top1=0.98),
    Precision.INT4: Thresholds(cosine=0.95, top1=0.95),
}


@dataclass(frozen=True)
class QuantizeOptions:
    precision: Precision
    thresholds: Thresholds
    base: Precision = Precision.FP32  # Of everything that is not quantized.
    calibration: Path | None = None  # None: synthetic samples.
    shapes: dict[str, Shape] = field(default_factory=dict)
    max_samples: int = 512
    method: Method = Method.MSE
    percentile: float = 99.99
    block_size: int = 64
    min_quantized: float = 0.5
    exclude: tuple[str, ...] = ()
    classifiers: tuple[str, ...] = ()
    dynamic: bool = False  # INT8 for ONNX Runtime on a CPU, in place of TensorRT's.

    def __post_init__(self) -> None:
        _require_finite({"--percentile": self.percentile, "--min-quantized": self.min_quantized})
        if self.classifiers and not self.thresholds.top1:
            raise RepotoolError("--classifier asks for a check that --min-top1 0 turns off.", "Drop one of them.")
        if self.block_size not in (64, 128):
            raise RepotoolError(f"TensorRT has no INT4 blocks of {self.block_size}.", "Give --block-size 64 or 128.")

    def to_json(self) -> dict[str, Any]:
        """The data is known by its hash, wherever it lies."""
        data = self.calibration
        fields = {key: value for key, value in asdict(self).items() if key != "dynamic"}  # No file is made with it.
        return {**fields, "calibration": file_sha256(data) if data and data.is_file() else None}

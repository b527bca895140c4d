"""What the user asks of the quantizer. Light, so that `--help` is fast."""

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


@dataclass(frozen=True)
class Thresholds:
    cosine: float
    top1: float
    max_error: float | None = None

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

    def __post_init__(self) -> None:
        if self.block_size not in (64, 128):
            raise RepotoolError(f"TensorRT has no INT4 blocks of {self.block_size}.", "Give --block-size 64 or 128.")

    def to_json(self) -> dict[str, Any]:
        """The data is known by its hash, wherever it lies."""
        data = self.calibration
        return {**asdict(self), "calibration": file_sha256(data) if data and data.is_file() else None}

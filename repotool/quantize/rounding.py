"""The values that FP8, INT8 and INT4 can hold, and rounding weights to them so that the errors cancel."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from repotool.precision import Precision
from repotool.tensors.wire import Array

_SPAN = 256  # Errors are passed on within this many neighbouring inputs, which keeps the work linear in a layer's size.
_STRIDE = 16
_DAMPING = 0.03
_EXPONENT_BITS = np.uint32(0x7F800000)
_BASE_TYPES = {Precision.FP32: np.float32, Precision.FP16: np.float16, Precision.BF16: ml_dtypes.bfloat16}


@dataclass(frozen=True)
class Grid:
    dtype: Any
    lowest: float
    highest: float

    @property
    def is_uniform(self) -> bool:
        return self.dtype is not ml_dtypes.float8_e4m3fn

    def nearest(self, values: Array) -> Array:
        """The nearest values of the grid, still in float32."""
        values = np.minimum(np.maximum(values, self.lowest), self.highest)
        if self.is_uniform:
            return np.rint(values, out=values)
        # Adding a number 2^20 times as large pushes out all but three bits of the fraction. It is several times
        # faster than a cast. Below 2^-6, FP8's steps stop shrinking.
        large = np.maximum((values.view(np.uint32) & _EXPONENT_BITS).view(np.float32), 2.0**-6)
        large *= 1.5 * 2**20
        values += large
        values -= large
        return values

    def scale_for(self, largest: Array, base: Precision) -> Array:
        """Scales that map `largest` to the end of the grid, and that the graph's float type holds exactly."""
        limits = ml_dtypes.finfo(_BASE_TYPES[base])  # type: ignore[no-untyped-call]
        least = max(float(limits.smallest_subnormal), 1e-30)
        scale = np.clip(np.where(largest > 0, largest / self.highest, 1), least, float(limits.max))
        return scale.astype(_BASE_TYPES[base]).astype(np.float32)


GRIDS = {
    Precision.FP8: Grid(ml_dtypes.float8_e4m3fn, -448, 448),
    Precision.INT8: Grid(np.int8, -127, 127),
    Precision.INT4: Grid(ml_dtypes.int4, -8, 7),
}


def error_feedback(rows: Array, groups: int) -> Array:
    """How much of each weight's rounding error to add to the weights after it: [groups, spans, span, span].

    Inputs that move together can stand in for each other, so the output hardly changes (Frantar et al., GPTQ). The
    mean is left out, since the bias makes up for it.
    """
    centred = (rows - rows.mean(axis=0)).reshape(len(rows), groups, -1).transpose(1, 2, 0)
    inputs = _in_spans(centred / max(float(np.abs(centred).max()), 1e-30))
    span = inputs.shape[2]
    covariance = (inputs @ inputs.swapaxes(2, 3)).astype(np.float64)
    variances = np.einsum("...ii->...i", covariance)
    # The fewer the rows, the more of their correlation is chance.
    variances += variances * (span / len(rows)) + _DAMPING * variances.mean(axis=-1, keepdims=True) + 1e-20
    factor = np.linalg.cholesky(covariance[..., ::-1, ::-1])[..., ::-1, ::-1]
    return np.asarray(factor / np.einsum("...ii->...i", factor)[..., np.newaxis, :], np.float32)


def round_weights(matrix: Array, scales: Array, grid: Grid, feedback: Array) -> Array:
    """The grid's values for a [groups, depth, channels] matrix. `scales` is one row, or one for each of its rows."""
    weights = _in_spans(matrix)
    steps = _in_spans(scales, fill=1) if scales.shape[1] > 1 else np.broadcast_to(scales[:, None], weights.shape)
    codes, errors = np.empty_like(weights), np.empty_like(weights)
    shares = np.ascontiguousarray(feedback.swapaxes(2, 3))
    for start in range(0, weights.shape[2], _STRIDE):
        stop = min(start + _STRIDE, weights.shape[2])
        owed = weights[:, :, start:stop] + shares[:, :, start:stop, :start] @ errors[:, :, :start]
        for row in range(start, stop):
            lately = shares[:, :, row : row + 1, start:row] @ errors[:, :, start:row]
            codes[:, :, row] = grid.nearest((owed[:, :, row - start] + lately[:, :, 0]) / steps[:, :, row])
            errors[:, :, row] = weights[:, :, row] - codes[:, :, row] * steps[:, :, row]
    return codes.reshape(len(matrix), -1, matrix.shape[2])[:, : matrix.shape[1]]


def _in_spans(array: Array, fill: float = 0) -> Array:
    """[groups, depth, n] as [groups, spans, span, n], the last span padded."""
    groups, depth, width = array.shape
    spans = -(-depth // _SPAN)
    if padding := -depth % spans:
        array = np.pad(array, [(0, 0), (0, padding), (0, 0)], constant_values=fill)
    return np.ascontiguousarray(array).reshape(groups, spans, -1, width)

"""Choosing the scales of activations and weights.

TensorRT gives an activation one scale and no zero point, while in a transformer a few channels are a hundred times the
rest. So before an INT8 matrix product each channel is centred and narrowed (Xiao et al., SmoothQuant); the
weights and the bias undo both. A convolution's input is left as it is: TensorRT would no longer fuse the layer before.
"""

from dataclasses import dataclass

import numpy as np

from repotool.precision import Precision
from repotool.quantize.calibration import Observation
from repotool.quantize.options import Method, QuantizeOptions
from repotool.quantize.rounding import Grid
from repotool.tensors.wire import Array

_SMOOTHING_STRENGTHS = (0.0, 0.35, 0.5, 0.65, 0.8)
_CLIPPING_RATIOS = 2.0 ** -np.arange(0, 4.1, 0.25)
_BLOCK_CLIPPING_RATIOS = (1.0, 0.92, 0.84, 0.76)
_FP8_HEADROOM = 2  # FP8 is as precise in the middle of its range as at the end, so room for unseen values is free.
_LARGEST_SMOOTHING = 256
_FAR_FROM_ZERO = 4  # In standard deviations.


@dataclass(frozen=True)
class ActivationScale:
    """The layer is given quantize((x - shift) * factor, scale)."""

    scale: Array
    shift: Array | None = None
    factor: Array | None = None

    def prepare(self, rows: Array) -> Array:
        rows = rows if self.shift is None else rows - self.shift
        return rows if self.factor is None else rows * self.factor


def scale_convolution_input(observation: Observation, grid: Grid, options: QuantizeOptions) -> ActivationScale:
    largest = max(float(observation.highest), -float(observation.lowest))
    values = observation.rows.reshape(-1, 1)
    return ActivationScale(_choose_scale(values[:: len(values) // 500_000 + 1], largest, 1.0, grid, options))


def scale_product_input(
    observation: Observation, matrix: Array, grid: Grid, options: QuantizeOptions
) -> ActivationScale:
    """`matrix` is [depth, channels], of all the layers that read the tensor."""
    shift = observation.rows.mean(axis=0)
    if not grid.is_uniform:
        # FP8 is finest near zero, where most channels already rest. Only one that stays far from it gains.
        shift = np.where(np.abs(shift) > _FAR_FROM_ZERO * observation.rows.std(axis=0), shift, np.float32(0))
    rows = observation.rows - shift
    reach = np.maximum(observation.highest - shift, shift - observation.lowest)
    importance = np.einsum("ij,ij->i", matrix, matrix)
    factor = _choose_smoothing(rows, reach, matrix, importance) if grid.is_uniform else None
    if factor is not None:
        rows, reach, importance = rows * factor, reach * factor, importance / factor**2
    scale = _choose_scale(rows, float(reach.max()), importance, grid, options)
    return ActivationScale(scale, shift if shift.any() else None, factor)


def scale_blocks(matrix: Array, rows: Array, grid: Grid, block_size: int, base: Precision) -> Array:
    """A scale for each block of inputs of each channel, clipping where that gives the least error in the output."""
    blocks = matrix.reshape(-1, block_size, matrix.shape[-1])
    importance = rows.var(axis=0).reshape(-1, 1, block_size) + np.float32(1e-20)
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    candidates = [grid.scale_for(largest * ratio, base) for ratio in _BLOCK_CLIPPING_RATIOS]
    errors = [importance @ (grid.nearest(blocks / scale) * scale - blocks) ** 2 for scale in candidates]
    best: Array = np.choose(np.argmin(errors, axis=0), candidates)
    return best.reshape(1, -1, matrix.shape[-1])


def _choose_smoothing(rows: Array, reach: Array, matrix: Array, importance: Array) -> Array | None:
    """The factors under which rounding, of activations and weights together, adds the least noise to the output."""
    magnitudes, variances = np.abs(matrix), rows.var(axis=0)
    if not reach.any() or not magnitudes.any():
        return None
    # A channel that was quiet in calibration may not stay so.
    assumed_reach = np.maximum(reach, np.median(reach[reach > 0]) / 2) + reach.mean() * _doubt(rows)
    heaviest = np.maximum(magnitudes.max(axis=1), magnitudes.max() / _LARGEST_SMOOTHING)

    def factors(strength: float) -> Array:
        raw = heaviest ** (1 - strength) / assumed_reach**strength if strength else np.ones_like(reach)
        bounded: Array = np.clip(raw / np.median(raw), 1 / _LARGEST_SMOOTHING, _LARGEST_SMOOTHING)
        return bounded

    def noise(strength: float) -> float:
        factor = factors(strength)
        of_activations = (reach * factor).max() ** 2 * (importance / factor**2).sum()
        of_weights = ((magnitudes / factor[:, None]).max(axis=0) ** 2).sum() * (variances * factor**2).sum()
        return float(of_activations + of_weights)

    best = min(_SMOOTHING_STRENGTHS, key=noise)
    return factors(best) if best else None


def _choose_scale(
    rows: Array, largest: float, importance: Array | float, grid: Grid, options: QuantizeOptions
) -> Array:
    def scale(limit: float) -> Array:
        return grid.scale_for(np.array(limit), options.base)

    def error(step: Array) -> float:
        return float((((grid.nearest(rows / step) * step - rows) ** 2).sum(axis=0) * importance).sum())

    if options.method is Method.PERCENTILE:
        return scale(float(np.percentile(np.abs(rows), options.percentile)) or largest)
    if options.method is Method.MAX:
        return scale(largest)
    if not grid.is_uniform:
        return scale(largest * _FP8_HEADROOM)
    best = min(largest * _CLIPPING_RATIOS, key=lambda limit: error(scale(limit)))
    return scale(best * (1 + _doubt(rows)))


def _doubt(rows: Array) -> float:
    """By what share other samples may exceed these. It matters where a sample is one row, as in a classifier's head."""
    return float(5 / np.sqrt(len(rows)))

"""How large the values at each place of an output usually are, so that small ones get a small tolerance.

One output may hold pixel coordinates beside a score. A value's own size won't do for its tolerance, since one that
happens to lie near zero has the rounding errors of its larger neighbours.
"""

from collections.abc import Sequence

import numpy as np

from repotool.tensors.wire import Array

# Fewer values than this may all be small by chance, so they are taken to be at least of the order of one.
_LEAST_EVIDENCE = 4
_SMALLEST_SCALE = 1e-3  # Of a typical value, or of one. Below this there is little but rounding.
_LOW_QUANTILE = 0.1


def nonzero_sizes(arrays: Sequence[Array]) -> Array:
    sizes = np.concatenate([_sizes(array).ravel() for array in arrays])
    return np.asarray(sizes[sizes > 0])


def typical_size(arrays: Sequence[Array]) -> float:
    """The median, since a few masked scores such as -1e9 would drown a mean."""
    sizes = nonzero_sizes(arrays)
    return float(np.median(sizes)) if sizes.size else 0.0


class Scales:
    """From all the recorded values of one output."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._typical = typical_size(arrays)
        # Distinct values, so that a mask that fills most of the output counts once.
        distinct = np.unique(nonzero_sizes(arrays))
        self._most = float(np.quantile(distinct, _LOW_QUANTILE, method="lower")) / _LOW_QUANTILE if distinct.size else 0
        self._slices: dict[tuple[int, int, int], tuple[Array, Array]] = {}
        for sizes in map(_sizes, arrays):
            for axis in range(sizes.ndim):
                key, (peaks, counts) = (sizes.ndim, axis, sizes.shape[axis]), _slice_sizes(sizes, axis)
                old_peaks, old_counts = self._slices.get(key, (peaks, np.zeros_like(counts)))
                self._slices[key] = np.maximum(peaks, old_peaks), counts + old_counts

    def shares(self, expected: Array) -> Array:
        """For each value, its scale over the typical size, and at most 1."""
        sizes = _sizes(expected)
        if not self._typical:
            return np.ones_like(sizes)
        slices = [self._slices.get((sizes.ndim, axis, length)) for axis, length in enumerate(sizes.shape)]
        own_row = _slice_sizes(sizes, 0) if sizes.ndim > 1 else (sizes.max(), np.count_nonzero(sizes))
        scales = np.full(sizes.shape, self._most)
        for peaks, counts in filter(None, [*slices, own_row]):
            scales = np.minimum(scales, np.where(counts < _LEAST_EVIDENCE, np.maximum(peaks, 1.0), peaks))
        return np.asarray(np.clip(scales, _SMALLEST_SCALE * min(1.0, self._typical), self._typical) / self._typical)


def _sizes(array: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(np.atleast_1d(array).astype(np.float64)), posinf=0.0))


def _slice_sizes(sizes: Array, axis: int) -> tuple[Array, Array]:
    """At each index along the axis, the largest size and the count of those that are not zero."""
    others = tuple(each for each in range(sizes.ndim) if each != axis)
    return sizes.max(others, initial=0.0, keepdims=True), (sizes > 0).sum(others, keepdims=True)

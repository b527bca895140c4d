"""How far one tensor is from another. Each measure keeps the first axis, so that samples can be told apart."""

from dataclasses import dataclass

import numpy as np

from repotool.tensors.wire import Array

LEAST_WIDTH_FOR_A_COSINE = 8  # The direction of a shorter vector is noise whenever it is near zero.


@dataclass(frozen=True)
class LargestError:
    size: float  # Infinite where only one of the two is finite.
    index: tuple[int, ...]


def cosines(expected: Array, actual: Array) -> Array:
    """The cosine of each row. It is NaN where `actual` has a NaN or an infinity that `expected` doesn't."""
    left, right = (array.reshape(len(array), -1) for array in comparable(expected, actual))
    with np.errstate(all="ignore"):
        left_norm, right_norm = np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1)
        result = np.einsum("ij,ij->i", left, right) / (left_norm * right_norm)
    # A row of zeros has no direction, and matches only another.
    is_zero = (left_norm == 0) | (right_norm == 0)
    result = np.where(is_zero, left_norm == right_norm, np.clip(result, -1, 1))
    return np.where(np.isfinite(left_norm + right_norm), result, np.nan)


def largest_error(expected: Array, actual: Array) -> LargestError:
    left, right = comparable(expected, actual)
    if not left.size:
        return LargestError(0.0, ())
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf)
    index = np.unravel_index(np.argmax(errors), np.shape(errors))
    return LargestError(float(errors[index]), tuple(map(int, index)))


def top_k_agreement(expected: Array, actual: Array, k: int = 1) -> Array:
    """For each vector of scores along the last axis, the share of its `k` best classes that stay among the best.

    A class that ties with the k-th best of `expected` counts as one of them. A vector with NaN agrees in nothing.
    """
    left, right = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    k = min(k, left.shape[-1])
    chosen = right.argmax(axis=-1, keepdims=True) if k == 1 else np.argsort(-right, axis=-1, kind="stable")[..., :k]
    least = np.partition(left, -k, axis=-1)[..., [-k]]
    agreement = (np.take_along_axis(left, chosen, axis=-1) >= least).mean(axis=-1)
    return np.where(np.isnan(left + right).any(axis=-1), 0.0, agreement)


def count_non_finite(expected: Array, actual: Array) -> int:
    """The NaNs in `actual`, and the infinities that `expected` doesn't have in the same place."""
    return int(np.count_nonzero(~np.isfinite(comparable(expected, actual)[1])))


def comparable(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Both in float64, with the infinities that they share, such as masked scores, set to zero."""
    left, right = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    shared = np.isinf(left) & (left == right)
    return (np.where(shared, 0, left), np.where(shared, 0, right)) if shared.any() else (left, right)

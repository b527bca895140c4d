"""Adding up one output's errors, batch by batch, without keeping the output."""

import math
from dataclasses import dataclass, field

import numpy as np

from repotool.quantize.accuracy import OutputAccuracy, Top1Agreement
from repotool.tensors import compare
from repotool.tensors.compare import LEAST_WIDTH_FOR_A_COSINE
from repotool.tensors.wire import Array

_MOST_VALUES_AT_ONCE = 1 << 22
_LEAST_FLOAT = 3.38e38  # In size: that of BF16, which FP32's just passes.
_MASK_ROUNDING = 1e-6  # What is left of a score that was added to a mask.


@dataclass
class OutputErrors:
    name: str
    is_classifier: bool
    cosines: list[Array] = field(default_factory=list)
    narrow: list[Array] = field(default_factory=list)  # Pairs of short outputs, to be compared all together.
    answers: list[Array] = field(default_factory=list)  # Rows of: is kept, is confident, margin, change of margin.
    largest_error: float = 0.0
    squared_error: float = 0.0
    squared_size: float = 0.0
    non_finite: int = 0
    misshapen: int = 0

    def add(self, expected: Array, actual: Array, samples: int, is_real: Array | None) -> None:
        """`is_real` marks the tokens that are not padding. Padding must be finite, and is otherwise left out."""
        rows = samples if expected.shape[:1] == (samples,) else 1
        if expected.shape != actual.shape:
            self.misshapen += 1
        elif expected.size > _MOST_VALUES_AT_ONCE and rows > 1:
            for part in (slice(row, row + 1) for row in range(rows)):
                self.add(expected[part], actual[part], 1, None if is_real is None else is_real[part])
        elif expected.size and expected.dtype.kind in "biu":
            self._add_integers(expected, actual)
        elif expected.size:
            self._add_floats(expected.astype(np.float64), actual.astype(np.float64), rows, is_real)

    def _add_integers(self, expected: Array, actual: Array) -> None:
        is_equal = np.ravel(expected == actual)
        self.is_classifier = True
        self.largest_error = max(self.largest_error, compare.largest_error(expected, actual).size)
        self.squared_error += float(np.count_nonzero(~is_equal))
        self.squared_size += expected.size
        self.answers.append(np.stack(np.broadcast_arrays(is_equal, 1, 1.0, 0.0), axis=1))

    def _add_floats(self, expected: Array, actual: Array, rows: int, is_real: Array | None) -> None:
        is_masked = _masked(expected, actual)
        if is_masked.all():
            return
        expected[is_masked] = actual[is_masked] = 0
        expected, actual = compare.comparable(expected, actual)
        self.non_finite += max(compare.count_non_finite(expected, actual), int(np.isinf(expected).sum()))
        if self.non_finite:
            return
        if is_real is not None:
            expected[~is_real] = actual[~is_real] = 0
        difference = np.ravel(expected - actual)
        self.largest_error = max(self.largest_error, float(np.abs(difference).max()))
        self.squared_error += float(difference @ difference)
        self.squared_size += float(expected.ravel() @ expected.ravel())
        if expected.size // rows < LEAST_WIDTH_FOR_A_COSINE:
            self.narrow.append(np.stack([expected.ravel(), actual.ravel()]))
        else:
            self.cosines.append(compare.cosines(expected.reshape(rows, -1), actual.reshape(rows, -1)))
        expected[is_masked] = actual[is_masked] = min(expected.min(), actual.min()) - 1e9
        if is_real is not None:
            expected, actual, rows = expected[is_real], actual[is_real], int(is_real.sum())
        if expected.size:
            scores = _class_scores(expected, rows), _class_scores(actual, rows)
            self.answers.append(_compare_answers(*scores, with_margins=self.is_classifier))

    def result(self) -> OutputAccuracy:
        if self.non_finite or self.misshapen or not self.answers:
            return OutputAccuracy(self.name, non_finite=self.non_finite, misshapen=self.misshapen)
        together = [compare.cosines(*np.concatenate(self.narrow, axis=1)[:, np.newaxis])] if self.narrow else []
        cosines = np.concatenate([*self.cosines, *together, []])
        answers = np.concatenate(self.answers)
        # However unsure the original is, the surer half of its answers count.
        is_decided = (answers[:, 1] > 0) | (answers[:, 2] >= np.median(answers[:, 2]))
        return OutputAccuracy(
            self.name,
            cosine=float(cosines.mean()) if cosines.size else None,
            worst_cosine=float(cosines.min()) if cosines.size else None,
            largest_error=self.largest_error,
            relative_error=math.sqrt(self.squared_error / max(self.squared_size, 1e-30)),
            top1=_agreement(answers),
            decided_top1=_agreement(answers[is_decided]) if self.is_classifier else None,
        )


def _masked(expected: Array, actual: Array) -> Array:
    """The scores that are "minus infinity" on both sides, however it is spelt. They would drown the rest.

    A mask is a constant that somebody typed, such as -1e9, -2**32 or the type's least. Other huge values are results.
    """
    is_mask: Array = np.array(expected <= -1e9)
    if not is_mask.any():
        return is_mask
    sizes = np.minimum(-expected[is_mask], _LEAST_FLOAT)
    digits, powers = sizes / 10 ** np.floor(np.log10(sizes)), np.log2(sizes)
    is_round = (np.abs(digits - digits.round()) < _MASK_ROUNDING) | (np.abs(powers - powers.round()) < _MASK_ROUNDING)
    is_mask[is_mask] = is_round | (sizes == _LEAST_FLOAT)
    # A softened mask must still lie below every real score.
    is_mask &= (actual <= -5e3) & (actual < np.min(actual, initial=np.inf, where=~is_mask))
    return is_mask


def _class_scores(output: Array, rows: int) -> Array:
    """[answers, classes]. A segmentation has its classes on axis 1, and a lone score decides between two classes."""
    if output.ndim == 4:
        output = np.moveaxis(output, 1, -1)
    if output.size > rows and output.shape[-1] > 1:
        return output.reshape(-1, output.shape[-1])
    return output.reshape(-1, 1)


def _compare_answers(expected: Array, actual: Array, *, with_margins: bool) -> Array:
    is_probability = expected.min() >= 0 and expected.max() <= 1
    if expected.shape[1] == 1:
        expected, actual = (np.hstack([each, is_probability - each]) for each in (expected, actual))
    kept = compare.top_k_agreement(expected, actual)
    if not with_margins:
        return np.stack(np.broadcast_arrays(kept, 0, 1.0, 0.0), axis=1)
    if is_probability:
        expected, actual = (np.log(np.maximum(each, 1e-12)) for each in (expected, actual))
    best_two = np.argpartition(expected, -2, axis=1)[:, -2:]
    margin, new_margin = (np.diff(np.take_along_axis(each, best_two, axis=1))[:, 0] for each in (expected, actual))
    probability = 1 / np.exp(expected - expected.max(axis=1, keepdims=True)).sum(axis=1)
    is_confident = (probability > 0.5) & (margin >= math.log(2))
    return np.stack([kept, is_confident, margin, new_margin - margin], axis=1)


def _agreement(answers: Array) -> Top1Agreement:
    changed = int(np.count_nonzero(answers[:, 0] == 0))
    # Had each answer met another's error, of either sign, this share would have changed.
    errors = np.sort(np.abs(answers[:, 3]))
    by_chance = float(np.mean(len(errors) - np.searchsorted(errors, answers[:, 2], side="right"))) / len(errors) / 2
    return Top1Agreement(len(answers), changed, (by_chance + changed / len(answers)) / 2)

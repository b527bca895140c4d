"""The accuracy gate: how far a candidate's outputs are from the original's, and whether that is too far."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from repotool.engine.progress import Progress
from repotool.engine.samples import Batch, count_samples, real_tokens
from repotool.engine.settings import Thresholds
from repotool.engine.spool import Spool, SpooledTensors, load_tensors
from repotool.errors import RepotoolError
from repotool.runtimes.base import Runtime
from repotool.tensors import compare
from repotool.tensors.wire import Array

_LEAST_WIDTH_FOR_A_COSINE = 8  # The direction of a shorter vector is noise whenever it is near zero.


@dataclass(frozen=True)
class Agreement:
    answers: int
    changed: int
    likely_rate: float  # Of changes on other samples; smoother than `changed / answers`.

    @property
    def share(self) -> float:
        return 1 - self.changed / self.answers


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    cosine: float | None = None  # The mean over samples. None for integers, which must be equal.
    worst_cosine: float | None = None
    largest_error: float = 0.0
    relative_error: float = 0.0
    top1: Agreement | None = None
    decided_top1: Agreement | None = None  # Without toss-ups. Only for outputs whose answers the gate counts.
    non_finite: int = 0
    misshapen: int = 0

    def faults(self, limits: Thresholds) -> list[str]:
        if self.misshapen or self.non_finite:
            count, what = (self.non_finite, "NaN or infinite values") if self.non_finite else (self.misshapen, "")
            return [f"{self.name} has {count} {what or 'batches of another shape'}"]
        faults = []
        if self.cosine is not None and self.cosine < limits.cosine:
            faults.append(f"has a cosine of {self.cosine:.5f}, under {limits.cosine:g}")
        elif self.cosine is not None and self.relative_error > limits.relative_error:
            faults.append(f"has a relative error of {self.relative_error:.3g}, over {limits.relative_error:.3g}")
        if limits.max_error is not None and self.largest_error > limits.max_error:
            faults.append(f"is off by as much as {self.largest_error:.3g}, over {limits.max_error:g}")
        for agreement, least in self.counted_agreements(limits):
            if agreement is self.top1:  # Toss-ups are luck, so one standard error is forgiven.
                least -= math.sqrt((1 - least) / agreement.answers)
            if agreement.share < least - 1e-9:
                kind = "answers" if agreement is self.top1 else "decided answers"
                changes = f"changes {agreement.changed} of {agreement.answers} {kind}"
                faults.append(f"{changes}: top-1 agreement is {agreement.share:.1%}, under {least:.1%}")
        return [f"{self.name} {fault}" for fault in faults]

    def counted_agreements(self, limits: Thresholds) -> list[tuple[Agreement, float]]:
        if self.decided_top1 is None or self.top1 is None:
            return []
        return [(self.decided_top1, limits.top1), (self.top1, limits.top1_with_toss_ups)]


@dataclass(frozen=True)
class Accuracy:
    samples: int
    outputs: tuple[OutputAccuracy, ...]

    def faults(self, limits: Thresholds) -> list[str]:
        return [fault for output in self.outputs for fault in output.faults(limits)]

    @property
    def noise(self) -> float:
        """One number for ranking layers. Independent errors add up in it."""
        return sum(math.inf if each.non_finite or each.misshapen else each.relative_error**2 for each in self.outputs)


class Judge:
    """Compares candidates with the original, which it runs only once on each batch."""

    def __init__(self, original: Runtime, classifiers: Collection[str], spool: Spool, progress: Progress) -> None:
        self._original, self._classifiers = original, classifiers
        self._spool, self._progress = spool, progress
        self._expected: dict[Batch, SpooledTensors] = {}

    def measure(self, candidate: Runtime, batches: Sequence[Batch], stage: str = "") -> Accuracy:
        tallies: dict[str, _Tally] = {}
        for batch in self._progress.track(batches, stage) if stage else batches:
            inputs = batch.load()
            actual = candidate.run(inputs)
            for name, expected in self._expected_outputs(batch, inputs).items():
                tally = tallies.setdefault(name, _Tally(name, name in self._classifiers))
                tally.add(expected, actual[name], len(batch.samples), real_tokens(inputs, expected.shape))
        return Accuracy(count_samples(batches), tuple(tally.result() for tally in tallies.values()))

    def _expected_outputs(self, batch: Batch, inputs: dict[str, Array]) -> dict[str, Array]:
        if batch in self._expected:
            return load_tensors(self._expected[batch])
        outputs = self._original.run(inputs)
        for name, array in outputs.items():
            if array.dtype.kind not in "biu" and np.isnan(array).any():
                raise RepotoolError(
                    f"The original model gives NaN in output {name!r} on these samples, so nothing can be compared.",
                    "Check the samples' preprocessing, and that no mask is all zeros.",
                )
        self._expected[batch] = self._spool.store(outputs)
        return outputs


@dataclass
class _Tally:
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
        """Padding must be finite, and is otherwise left out."""
        if expected.shape != actual.shape:
            self.misshapen += 1
            return
        if not expected.size:
            return
        rows = samples if expected.shape[:1] == (samples,) else 1
        is_exact = expected.dtype.kind in "biu"
        expected, actual = compare.comparable(expected, actual)
        self.non_finite += compare.count_non_finite(expected, actual)
        if self.non_finite:
            return
        if is_real is not None:
            expected, actual = expected * is_real[..., np.newaxis], actual * is_real[..., np.newaxis]
        difference = (expected != actual if is_exact else expected - actual).astype(np.float64).ravel()
        self.largest_error = max(self.largest_error, float(np.abs(expected - actual).max()))
        self.squared_error += float(difference @ difference)
        self.squared_size += expected.size if is_exact else float(expected.ravel() @ expected.ravel())
        if is_exact:
            self.is_classifier = True
            self.answers.append(np.stack(np.broadcast_arrays(difference == 0, 1, 1.0, 0.0), axis=1))
            return
        if expected.size // rows < _LEAST_WIDTH_FOR_A_COSINE:
            self.narrow.append(np.stack([expected.ravel(), actual.ravel()]))
        else:
            self.cosines.append(compare.cosines(expected.reshape(rows, -1), actual.reshape(rows, -1)))
        if is_real is not None:
            expected, actual, rows = expected[is_real], actual[is_real], int(is_real.sum())
        self.answers.append(
            _judge_answers(_class_scores(expected, rows), _class_scores(actual, rows), self.is_classifier)
        )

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


def _class_scores(output: Array, rows: int) -> Array:
    """[answers, classes]. A segmentation has its classes on axis 1, and a lone score decides between two classes."""
    if output.ndim == 4:
        output = np.moveaxis(output, 1, -1)
    if output.size > rows and output.shape[-1] > 1:
        return output.reshape(-1, output.shape[-1])
    return output.reshape(-1, 1)


def _judge_answers(expected: Array, actual: Array, with_margins: bool) -> Array:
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


def _agreement(answers: Array) -> Agreement:
    changed = int(np.count_nonzero(answers[:, 0] == 0))
    # Had each answer met another's error, of either sign, this share would have changed.
    errors = np.sort(np.abs(answers[:, 3]))
    by_chance = float(np.mean(len(errors) - np.searchsorted(errors, answers[:, 2], side="right"))) / len(errors) / 2
    return Agreement(len(answers), changed, (by_chance + changed / len(answers)) / 2)

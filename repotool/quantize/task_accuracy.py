"""Accuracy in a task's own terms. Each sample gets a score from 0 to 1, and their mean gets a 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repotool.quantize.measures import LEAST_FOR_A_VERDICT, Measure, TaskAccuracy, Verdict
from repotool.quantize.options import Thresholds
from repotool.quantize.samples import StoredSample
from repotool.tensors.wire import Array

_Z = 1.96
_NEIGHBOURS = 10
_LEAST_WIDTH_OF_AN_EMBEDDING = 8
_MOST_COMPARED = 4096  # Samples, where each is compared with all the others.
_DECIDED_GAP = math.log(2)  # Between two logits: the odds double.
# A limit is the gate's allowance for changed answers, times this. Near neighbours swap under far less noise.
_AGREEMENT_SLACK, _NEIGHBOUR_SLACK = 5.0, 12.5
_LEAST_ALLOWANCE = 0.02  # Proving a smaller one takes thousands of samples, so the cosine holds finer precisions.


@dataclass
class TaskOutputs:
    """What the measures need of one output, for each sample: its classes, its one score, or its embedding."""

    name: str
    is_classifier: bool
    pairs: list[tuple[Array, Array]] = field(default_factory=list)  # The original's, and the candidate's.
    samples: list[StoredSample] = field(default_factory=list)
    classes: float = math.inf

    def add(self, expected: Array, actual: Array, samples: Sequence[StoredSample], is_real: Array | None) -> None:
        if expected.shape != actual.shape or not expected.size:
            return
        if len(samples) == 1 and expected.shape[:1] != (1,):  # Of a model that takes no batches.
            expected, actual, is_real = expected[np.newaxis], actual[np.newaxis], None
        if expected.shape[:1] != (len(samples),) or expected.ndim > 3:
            return
        for row, sample in enumerate(samples):
            real = slice(None) if is_real is None or is_real.ndim < 2 else is_real[row]
            both = [np.atleast_2d(np.atleast_1d(each[row])[real]) for each in (expected, actual)]
            if expected.dtype.kind in "biu":  # The model has chosen the classes itself.
                one, other = (each.astype(np.int64).ravel() for each in both)
            elif self.is_classifier and both[0].shape[1] > 1:
                self.classes, (one, other) = both[0].shape[1], (each.argmax(axis=1) for each in both)
            else:
                one, other = (each.mean(axis=0, dtype=np.float32) for each in both)
            self.pairs.append((one, other))
            self.samples.append(sample)

    def result(self, limits: Thresholds) -> TaskAccuracy | None:
        """None for an output of no known task."""
        if (
            len(self.pairs) < 2
            or not limits.top1
            or not all(np.isfinite(each).all() for pair in self.pairs for each in pair)
        ):
            return None
        allowance, first = max(1 - limits.top1, _LEAST_ALLOWANCE), self.pairs[0][0]
        samples = self.samples[:_MOST_COMPARED]
        if first.dtype.kind == "i":
            name, slack, (kept, right) = "agreement", _AGREEMENT_SLACK, _classes(self.pairs, self.samples, self.classes)
        elif any(one.shape != first.shape for one, _ in self.pairs):
            return None
        elif self.is_classifier:
            name, slack, (kept, right) = "rank agreement", _AGREEMENT_SLACK, _ranks(self._stacked(), samples)
        elif len(first) >= _LEAST_WIDTH_OF_AN_EMBEDDING:
            name, slack, (kept, right) = "neighbour overlap", _NEIGHBOUR_SLACK, _neighbours(self._stacked(), samples)
        else:
            return None
        if not len(kept):
            return None
        agreement = Measure(
            name, float(kept.mean()), _wilson(kept), round(max(0.0, 1 - slack * allowance), 6), len(kept)
        )
        accuracy = _change(right, round(-allowance, 6)) if right.size else None
        # A change in accuracy can only fail. To prove it within two points takes more labels than most have.
        if any(each and each.interval[1] < each.limit for each in (agreement, accuracy)):
            verdict = Verdict.FAILED
        else:
            is_proved = agreement.interval[0] >= agreement.limit and len(kept) >= LEAST_FOR_A_VERDICT
            verdict = Verdict.PASSED if is_proved else Verdict.INCONCLUSIVE
        is_unused = accuracy is None and any(sample.label is not None for sample in self.samples)
        note = "The labels were not used: each must be a class's number, from 0, or its name in a pipeline."
        return TaskAccuracy(self.name, agreement, accuracy, verdict, note if is_unused else "")

    def _stacked(self) -> Array:
        """[2, samples, width]"""
        return np.array(self.pairs[:_MOST_COMPARED]).swapaxes(0, 1)


# Each of these gives every sample's agreement; and, where labels allow, [samples, 2] of how right the two models are.


def _classes(
    pairs: Sequence[tuple[Array, Array]], samples: Sequence[StoredSample], count: float
) -> tuple[Array, Array]:
    """A text of several tokens is one sample, since its answers are not independent. A label of -1 is none."""
    labelled = [
        (pair, _number(sample.label))
        for pair, sample in zip(pairs, samples, strict=True)
        if sample.label not in (None, "-1")
    ]
    are_classes = all(len(one) == 1 and 0 <= label < count and label.is_integer() for (one, _), label in labelled)
    right = [[each[0] == label for each in pair] for pair, label in labelled if are_classes]
    return np.array([np.mean(one == other) for one, other in pairs]), np.array(right, float)


def _ranks(scores: Array, samples: Sequence[StoredSample]) -> tuple[Array, Array]:
    """Each is ranked against the others of its query; or against all, where queries don't repeat."""
    queries = np.unique([hash(sample.query) for sample in samples], return_inverse=True)[1]
    others = ~np.eye(len(samples), dtype=bool)
    rivals = others & (queries[:, np.newaxis] == queries)
    rivals = rivals if rivals.any(axis=1).mean() > 1 / 2 else others
    gaps = scores - scores.swapaxes(1, 2)
    # As for a classifier, toss-ups are left out, but the surer half always counts.
    decided = rivals & (np.abs(gaps[0]) >= min(_DECIDED_GAP, np.median(np.abs(gaps[0][rivals])))) & (gaps[0] != 0)
    labels = np.array([_number(sample.label) for sample in samples])
    wanted = np.sign(np.nan_to_num(labels[:, np.newaxis] - labels))
    right = np.stack([_row_means(np.sign(each) == wanted, rivals & (wanted != 0)) for each in gaps], axis=1)
    return _row_means(np.sign(gaps[0]) == np.sign(gaps[1]), decided), right


def _neighbours(embeddings: Array, samples: Sequence[StoredSample]) -> tuple[Array, Array]:
    """By cosine, among the other samples. An embedding is right where its nearest neighbour has its label."""
    embeddings = embeddings.astype(np.float64)
    units = embeddings / np.maximum(np.linalg.norm(embeddings, axis=2, keepdims=True), 1e-30)
    count = max(1, min(_NEIGHBOURS, len(samples) // 10))  # Of a few samples, any ten would overlap.
    nearest = np.stack([np.argsort(3 * np.eye(len(each)) - each @ each.T, kind="stable")[:, :count] for each in units])
    kept = (nearest[0][:, :, np.newaxis] == nearest[1][:, np.newaxis]).any(axis=2).mean(axis=1)
    labels = np.array([sample.label for sample in samples], object)
    is_labelled = np.array([label is not None for label in labels])
    return kept, (labels[nearest[:, :, 0]] == labels).T[is_labelled].astype(float)


def _row_means(values: Array, counted: Array) -> Array:
    counts = counted.sum(axis=1)
    return np.asarray((values & counted).sum(axis=1)[counts > 0] / counts[counts > 0])


def _number(label: str | None) -> float:
    try:
        return float({"true": "1", "false": "0"}.get(str(label).lower(), str(label)))
    except ValueError:
        return math.nan


def _wilson(scores: Array) -> tuple[float, float]:
    """Exact enough for scores of 0 and 1, and on the safe side for those between."""
    mean, pull = float(scores.mean()), _Z**2 / len(scores)
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return max(0.0, (mean + pull / 2 - half) / (1 + pull)), min(1.0, (mean + pull / 2 + half) / (1 + pull))


def _change(right: Array, limit: float) -> Measure:
    """The gains less the losses, with their intervals combined as Newcombe does."""
    gains, losses = (np.maximum(sign * (right[:, 1] - right[:, 0]), 0) for sign in (1, -1))
    gain, loss = float(gains.mean()), float(losses.mean())
    (least_gain, most_gain), (least_loss, most_loss) = _wilson(gains), _wilson(losses)
    opposed = math.sqrt(gain * loss / max((1 - gain) * (1 - loss), 1e-12))  # No sample is both.
    sides = (gain - least_gain, most_loss - loss), (most_gain - gain, loss - least_loss)
    down, up = (math.sqrt(one**2 + other**2 + 2 * opposed * one * other) for one, other in sides)
    change = gain - loss
    return Measure("accuracy", change, (change - down, change + up), limit, len(right), float(right[:, 0].mean()))

"""The accuracy gate: how far a candidate's outputs are from the original's, and whether that is too far."""

import math
from dataclasses import dataclass

from repotool.quantize.measures import TaskAccuracy, Verdict
from repotool.quantize.options import Thresholds
from repotool.quantize.task_accuracy import TaskOutputs


@dataclass(frozen=True)
class Top1Agreement:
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
    top1: Top1Agreement | None = None
    decided_top1: Top1Agreement | None = None  # Without toss-ups. Only for outputs whose answers the gate counts.
    non_finite: int = 0
    misshapen: int = 0

    def faults(self, limits: Thresholds) -> list[str]:
        if self.misshapen or self.non_finite:
            count, what = (self.non_finite, "NaN or infinite values") if self.non_finite else (self.misshapen, "")
            return [f"{self.name} has {count} {what or 'batches of another shape'}"]
        if self.top1 is None:
            return [f"{self.name} was not compared: on these samples it is empty, or holds only masks"]
        if self.cosine is None and not limits.top1 and limits.max_error is None:
            return [f"{self.name} was not compared: it holds no floats, and --min-top1 is 0"]
        faults = []
        if self.cosine is not None and not self.cosine >= limits.cosine:
            faults.append(f"has a cosine of {self.cosine:.5f}, under {limits.cosine:g}")
        elif self.cosine is not None and not self.relative_error <= limits.relative_error:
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

    def counted_agreements(self, limits: Thresholds) -> list[tuple[Top1Agreement, float]]:
        if self.decided_top1 is None or self.top1 is None:
            return []
        return [(self.decided_top1, limits.top1), (self.top1, limits.top1_with_toss_ups)]


@dataclass(frozen=True)
class Accuracy:
    samples: int
    outputs: tuple[OutputAccuracy, ...]
    task_outputs: tuple[TaskOutputs, ...] = ()

    def task(self, limits: Thresholds) -> TaskAccuracy | None:
        """Of the output that does worst. A classifier's other outputs are no embeddings that anybody searches."""
        chosen = [each for each in self.task_outputs if each.is_classifier] or self.task_outputs
        results = filter(None, (each.result(limits) for each in chosen))
        order = (Verdict.FAILED, Verdict.INCONCLUSIVE, Verdict.PASSED)
        return min(results, key=lambda each: (order.index(each.verdict), each.agreement.value), default=None)

    def faults(self, limits: Thresholds) -> list[str]:
        if not self.outputs:
            return ["no output was compared"]
        return [fault for output in self.outputs for fault in output.faults(limits)]

    @property
    def noise(self) -> float:
        """One number for ranking layers. Independent errors add up in it."""
        return sum(math.inf if each.non_finite or each.misshapen else each.relative_error**2 for each in self.outputs)

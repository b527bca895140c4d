"""A figure in a task's own terms, with its interval. Light, so that `--help` is fast."""

from dataclasses import dataclass
from enum import StrEnum

LEAST_FOR_A_VERDICT = 30  # Samples. Fewer may hold none of the inputs that a build gets wrong.


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    interval: tuple[float, float]
    limit: float
    samples: int
    original: float | None = None  # Where `value` is a change, the figure that changed.

    def __str__(self) -> str:
        style = ".1%" if self.original is None else "+.1%"
        base = "" if self.original is None else f" from {self.original:.1%}"
        return f"{self.name} {self.value:{style}}{base} ({self.interval[0]:{style}} to {self.interval[1]:{style}})"


@dataclass(frozen=True)
class TaskAccuracy:
    output: str
    agreement: Measure  # With the original's answers.
    accuracy: Measure | None  # By the labels.
    verdict: Verdict
    note: str = ""

    @property
    def reason(self) -> str:
        """Why it did not pass."""
        measures = [each for each in (self.accuracy, self.agreement) if each]
        if self.verdict is Verdict.FAILED:
            worst = next(each for each in measures if each.interval[1] < each.limit)
            return f"{worst} is under {worst.limit:.0%}"
        few = f"{self.agreement.samples} held-out samples are too few"
        is_wide = self.agreement.interval[0] < self.agreement.limit
        return f"{few} to show that {self.agreement} is over {self.agreement.limit:.0%}" if is_wide else few

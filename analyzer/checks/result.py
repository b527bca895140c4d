"""The checks of one run, which every form of output renders."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any


class CheckStatus(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    model: str  # Empty for a check of the whole repository or server.
    name: str
    status: CheckStatus
    summary: str
    details: Sequence[str] = ()
    figures: Mapping[str, Any] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass(frozen=True)
class CheckReport:
    command: str
    repository: str
    target: str
    checks: Sequence[Check]

    @property
    def status(self) -> CheckStatus:
        """A run in which nothing was checked is no pass."""
        seen = {check.status for check in self.checks}
        by_weight = (CheckStatus.FAILED, CheckStatus.INCONCLUSIVE, CheckStatus.PASSED)
        return next((status for status in by_weight if status in seen), CheckStatus.INCONCLUSIVE)

    def count(self, status: CheckStatus) -> int:
        return sum(check.status is status for check in self.checks)


def timed(checks: Iterable[Check]) -> Iterator[Check]:
    """Give each check the time that it took to come."""
    started = time.monotonic()
    for check in checks:
        yield replace(check, seconds=round(time.monotonic() - started, 3))
        started = time.monotonic()

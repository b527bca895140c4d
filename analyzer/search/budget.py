"""How an analysis shares out its time."""

import time
from dataclasses import dataclass, field

DEFAULT_BUDGET_S = 120.0
SHORTEST_BUDGET_S = 10.0
# Each stage ends by this share of the time that the set-up left. The rest is for stopping and for the report.
_STAGE_ENDS = {"profile": 0.26, "measure": 0.48, "runoff": 0.68, "confirm": 0.93, "curve": 0.95, "overtime": 0.98}
_CLOSING_S = 2.0
_SAMPLES_IN_A_PROBE = 500


@dataclass(frozen=True)
class Budget:
    """Runs are sized by `seconds` even where the search is not `limited` by it."""

    seconds: float = DEFAULT_BUDGET_S
    limited: bool = True
    started: float = field(default_factory=time.monotonic)
    set_up: float = 0.0  # The seconds that passed before the search began.

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def left_for(self, stage: str) -> float:
        if self.limited:
            return self.set_up + _STAGE_ENDS[stage] * (self.seconds - self.set_up - _CLOSING_S) - self.elapsed
        previous = max((end for end in _STAGE_ENDS.values() if end < _STAGE_ENDS[stage]), default=0.0)
        return float("inf") if stage in ("profile", "measure") else (_STAGE_ENDS[stage] - previous) * self.seconds

    def part(self, analyses_left: int, is_first: bool) -> "Budget":
        """An equal share, for the next of several analyses, of the time that is left."""
        if not self.limited:
            return Budget(self.seconds, limited=False)
        if is_first:
            return Budget(self.seconds / analyses_left, started=self.started)
        return Budget(max(SHORTEST_BUDGET_S, (self.seconds - self.elapsed) / analyses_left))

    @property
    def profile_run(self) -> float:
        return min(max(self.seconds / 300, 0.15), 2.0)

    def probe(self, rate: float) -> float:
        """Longer at a low rate, which gives few samples."""
        return min(max(_SAMPLES_IN_A_PROBE / rate, self.seconds / 70), self.seconds / 40)

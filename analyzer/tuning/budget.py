"""How much time an analysis has, and how it shares that out."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from analyzer.tuning.constants import CLOSING_S, SHORTEST_BUDGET_S, STEP_ENDS
from repotool.errors import RepotoolError
from repotool.settings import Settings
from repotool.units import parse_duration


@dataclass(frozen=True)
class Budget:
    """Where it is not `limited`, the sweep takes what it needs, and `seconds` only sizes the other steps."""

    seconds: float
    started: float
    limited: bool = True
    clock: Callable[[], float] = time.monotonic
    set_up: float = 0.0  # The seconds that passed before the search began.

    @classmethod
    def from_settings(cls, settings: Settings, default_s: float, started: float, *, is_grid: bool) -> "Budget":
        """A grid that the user has spelled out is measured whole, unless they give a budget too."""
        if not (text := settings.get("budget")):
            return cls(default_s, started, limited=not is_grid)
        if (seconds := parse_duration(text, settings.source("budget"))) < SHORTEST_BUDGET_S:
            raise RepotoolError(
                "--budget is too short to start a server and measure it.", f"Give at least {SHORTEST_BUDGET_S:g}s."
            )
        return cls(seconds, started)

    @property
    def elapsed(self) -> float:
        return self.clock() - self.started

    def left_for(self, step: str) -> float:
        if step == "sweep" and not self.limited:
            return math.inf
        planned = self.set_up + STEP_ENDS[step] * self._usable - self.elapsed
        return max(planned, self.length_of(step)) if step == "confirmation" and not self.limited else planned

    def length_of(self, step: str) -> float:
        begins = max((end for end in STEP_ENDS.values() if end < STEP_ENDS[step]), default=0.0)
        return (STEP_ENDS[step] - begins) * self._usable

    def after_set_up(self) -> "Budget":
        return replace(self, set_up=self.elapsed)

    def share(self, analyses_left: float, is_first: bool) -> "Budget":
        """An equal part, for the next of several analyses, of the time that is left."""
        started = self.started if is_first else self.clock()
        left = self.started + self.seconds - started
        seconds = max(SHORTEST_BUDGET_S, left / analyses_left) if self.limited else self.seconds
        return replace(self, seconds=seconds, started=started)

    @property
    def _usable(self) -> float:
        # A model that is slow to start still gets a short analysis.
        return max(self.seconds - self.set_up - CLOSING_S, self.seconds / 3)

"""The limits of several analyses' winners against each other, from short runs in which they take turns.

Each winner's rate was confirmed at its own time, and a shared machine's speed can change by half between those.
"""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from analyzer.candidate import Candidate
from analyzer.tuning.constants import MOST_TURNS, TURN_LOAD, TURN_S
from analyzer.tuning.context import SearchContext
from analyzer.tuning.harness import Harness
from perf.measurement import Measurement
from perf.pairs import FEWEST_PAIRS, Ratio, paired_ratio

_FIRST_SEED = 2000  # Above any that a search has used.
_RECENT_TURNS = 3


@dataclass(frozen=True)
class Rival:
    search: SearchContext  # That found it, and that can say what a run of it implies.
    candidate: Candidate
    harness: Harness  # On a server of its own.

    def run(self, limits: Sequence[float], seed: int) -> Measurement:
        """A little under its limit, as the last turns had that. With no SLO, saturated."""
        search = self.search
        recent = [each for each in limits if each][-_RECENT_TURNS:]
        limit = statistics.median(recent) if recent else search.estimator.limit(self.candidate)
        rate = TURN_LOAD * limit if search.question.objectives else None
        return self.harness.measure(search.load(self.candidate, rate, _turn_seconds(search), seed))

    def limit_by(self, run: Measurement) -> float:
        """Zero where the run tells nothing."""
        return 0.0 if run.errors or not run.samples else self.search.estimator.implied_limit(self.candidate, run)


def _turn_seconds(search: SearchContext) -> float:
    """A queue needs a few times the SLO to build up."""
    return max(TURN_S, 10 * search.scale.idle_s, 5 * search.scale.allowed_s if search.question.objectives else 0.0)


def least_seconds(search: SearchContext, rivals: int) -> float:
    """To start this many rivals like its winner, and to give them the fewest turns that tell."""
    return rivals * (search.budget.set_up + FEWEST_PAIRS * _turn_seconds(search))


def limits_in_turns(rivals: Sequence[Rival], seconds_left: Callable[[], float]) -> list[Ratio] | None:
    """Of each rival after the first, against the first. None where too few turns told anything."""
    for rival in rivals:
        rival.harness.serve(rival.candidate)
    limits: list[list[float]] = [[] for _ in rivals]
    round_s = sum(_turn_seconds(rival.search) for rival in rivals)
    for turn in itertools.takewhile(lambda _: seconds_left() > round_s, range(MOST_TURNS)):
        order = list(zip(rivals, limits, strict=True))[:: -1 if turn % 2 else 1]
        runs = [rival.run(own, _FIRST_SEED + turn) for rival, own in order]  # With no simulating between them.
        for (rival, own), run in zip(order, runs, strict=True):
            own.append(rival.limit_by(run))
    pairs = [[pair for pair in zip(limits[0], own, strict=True) if all(pair)] for own in limits[1:]]
    return [paired_ratio(each) for each in pairs] if min(map(len, pairs)) >= FEWEST_PAIRS else None

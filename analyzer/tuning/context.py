"""What the steps of one search share."""

from dataclasses import dataclass, replace

from analyzer.candidate import Candidate
from analyzer.question import Question
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.budget import Budget
from analyzer.tuning.constants import MOST_CONCURRENCY, POINT_S
from analyzer.tuning.estimator import Estimator
from analyzer.tuning.leaders import GridSimulation
from analyzer.tuning.ranking import rank
from analyzer.tuning.space import Space
from analyzer.tuning.trials import Observer, Trials
from perf.measurement import Measurement
from perf.meter import Load
from perf.rate_search import HEADROOM, LatencyScale
from perf.slo import within_limits


@dataclass(frozen=True)
class SearchOptions:
    headroom: float = HEADROOM
    exhaustive: bool = False  # The sweep is the whole space.
    only_given: bool = False  # The sweep is the grid of the user's values.
    seed: int = 0
    concurrency: int | None = None  # Of a closed loop, in place of what saturates each config.


@dataclass
class SearchContext:
    question: Question
    options: SearchOptions
    trials: Trials
    estimator: Estimator

    @property
    def space(self) -> Space:
        return self.trials.space

    @property
    def budget(self) -> Budget:
        return self.trials.budget

    @property
    def observer(self) -> Observer:
        return self.trials.observer

    @property
    def scale(self) -> LatencyScale:
        return self.estimator.scale

    @property
    def grid(self) -> GridSimulation | None:
        simulator, estimator = self.estimator.simulator, self.estimator
        if simulator is None or not isinstance(self.space, BatchingSpace):
            return None
        deadline = self.budget.elapsed + self.budget.length_of("calibration")
        return GridSimulation(
            self.space,
            simulator,
            1e3 * self.scale.allowed_s,
            self.trials.is_eligible,
            estimator.slowness,
            lambda: self.budget.elapsed < deadline,
        )

    @property
    def limit_needed(self) -> float | None:
        """For one replica to carry the user's rate within the SLO."""
        rate = self.question.rate_rps
        return rate / (1 - self.options.headroom) if rate and self.question.objectives else None

    def by_limit(self, candidates: list[Candidate]) -> list[Candidate]:
        return rank(filter(self.trials.is_eligible, candidates), self.estimator.limit, self.space, self.limit_needed)

    def has_held(self, candidate: Candidate, *later: Measurement) -> bool:
        """Whether any of its runs under load met the SLO: those of its trial, or these."""
        runs = [*self.trials.runs(candidate), *later]
        return any(run.offered_rps and within_limits(run, self.question.objectives) for run in runs)

    def load(self, candidate: Candidate, rate: float | None, seconds: float, seed: int) -> Load:
        """Without a rate, a closed loop that saturates the config. `seed` counts from the user's."""
        template = Load(seconds, seed=self.options.seed + seed, timeout=max(10.0, 20 * self.scale.allowed_s))
        if rate:
            return self.scale.open_loop(rate, seconds, template)
        concurrency = self.options.concurrency or min(MOST_CONCURRENCY, self.space.saturating(candidate))
        return replace(template, duration=0.8 * seconds, warmup=0.2 * seconds, concurrency=concurrency, timeout=120.0)

    def probe_seconds(self, rate: float | None) -> float:
        """Of a run that looks for the limit."""
        wanted = max(POINT_S / 2, self.scale.seconds_for_a_verdict(rate) / 2 if rate else 0.0)
        return max(min(wanted, self.budget.length_of("calibration") / 4), 5 * self.scale.idle_s)

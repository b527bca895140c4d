"""Measuring configs on a target. A config that fails is a failed trial, and the bench is ready for the next."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from analyzer.question import Question
from analyzer.result import Trial
from analyzer.search.budget import Budget
from analyzer.search.profile import Profile, fit_profile
from analyzer.search.routes import Route
from analyzer.search.setting import Candidate, Tunable
from analyzer.targets.base import Target
from perf.capacity import RateSearch, climb_concurrency
from perf.limit import find_limit, rate_of
from perf.measurement import Measurement
from perf.meter import Load, Meter
from perf.slo import within_limits
from repotool.config import ModelConfig
from repotool.errors import RepotoolError

_CONCURRENCY_STEP = 3
_MOST_CONCURRENCY = 512
_MOST_PROBES = 4
_ROUNDS_WHEN_SATURATED = 4
_FIRST_PROFILED_LOAD = 0.6  # Of the highest throughput that the closed loops imply.
_SECOND_PROFILED_LOAD = 0.9  # Of the limit that the first implies.
_STEP_DOWN = 0.91
_WARM_UP_S = {"cpu": 0.15, "gpu": 1.0}  # A GPU tunes its kernels on the first batches.
_TIMEOUT_S = 120.0


@dataclass
class Bench:
    target: Target
    meter: Meter
    question: Question
    tunables: Mapping[str, Tunable]
    own_configs: Mapping[str, ModelConfig]  # Of every model, each after its callers.
    routes: Mapping[str, Route]
    rows: int
    budget: Budget
    seed: int
    deploy_seconds: float = 0.0  # The longest that a change of config has taken.
    _serving: Candidate | None = None

    @property
    def device(self) -> str:
        return "gpu" if any(tunable.on_gpu for tunable in self.tunables.values()) else "cpu"

    def deploy(self, candidate: Candidate, *, afresh: bool = False) -> None:
        """Serve a candidate and warm up its instances. Raises RepotoolError, with the cause, if that fails."""
        if candidate == self._serving and not afresh:
            return
        started, self._serving = time.monotonic(), None
        if self.device == "gpu":
            self.target.free_gpu_memory(thoroughly=afresh)
        changed = {name: self.tunables[name].config(setting) for name, setting in candidate.items()}
        self.target.deploy({**self.own_configs, **changed})
        self._closed_loop(2 * self._most_instances(candidate), _WARM_UP_S[self.device])
        self._serving = candidate
        self.deploy_seconds = max(self.deploy_seconds, time.monotonic() - started)

    def profile(self, candidate: Candidate) -> Profile:
        self.deploy(candidate)
        count, most = self._most_instances(candidate), self._saturating(candidate)
        levels = sorted({1, count, 2 * count})
        while levels[-1] < most:
            levels.append(min(most, levels[-1] * _CONCURRENCY_STEP))
        seconds = self.budget.profile_run
        limit_ms = max((objective.limit_ms for objective in self.question.objectives), default=math.inf)
        runs = [self._closed_loop(1, seconds)]
        runs += climb_concurrency(
            lambda level: self._closed_loop(level, seconds), levels[1:], min(limit_ms, 2 * seconds * 1e3)
        )
        instances = {name: self.tunables[name].total_instances(setting) for name, setting in candidate.items()}
        profile = fit_profile(candidate, instances, self.routes, runs, [])
        if not self.question.objectives or profile.idle_ms > limit_ms:
            return profile
        search = self.rate_search([], profile.idle_ms)
        search.probe(_FIRST_PROFILED_LOAD * profile.peak_rps, 2.5 * seconds, self.seed)
        search.probe(_SECOND_PROFILED_LOAD * search.next_rate(), 4.5 * seconds, self.seed + 1)
        return fit_profile(candidate, instances, self.routes, runs, search.runs)

    def measure(self, trial: Trial, idle_ms: float, first_rate: float, probes: int) -> Trial:
        """The trial with `probes` more runs, and a few more until they lie about the limit. Zero asks for one run.

        The first is at `first_rate`, unless the trial's earlier runs call for more.
        """
        runs = list(trial.runs)
        try:
            self.deploy(trial.settings)
            if self.question.objectives:
                self._probe(self.rate_search(runs, idle_ms, trial.simulated_rate_rps), first_rate, len(runs) + probes)
            else:
                expected = trial.interpolated_rate_rps or first_rate
                runs.append(self.saturate(trial.settings, probes * self.budget.probe(expected), expected))
            if all(run.errors for run in runs):
                raise self._failure(runs[-1])
        except RepotoolError as error:
            self._serving = None
            return replace(trial, runs=runs, failure=error.cause)
        return self._with_figures(replace(trial, runs=runs), idle_ms)

    def rate_search(self, runs: list[Measurement], idle_ms: float, simulated_rate: float | None = None) -> RateSearch:
        return RateSearch(self.meter, self.question.objectives, idle_ms, runs=runs, simulated_rate=simulated_rate)

    def saturate(self, candidate: Candidate, seconds: float, expected_rate: float) -> Measurement:
        """A closed loop, with no more in flight than a slow model can answer in a small part of the run."""
        affordable = max(2 * self._most_instances(candidate), round(expected_rate * seconds / _ROUNDS_WHEN_SATURATED))
        return self._closed_loop(min(self._saturating(candidate), affordable), seconds * 0.8, warmup=seconds * 0.2)

    def fresh_seeds(self) -> Iterator[int]:
        """Seeds that no probe has used."""
        return iter(range(self.seed + 1000, self.seed + 2000))

    def _probe(self, search: RateSearch, rate: float, wanted: int) -> None:
        if search.runs:
            rate = max(rate, _next_rate(search))
        while True:
            # Every config's nth probe has the same seed, so that luck in the arrivals favours none of them.
            run = search.probe(rate, self.budget.probe(rate), self.seed + len(search.runs))
            if run.errors and not self.target.client.is_live():
                raise self._failure(run)
            held = any(within_limits(run, search.objectives) for run in search.runs)
            out_of_time = self.budget.left_for("runoff") < self.budget.probe(rate)
            persist = wanted and not (held and search.has_reached_limit) and len(search.runs) < _MOST_PROBES
            if out_of_time or (len(search.runs) >= wanted and not persist):
                return
            rate = _next_rate(search)

    def _with_figures(self, trial: Trial, idle_ms: float) -> Trial:
        objectives = self.question.objectives
        held = [run for run in trial.runs if within_limits(run, objectives)]
        shown = max(held, key=rate_of) if held else min(trial.runs, key=rate_of)
        sizes = [side.mean_batch_size for name, side in shown.server.items() if name in trial.settings]
        memories = [run.gpu.memory_mib for run in trial.runs if run.gpu and run.gpu.memory_mib is not None]
        limit = find_limit(trial.runs, objectives, idle_ms)
        return replace(
            trial,
            interpolated_rate_rps=limit.rate,
            interpolation_error=limit.error,
            undisturbed_rate_rps=limit.undisturbed,
            max_rate_rps=rate_of(shown) if held else None,
            throughput_rps=shown.throughput_rps,
            p95_ms=shown.latency_ms["p95"],
            mean_batch_size=max(filter(None, sizes), default=None),
            gpu_memory_mib=max(memories, default=None),
        )

    def _closed_loop(self, concurrency: int, seconds: float, warmup: float | None = None) -> Measurement:
        load = Load(seconds, concurrency=concurrency, warmup=warmup or 0.0, seed=self.seed, timeout=_TIMEOUT_S)
        run = self.meter.measure(replace(load, abandon_after=_TIMEOUT_S))
        if run.errors and not run.samples:
            raise self._failure(run)
        return run

    def _failure(self, run: Measurement) -> RepotoolError:
        return RepotoolError(self.target.death_notice() or f"Requests failed: {next(iter(run.error_messages))}")

    def _most_instances(self, candidate: Candidate) -> int:
        return max(self.tunables[name].total_instances(setting) for name, setting in candidate.items())

    def _saturating(self, candidate: Candidate) -> int:
        """Enough requests in flight for a full batch on each instance, and another waiting."""
        batch = max(setting.max_batch_size // self.rows if setting.batching else 1 for setting in candidate.values())
        return min(_MOST_CONCURRENCY, 2 * self._most_instances(candidate) * batch)


def _next_rate(search: RateSearch) -> float:
    """Aim to pass until one run has, with a longer step at each miss, since only a rate that held can be reported."""
    if any(within_limits(run, search.objectives) for run in search.runs):
        return search.next_rate()
    lowest = min(map(rate_of, search.runs))
    return min(search.next_rate(), _STEP_DOWN ** (len(search.runs) ** 2) * lowest)

"""Each config's limit, from the simulator as measurement corrects it, or else from its own runs alone.

A short run's p95 owes much to the luck of its arrivals. So the run is simulated again on those very arrivals, and the
question is by how much every cost must be multiplied to give what was measured. That `slowness` is free of the luck.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from analyzer.candidate import Candidate
from analyzer.tuning.constants import CONTENDER, SLOW_SPELL, TIE
from analyzer.tuning.simulator import Batches, Simulator
from analyzer.tuning.trials import Trials
from perf.arrivals import poisson
from perf.measurement import Measurement
from perf.rate_search import LatencyScale
from perf.slo import strain_of, within_limits


@dataclass(frozen=True)
class _RunFit:
    """Of one run. Both are logarithms."""

    slowness: float
    batch_time: float  # The server's own batch times, against those that the table expects.


@dataclass
class Estimator:
    trials: Trials
    scale: LatencyScale
    simulator: Simulator | None
    _fits: dict[tuple[Candidate, int, float], _RunFit] = field(default_factory=dict)

    def limit(self, candidate: Candidate) -> float:
        """The rate at which it just meets the SLO, on the machine as it typically was. With no SLO, its throughput."""
        runs = self._loaded_runs(candidate)
        if self.simulates(candidate):
            limit = self._simulated_limit(candidate, self.slowness(candidate) * math.exp(self._own_residual(candidate)))
        else:
            limit = self.scale.estimate_limit(runs) if runs else 0.0
        return min([limit, *(self.scale.implied_limit(run) for run in runs if run.errors)])

    def next_rate(self, candidate: Candidate) -> float:
        """For the next run that looks for its limit."""
        runs = self._loaded_runs(candidate)
        return self.scale.next_rate(runs) if runs and not self.simulates(candidate) else self.limit(candidate)

    def swing(self, candidate: Candidate) -> float:
        """By what share its limit was lower in the machine's slow spells."""
        if not (limit := self.limit(candidate)):
            return 0.0
        if not self.simulates(candidate):
            return max(0.0, 1 - min(self.scale.nearest_limits(self._loaded_runs(candidate))) / limit)
        # A config that was measured in fast spells alone must not be given their speed.
        slowness = self.slowness(candidate) * math.exp(max(0.0, self._own_residual(candidate)))
        return max(0.0, 1 - self._simulated_limit(candidate, slowness * self.drift(candidate)) / limit)

    def drift(self, candidate: Candidate) -> float:
        """How many times longer than usual the server's batches took in slow spells."""
        groups = {placements: [fit.batch_time for fit in fits] for placements, fits in self._by_placements().items()}
        changes = {
            key: np.array(times) - statistics.median_low(times) for key, times in groups.items() if len(times) > 1
        }
        if not changes:
            return 1.0
        pools = [np.concatenate(list(changes.values())), changes.get(candidate.placements, np.zeros(1))]
        return math.exp(max(float(np.quantile(pool, SLOW_SPELL)) for pool in pools))

    def slowness(self, candidate: Candidate) -> float:
        """That of the typical run of these placements, or of any."""
        groups = self._by_placements()
        fits = groups.get(candidate.placements) or [fit for fits in groups.values() for fit in fits]
        return math.exp(statistics.median_low([fit.slowness for fit in fits] or [0.0]))

    def expected_limit(self, candidate: Candidate) -> float:
        """As `limit`, but for what the config's own runs say against the others'."""
        if not self.simulates(candidate):
            return self.limit(candidate)
        return self._simulated_limit(candidate, self.slowness(candidate))

    def implied_limit(self, candidate: Candidate, run: Measurement) -> float:
        """By this run alone."""
        if run.errors or not self.simulates(candidate):
            return self.scale.implied_limit(run)
        return self._simulated_limit(candidate, math.exp(self._fit_run(candidate, run).slowness))

    def excess(self, candidate: Candidate, run: Measurement) -> float | None:
        """How many times its simulated latency an open loop took."""
        if run.errors or not (run.offered_rps and run.samples and self.simulates(candidate)):
            return None
        measured = strain_of(run, self.scale.objectives) or run.latency_ms["p95"] or 0.0
        return measured / (self._replay(run, candidate, self.slowness(candidate))[0] or math.inf)

    def calibrate(self, candidate: Candidate, run: Measurement) -> None:
        """Give these placements the cost for each request at which the simulator reproduces the run."""
        simulator = self.simulator
        assert simulator is not None

        def is_slower(request_ms: float) -> bool:
            simulator.request_ms[candidate.placements] = request_ms
            return self._is_slower_than(run, candidate, 1.0)

        fitted = 0.0 if is_slower(0.0) else _bisect(is_slower, 1e-3, 1e3 * self.scale.allowed_s)
        simulator.request_ms[candidate.placements] = fitted

    def simulates(self, candidate: Candidate) -> bool:
        return self.simulator is not None and self.simulator.covers(candidate)

    def _loaded_runs(self, candidate: Candidate) -> list[Measurement]:
        """Open loops, or with no SLO those of a saturated server."""
        runs = self.trials.runs(candidate)
        return [run for run in runs if (run.offered_rps if self.scale.objectives else (run.concurrency or 0) > 1)]

    def _simulated_limit(self, candidate: Candidate, slowness: float) -> float:
        assert self.simulator is not None
        return self.simulator.limit(candidate, slowness)

    def _fits_of(self, candidate: Candidate) -> list[_RunFit]:
        if not (self.simulator and self.simulates(candidate)):
            return []
        fits = []
        for index, run in enumerate(self._loaded_runs(candidate)):
            # Far above the capacity, a run shows nothing of the costs near the limit. Unless it held: the table erred.
            is_near = (run.offered_rps or 0.0) * CONTENDER < self.simulator.capacity(candidate)
            is_near = is_near or within_limits(run, self.scale.objectives)
            if is_near and (run.scheduled_s or 0.0) > 2 * self.scale.allowed_s and not run.errors:
                key = candidate, index, self.simulator.added_ms(candidate)
                if key not in self._fits:
                    self._fits[key] = self._fit_run(candidate, run)
                fits.append(self._fits[key])
        return fits

    def _by_placements(self) -> dict[object, list[_RunFit]]:
        groups: dict[object, list[_RunFit]] = {}
        for trial in self.trials:
            for fit in self._fits_of(trial.candidate):
                groups.setdefault(trial.candidate.placements, []).append(fit)
        return groups

    def _own_residual(self, candidate: Candidate) -> float:
        """How much slower a config ran than others of its placements, where that can't be noise or a slow spell."""
        groups, fits = self._by_placements(), self._fits_of(candidate)
        if not fits:
            return 0.0
        residuals = [fit.slowness - math.log(self.slowness(candidate)) for fit in fits]
        if len(fits) == 1:  # Then batch times may explain it. They may not explain it twice.
            usual = statistics.median_low(fit.batch_time for fit in groups[candidate.placements])
            residuals.append(residuals[0] - (fits[0].batch_time - usual))
        scatter = [
            abs(fit.slowness - statistics.median(each.slowness for each in group))
            for group in groups.values()
            for fit in group
        ]
        noise = max(TIE, 3 * statistics.median(scatter))  # Two standard deviations.
        least = min(residuals, key=abs)
        return least if abs(least) > noise and all(each * least > 0 for each in residuals) else 0.0

    def _fit_run(self, candidate: Candidate, run: Measurement) -> _RunFit:
        assert self.simulator is not None
        if not run.offered_rps:
            slowness = math.log(self.simulator.capacity(candidate) / run.throughput_rps)
            return _RunFit(slowness, slowness)
        slowness = _bisect(lambda each: self._is_slower_than(run, candidate, each), 1 / 8, 8)
        capacities = self.simulator.capacities(candidate)
        name = min(capacities, key=capacities.__getitem__)
        table, side = self.simulator.table(name, candidate.settings[name].threads), run.server.get(name)
        if not (table and side and side.batches):
            return _RunFit(math.log(slowness), math.log(slowness))
        simulated = self._replay(run, candidate, slowness)[1][name]
        costs = table.costs(max(*side.batches, *(rows for rows, _ in simulated)))
        # Instances that take turns wait within their batches, by an amount that differs from config to config.
        expected = 1e3 * sum(seconds for _, seconds in simulated) / sum(costs[rows] for rows, _ in simulated) / slowness
        taken = sum(each.executions * each.mean_ms for each in side.batches.values())
        alone = sum(each.executions * costs[rows] for rows, each in side.batches.items())
        return _RunFit(math.log(slowness), math.log(taken / alone / expected))

    def _is_slower_than(self, run: Measurement, candidate: Candidate, slowness: float) -> bool:
        assert self.simulator is not None
        if not run.offered_rps:
            return self.simulator.capacity(candidate, slowness) <= run.throughput_rps
        return self._replay(run, candidate, slowness)[0] >= strain_of(run, self.scale.objectives)

    def _replay(self, run: Measurement, candidate: Candidate, slowness: float) -> tuple[float, dict[str, Batches]]:
        assert self.simulator and run.offered_rps and run.scheduled_s and run.seed is not None
        arrivals, warmup = poisson(run.offered_rps, run.scheduled_s, run.seed), run.warmup_s or 0.0
        return self.simulator.replay(candidate, arrivals[arrivals <= warmup + run.duration_s + 1e-9], warmup, slowness)


def _bisect(is_enough: Callable[[float], bool], low: float, high: float) -> float:
    while high > (1 + TIE / 3) * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return math.sqrt(low * high)

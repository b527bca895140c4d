"""The third step: measure configs at one rate, with the same arrivals and inputs, so only their settings differ."""

import math
import statistics
from dataclasses import dataclass, replace

from analyzer.candidate import Candidate, InstanceLayout, describe_placement
from analyzer.result import Origin
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.calibration import approach_limit
from analyzer.tuning.constants import CONTENDER, MOST_RUNS_OF_A_POINT, OPTUNA_POINTS, POINT_S, TIE
from analyzer.tuning.context import SearchContext
from analyzer.tuning.ranking import rank
from analyzer.tuning.space import Lead
from analyzer.tuning.study import suggest
from perf.figures import figure
from perf.measurement import Measurement
from perf.slo import within_limits
from repotool.units import counted, format_duration


@dataclass(frozen=True)
class SweepPlan:
    """Saved in the study, for a run that resumes and for other workers."""

    rate: float | None  # None where each config is saturated.
    seconds: float  # Of each point.
    points: list[tuple[Candidate, Origin]]  # The most wanted first.
    baselines: list[tuple[Candidate, Origin]]  # Measured to compare with, even where the user's values rule them out.
    request_ms: list[tuple[tuple[InstanceLayout, ...], float]]  # The simulator's calibration.


def plan_sweep(search: SearchContext, leaders: list[Candidate]) -> SweepPlan:
    space, options, simulator = search.space, search.options, search.estimator.simulator
    runs = next(
        (
            search.trials.runs(each.candidate)
            for each in search.trials
            if each.candidate.placements == leaders[0].placements and len(each.runs) > 1
        ),
        [],
    )
    lead = Lead(leaders, runs[-1] if runs else search.scale.idle, 1e3 * search.scale.allowed_s)
    if simulator and search.grid and simulator.covers(leaders[0]):
        name = search.grid.bottleneck(leaders[0])
        lead = replace(lead, bottleneck=name, table=simulator.table(name, leaders[0].settings[name].threads))
    baselines = {space.own: Origin.OWN}
    baselines.setdefault(space.unbatched or space.own, Origin.UNBATCHED)
    firsts = dict.fromkeys(filter(space.allows, leaders), Origin.SIMULATOR if simulator else Origin.GRID)
    if options.exhaustive or options.only_given:
        grid = space.grid(lead) if options.exhaustive else space.around(lead, only_given=True)
        points = dict.fromkeys(sorted(grid, key=lambda each: each not in firsts), Origin.GRID)
    else:
        points = firsts | {each: origin for each, origin in baselines.items() if space.allows(each)}
        points |= {each: Origin.GRID for each in space.around(lead, only_given=False) if each not in points}
    points |= {each: origin for each, origin in baselines.items() if each in points}
    outside = [(each, origin) for each, origin in baselines.items() if each not in points]
    rate = _rate(search, leaders)
    seconds = _point_seconds(search, rate, len(points) + len(outside))
    return SweepPlan(
        rate, seconds, list(points.items()), outside, list(simulator.request_ms.items()) if simulator else []
    )


def _rate(search: SearchContext, leaders: list[Candidate]) -> float | None:
    """The user's, or one replica's part of it. Otherwise the best limit, less the headroom."""
    wanted = search.question.rate_rps
    if not search.question.objectives:
        return wanted
    highest = (1 - search.options.headroom) * max(map(search.estimator.limit, leaders))
    highest = highest or min(run.rate for each in search.trials for run in each.runs) / 2
    return wanted / math.ceil(wanted / highest) if wanted else float(f"{highest:.3g}")


def _point_seconds(search: SearchContext, rate: float | None, count: int) -> float:
    verdict = search.scale.seconds_for_a_verdict(rate) if rate else 0.0
    # Some time is kept for measuring the closest again, and more where only runs can find their limits.
    affordable = (0.8 if search.estimator.simulator else 0.5) * _seconds_left(
        search, rate
    ) / count - search.trials.load_seconds
    least = max(min(verdict / 2, _seconds_left(search, rate) / 4), 5 * search.scale.idle_s, POINT_S / 3)
    return max(least, min(affordable, max(POINT_S, 2 * verdict)))


def _seconds_left(search: SearchContext, rate: float | None) -> float:
    """A slow model needs long runs to confirm its percentile, and time for two comes before more points."""
    budget = search.budget
    needed = 2.5 * search.scale.seconds_for_a_verdict(rate) if rate and budget.limited else 0.0
    needed = min(needed, budget.seconds / 2) + search.trials.load_seconds
    spare = budget.left_for("confirmation") - needed if budget.limited else math.inf
    return min(budget.left_for("sweep"), spare)


@dataclass
class Sweep:
    search: SearchContext
    plan: SweepPlan

    def run(self) -> None:
        search, plan = self.search, self.plan
        waiting = [point for point in plan.points if not self.runs_of(point[0])]
        load = f"at {figure(plan.rate)} requests/s" if plan.rate else "saturated"
        takes = min(len(waiting) * (plan.seconds + search.trials.load_seconds), max(plan.seconds, self._seconds_left))
        search.observer.on_note(
            f"Sweeping {counted(len(waiting), 'config')} {load}, in about {format_duration(round(takes))}"
        )
        # The leader and the baselines are measured even if the time is up.
        for index, (candidate, origin) in enumerate([*plan.points[:1], *plan.baselines, *plan.points[1:]]):
            if index == OPTUNA_POINTS:
                self._search_with_optuna()
            if not index or origin in (Origin.OWN, Origin.UNBATCHED) or self._has_time:
                self._measure_once(candidate, origin)
        if len(plan.points) + len(plan.baselines) <= OPTUNA_POINTS:
            self._search_with_optuna()
        search.trials.refresh()
        for candidate in self._spoiled():
            if self._has_time:
                self._measure(candidate, Origin.GRID)
        if not search.question.wants_lowest_latency:
            self._simulate_again()
            self._climb()
            while self._has_time and (doubtful := self._in_doubt()):
                self._measure(doubtful[0], Origin.GRID)

    def runs_of(self, candidate: Candidate) -> list[Measurement]:
        seed = self.search.options.seed
        return [run for run in self.search.trials.runs(candidate) if run.seed == seed and run.concurrency != 1]

    def typical_run(self, candidate: Candidate) -> Measurement | None:
        """Of two, the better: other work on a machine only ever slows a run."""
        runs = sorted(
            self.runs_of(candidate),
            key=lambda run: (run.latency_ms["p95"] or math.inf) if self.plan.rate else -run.throughput_rps,
        )
        return runs[(len(runs) - 1) // 2] if runs else None

    def ranked(self) -> list[Candidate]:
        """The configs that were measured under load and may win, the winner first."""
        search = self.search
        measured = [trial.candidate for trial in search.trials if any(run.concurrency != 1 for run in trial.runs)]
        if not search.question.wants_lowest_latency:
            # A short run that misses ends before its queue has grown, so by itself it overstates the limit.
            def is_extrapolated(candidate: Candidate) -> bool:
                return not (search.estimator.simulates(candidate) or search.has_held(candidate))

            ranked = search.by_limit(measured)
            return sorted(ranked, key=is_extrapolated) if any(map(search.has_held, ranked)) else ranked

        def speed(candidate: Candidate) -> float:
            run = self.typical_run(candidate)
            return 0.0 if not run or run.errors or run.overloaded else 1 / (run.latency_ms["p95"] or math.inf)

        return rank(filter(search.trials.is_eligible, measured), speed, search.space)

    @property
    def _seconds_left(self) -> float:
        return _seconds_left(self.search, self.plan.rate)

    @property
    def _has_time(self) -> bool:
        return self._seconds_left > self.plan.seconds + self.search.trials.load_seconds

    def _measure_once(self, candidate: Candidate, origin: Origin) -> None:
        trials = self.search.trials
        trials.refresh()
        trial = trials.get(candidate)
        # The user's grid is measured whole. Otherwise a config is passed over where a smaller one lacked memory.
        is_wanted = (
            trial or origin is Origin.UNBATCHED or not self.search.budget.limited or trials.is_eligible(candidate)
        )
        if is_wanted and not (self.runs_of(candidate) or (trial and trial.failure)) and trials.study.claim(candidate):
            self._measure(candidate, origin)

    def _measure(self, candidate: Candidate, origin: Origin) -> None:
        search, rate = self.search, self.plan.rate
        search.observer.on_status(f"Measuring {candidate}")
        load, simulator = search.load(candidate, rate, self.plan.seconds, seed=0), search.estimator.simulator
        if (
            rate
            and simulator
            and simulator.covers(candidate)
            and (excess := rate / simulator.capacity(candidate) - 1) > 1
        ):
            # Only long enough to show that it is overloaded, or its backlog would take many times the run to drain.
            brief = replace(load, duration=min(load.duration, 2 * load.abandon_after / excess), warmup=0.0)
            run = search.trials.measure(candidate, origin, brief)
            if run is None or run.overloaded:
                return
        search.trials.measure(candidate, origin, load)

    def _spoiled(self) -> list[Candidate]:
        """Those that did far worse against the simulation than the rest, as a stall of the machine would make them."""
        excess = {
            trial.candidate: own
            for trial in self.search.trials
            if (run := self.typical_run(trial.candidate))
            and (own := self.search.estimator.excess(trial.candidate, run))
        }
        usual = statistics.median_low(excess.values() or [1.0])
        worst = sorted(excess, key=excess.__getitem__, reverse=True)[: math.ceil(len(excess) / 4)]
        return [each for each in worst if CONTENDER * excess[each] > usual and len(self.runs_of(each)) == 1]

    def _simulate_again(self) -> None:
        """On the table as the sweep has corrected it."""
        grid, ranked, options = self.search.grid, self.ranked(), self.search.options
        if (
            grid
            and ranked
            and grid.simulator.covers(ranked[0])
            and self._has_time
            and not (options.exhaustive or options.only_given)
        ):
            if abs(math.log(self.search.estimator.slowness(ranked[0]))) < TIE:
                return
            self.search.observer.on_status("Simulating again")
            self._measure_once(grid.rebatched(ranked[0]), Origin.SIMULATOR)

    def _climb(self) -> None:
        """Without a simulator, configs that carried the sweep's rate with ease differ only at a higher one."""
        search, rate = self.search, self.plan.rate
        if search.estimator.simulator or not (rate and search.question.objectives):
            return
        while self._has_time and (ranked := self.ranked()) and CONTENDER * search.estimator.limit(ranked[0]) > rate:
            if search.limit_needed and search.estimator.limit(ranked[0]) >= search.limit_needed:
                return
            approach_limit(search, ranked[0], search.estimator.limit(ranked[0]), "sweep")
            rate = search.estimator.limit(ranked[0])
            for rival in ranked[1:]:
                if self._has_time and all(
                    within_limits(run, search.question.objectives) for run in search.trials.runs(rival)
                ):
                    search.trials.measure(rival, Origin.GRID, search.load(rival, rate, search.probe_seconds(rate), 1))

    def _in_doubt(self) -> list[Candidate]:
        """Those that one more run could put first or take from there, the least measured first."""
        ranked, estimator = self.ranked(), self.search.estimator
        if not ranked:
            return []
        limit = estimator.limit(ranked[0])
        of_placements = (
            {each.placements: each for each in reversed(ranked)}.values() if estimator.simulator else ranked[:2]
        )
        rivals = [each for each in of_placements if estimator.limit(each) >= CONTENDER * limit]
        disappointing = [
            each for each in ranked if estimator.expected_limit(each) > (1 + TIE) * max(limit, estimator.limit(each))
        ]
        doubtful = [each for each in [*disappointing, *rivals] if len(self.runs_of(each)) < MOST_RUNS_OF_A_POINT]
        return sorted(doubtful, key=lambda each: len(self.runs_of(each)))

    def _search_with_optuna(self) -> None:
        """Optuna searches a pipeline that the simulator can't see into, such as the models that a script calls."""
        search, space, simulator = self.search, self.search.space, self.search.estimator.simulator
        if (
            not isinstance(space, BatchingSpace)
            or len(space.models) == 1
            or search.options.exhaustive
            or search.options.only_given
        ):
            return
        if simulator and simulator.visits.keys() >= space.models.keys():
            return
        placements = {
            name: {describe_placement(each): each for each in model.placements} for name, model in space.models.items()
        }
        batchings = {
            name: {str(each.placed((1, None))): each for each in model.batchings(1e3 * search.scale.allowed_s)}
            for name, model in space.models.items()
        }
        choices = {f"{name}/placement": list(each) for name, each in placements.items()}
        choices |= {f"{name}/batching": list(each) for name, each in batchings.items()}
        for number in range(OPTUNA_POINTS):
            seen = [(_parameters(each), search.estimator.limit(each)) for each in self.ranked()]
            values = suggest(choices, seen, search.options.seed + number)
            settings = {
                name: batchings[name][values[f"{name}/batching"]].placed(placements[name][values[f"{name}/placement"]])
                for name in space.models
            }
            if self._has_time:
                self._measure_once(Candidate(settings), Origin.OPTUNA)


def _parameters(candidate: Candidate) -> dict[str, str]:
    values = {f"{name}/placement": describe_placement(each.placement) for name, each in candidate.settings.items()}
    return values | {f"{name}/batching": str(each.placed((1, None))) for name, each in candidate.settings.items()}

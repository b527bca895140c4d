"""The second step: simulate the grid, and check the best of each placement with a few runs near its limit."""

import itertools

from analyzer.candidate import Candidate
from analyzer.result import Origin
from analyzer.tuning.constants import CONTENDER, FIRST_RUN_REQUESTS, MOST_PLACEMENTS, SURPRISE
from analyzer.tuning.context import SearchContext
from analyzer.tuning.leaders import GridSimulation
from analyzer.tuning.ranking import rank
from perf.measurement import Measurement
from perf.meter import Load
from perf.rate_search import approach, first_rate


def find_leaders(search: SearchContext) -> list[Candidate]:
    """The best of each placement, the leader first. Empty where no config can meet the SLO."""
    if grid := search.grid:
        search.observer.on_status("Simulating")
        leaders = rank(grid.leaders(), grid.score, search.space)
        if leaders:
            return leaders if search.question.wants_lowest_latency else _calibrate(search, grid, leaders)
        search.estimator.simulator = None  # It sees no room, so only runs can tell.
    if not search.scale.is_reachable:
        return []
    for start in dict.fromkeys([search.space.start(), search.space.own]):
        if not search.question.objectives or _measure_limit(search, start):
            return [start]
    return []


def approach_limit(
    search: SearchContext, candidate: Candidate, rate: float, step: str, calibrates: bool = False
) -> None:
    search.observer.on_status(f"Finding the limit of {candidate}")

    def probe(rate: float) -> float:
        run = _run(search, candidate, rate, search.probe_seconds(rate))
        if run is None or (calibrates and not search.trials.is_eligible(candidate)):
            return 0.0
        if calibrates and not run.errors:
            search.estimator.calibrate(candidate, run)
        return search.estimator.next_rate(candidate) or rate / 2

    approach(probe, rate, lambda: search.budget.left_for(step) > search.probe_seconds(rate))


def _calibrate(search: SearchContext, grid: GridSimulation, leaders: list[Candidate]) -> list[Candidate]:
    checked: list[Candidate] = []
    while candidate := _next_to_check(search, leaders, checked):
        expected = grid.score(candidate)
        _check(search, candidate)
        if search.trials.is_eligible(candidate):
            is_surprise = abs(grid.score(candidate) - expected) > SURPRISE * expected
            checked.append(search.grid.rebatched(candidate) if is_surprise and search.grid else candidate)
        else:
            leaders = search.grid.leaders() if search.grid else []  # Now without all that would fail in the same way.
    return search.by_limit(checked) or checked or search.by_limit([search.space.own]) or leaders[:1]


def _next_to_check(search: SearchContext, leaders: list[Candidate], checked: list[Candidate]) -> Candidate | None:
    done, limit = [each.placements for each in checked], search.estimator.limit
    ranked = search.by_limit([*checked, *(each for each in leaders if each.placements not in done)])
    candidate = next((each for each in ranked if each not in checked), None)
    # The second placement may borrow from the sweep, which would otherwise measure it blindly.
    step = "calibration" if len(checked) > 1 else "sweep"
    if (
        candidate is None
        or len(checked) >= MOST_PLACEMENTS
        or search.budget.left_for(step) < search.trials.load_seconds
    ):
        return None
    if ranked[0] is candidate:
        return candidate
    is_enough = search.limit_needed and limit(ranked[0]) >= search.limit_needed
    return candidate if not is_enough and limit(candidate) >= CONTENDER * limit(ranked[0]) else None


def _check(search: SearchContext, candidate: Candidate) -> None:
    rate = search.estimator.limit(candidate)
    if not search.question.objectives:
        run = _run(search, candidate, None, search.probe_seconds(None))
    elif FIRST_RUN_REQUESTS / rate < search.probe_seconds(rate) / 2:
        run = _run(search, candidate, rate, FIRST_RUN_REQUESTS / rate)
    else:
        run = None
    if run and not run.errors:
        search.estimator.calibrate(candidate, run)
    if search.question.objectives and search.trials.is_eligible(candidate):
        approach_limit(search, candidate, search.estimator.limit(candidate) or rate / 2, "calibration", calibrates=True)


def _measure_limit(search: SearchContext, candidate: Candidate) -> bool:
    """Without a simulator."""

    def closed_loop(concurrency: int) -> Measurement:
        load = Load(search.scale.idle.duration_s, concurrency=concurrency, timeout=300.0)
        return search.trials.measure(candidate, _origin(search, candidate), load) or search.scale.idle

    rate = first_rate(
        closed_loop,
        search.scale,
        lambda: search.budget.left_for("cost table") > search.budget.length_of("cost table") / 2,
    )
    approach_limit(search, candidate, rate, "calibration")
    return search.estimator.limit(candidate) > 0


def _run(search: SearchContext, candidate: Candidate, rate: float | None, seconds: float) -> Measurement | None:
    used = {run.seed for run in search.trials.runs(candidate)}
    seed = next(each for each in itertools.count(1) if search.options.seed + each not in used)  # Zero is the sweep's.
    return search.trials.measure(candidate, _origin(search, candidate), search.load(candidate, rate, seconds, seed))


def _origin(search: SearchContext, candidate: Candidate) -> Origin:
    if candidate == search.space.unbatched:
        return Origin.UNBATCHED
    return Origin.SIMULATOR if search.estimator.simulator else Origin.GRID

"""The last step: a fresh, longer run of the winner with other arrivals, since the best of many runs is flattered."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from analyzer.candidate import Candidate
from analyzer.result import Confirmation, Origin
from analyzer.tuning.calibration import approach_limit
from analyzer.tuning.constants import CONFIRMATION_S, CONTENDER, LIGHT_RUN, WIDEST_HEADROOM
from analyzer.tuning.context import SearchContext
from analyzer.tuning.ranking import rank
from analyzer.tuning.sweep import Sweep
from perf.measurement import Measurement
from perf.percentiles import samples_needed
from perf.rate_search import HEADROOM, confirm, is_confirmed
from perf.slo import within_limits
from repotool.errors import RepotoolError

_FIRST_SEED = 1000  # Above any that a probe has used.


@dataclass(frozen=True)
class Winner:
    candidate: Candidate
    run: Measurement  # That its rate comes from.
    confirmed: bool
    confirmation: Confirmation
    light_runs: list[Measurement]


def confirm_winner(search: SearchContext, sweep: Sweep) -> Winner | None:
    """The first that can be confirmed. Where that is the cheapest for a rate and falls short, a stronger one."""
    seeds, wanted = itertools.count(_FIRST_SEED), search.limit_needed and search.question.rate_rps
    question, winner, ranked = search.question, None, _by_safe_rate(search, sweep.ranked())
    while ranked and (
        winner is None or search.budget.left_for("confirmation") > search.budget.length_of("confirmation") / 4
    ):
        candidate, *ranked = ranked
        try:
            latest = _confirm(search, candidate, seeds)
        except RepotoolError as error:
            search.trials.fail(candidate, Origin.GRID, error.cause)
            continue
        if latest is None:
            continue
        # Where no run under load met the SLO, an estimate that one might is not an answer.
        if question.objectives and not search.has_held(candidate, latest.run, *latest.light_runs):
            ranked = list(filter(search.has_held, ranked))
            continue
        if winner is None or (latest.confirmed, latest.run.rate) > (winner.confirmed, winner.run.rate):
            winner = latest
        if question.wants_lowest_latency and not within_limits(winner.run, []):
            continue
        if not wanted or (winner.confirmed and winner.run.rate >= wanted):
            break
        ranked = [
            each for each in ranked if (1 - HEADROOM) * search.estimator.limit(each) > search.estimator.limit(candidate)
        ]
    return winner if winner and (question.objectives or within_limits(winner.run, [])) else None


def _by_safe_rate(search: SearchContext, ranked: list[Candidate]) -> list[Candidate]:
    """The cheapest for a rate must still carry it once the machine's swings have widened the headroom."""
    wanted = search.limit_needed and search.question.rate_rps
    if not wanted:
        return ranked
    limit = search.estimator.limit
    first = next((each for each in ranked if limit(each) * (1 - _headroom(search, each)) >= wanted), None)
    order = [first, *ranked] if first else rank(ranked, limit, search.space)
    return list(dict.fromkeys(order))


def _headroom(search: SearchContext, candidate: Candidate) -> float:
    """In a slow spell, half of what the user asked for is still left."""
    asked = search.options.headroom
    return max(asked, min(WIDEST_HEADROOM, search.estimator.swing(candidate) + asked / 2))


def _confirm(search: SearchContext, candidate: Candidate, seeds: Iterator[int]) -> Winner | None:
    """None where a run has shown that it may not win after all."""
    question, estimator, harness = search.question, search.estimator, search.trials.harness
    if question.objectives:
        limit, rates = (
            estimator.limit(candidate),
            [run.rate for run in search.trials.runs(candidate) if run.offered_rps],
        )
        if (
            not any(CONTENDER * limit < rate < limit / CONTENDER for rate in rates)
            and search.budget.left_for("confirmation") > 0
        ):
            approach_limit(search, candidate, limit, "sweep")
    search.observer.on_status(f"Confirming {candidate}")
    memory = harness.serve(candidate)

    def measure(rate: float | None, seconds: float) -> Measurement:
        run = harness.measure(search.load(candidate, rate, seconds, next(seeds)))
        search.observer.on_run(candidate, run)
        return run

    # An answer that is not confirmed is worth little, so there is time for two tries even where other steps overran.
    budget = search.budget
    deadline = budget.elapsed + max(budget.left_for("confirmation"), 2 / 3 * budget.length_of("confirmation"))

    def seconds_left() -> float:
        return deadline - budget.elapsed - 2 * search.scale.idle_s

    light: list[Measurement] = []
    if question.objectives:
        limit, headroom = estimator.limit(candidate), _headroom(search, candidate)
        if not limit:
            return None
        rate = limit * (1 - headroom)
        light = _light_runs(search, candidate, rate, seeds)
        if len(light) > 1 and not within_limits(light[-1], question.objectives):
            search.trials.exclude(candidate, "misses the SLO at a light load")
            return None
        length = min(CONFIRMATION_S, budget.length_of("confirmation"))
        length = max(length, 4 * search.scale.seconds_for_a_verdict(rate))
        runs = confirm(
            measure, rate, search.scale, lambda run: estimator.implied_limit(candidate, run), length, seconds_left
        )
        confirmed = is_confirmed(runs, question.objectives)
        record = Confirmation(runs, search.options.headroom, headroom, estimator.drift(candidate) - 1)
    else:
        wanted = question.rate_rps
        seconds = min(
            seconds_left(), max(CONFIRMATION_S / 3, 2 * search.scale.seconds_for_a_verdict(wanted) if wanted else 0)
        )
        runs = [measure(wanted, seconds)] if seconds > 2 * search.scale.idle_s else []
        confirmed = is_confirmed(runs, []) and (not wanted or runs[-1].samples >= samples_needed("p95"))
        record = Confirmation(runs)
    peak = max([memory or 0.0, *(run.gpu_memory_mib or 0.0 for run in runs)])
    if question.max_gpu_memory_mib and peak > question.max_gpu_memory_mib:
        search.trials.exclude(candidate, "over the GPU memory cap")
        return None
    return Winner(candidate, _evidence(search, candidate, runs), confirmed, record, light)


def _light_runs(search: SearchContext, candidate: Candidate, rate: float, seeds: Iterator[int]) -> list[Measurement]:
    """A config that waits for company is slowest when there is little. A miss is run again, in case it was a stall."""
    runs: list[Measurement] = []
    waits = any(setting.delay_us or setting.preferred for setting in candidate.settings.values())
    rate *= LIGHT_RUN
    seconds = search.probe_seconds(rate)
    while len(runs) < 1 + waits and search.budget.left_for("confirmation") > (4 if waits else 10) * seconds:
        runs.append(search.trials.harness.measure(search.load(candidate, rate, seconds, next(seeds))))
        if within_limits(runs[-1], search.question.objectives):
            break
    return runs


def _evidence(search: SearchContext, candidate: Candidate, attempts: Sequence[Measurement]) -> Measurement:
    """The last long run if it held. Otherwise the best short one under every rate that missed, or else the lightest."""
    objectives = search.question.objectives
    if attempts and within_limits(attempts[-1], objectives):
        return attempts[-1]
    short = [
        run for run in search.trials.runs(candidate) if run.concurrency != 1 and (run.offered_rps or not objectives)
    ]
    held = [run for run in short if within_limits(run, objectives) and all(run.rate < each.rate for each in attempts)]
    return max(held, key=lambda run: run.rate, default=min([*attempts, *short], key=lambda run: run.rate))

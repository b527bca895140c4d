"""The last step of a search: a fresh, longer run of the winner, since the best of many noisy trials is flattered."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from analyzer.result import Trial
from analyzer.search.bench import Bench
from analyzer.search.setting import describe
from perf.confirmation import RATE_MARGIN, seconds_for_a_verdict
from perf.limit import rate_of
from perf.measurement import Measurement
from perf.slo import Objective, within_limits
from repotool.errors import RepotoolError

_CURVE_LOADS = (0.3, 0.6)
_CLEARLY_STRONGER = 1.1
_RESTARTS_TO_SPARE = 3


@dataclass(frozen=True)
class Winner:
    trial: Trial
    run: Measurement
    curve: list[Measurement]
    confirmed: bool


def confirm_winner(
    bench: Bench, ranked: Sequence[Trial], idle_ms_of: Callable[[Trial], float], on_status: Callable[[str], None]
) -> Winner:
    """The first of `ranked`; or, where that was the cheapest to carry a rate and falls short, a stronger one."""

    def confirm(trial: Trial, share: float) -> Winner:
        on_status(f"Confirming {describe(trial.settings)}")
        return _confirm(bench, trial, idle_ms_of(trial), share)

    wanted = bench.question.rate_rps
    stronger = next((trial for trial in ranked if trial.score > _CLEARLY_STRONGER * ranked[0].score), None)
    if not (wanted and stronger):
        return confirm(ranked[0], 1.0)
    cheapest = confirm(ranked[0], 0.5)
    return cheapest if cheapest.confirmed and rate_of(cheapest.run) >= wanted else confirm(stronger, 1.0)


def _confirm(bench: Bench, trial: Trial, idle_ms: float, share: float) -> Winner:
    """Takes `share` of the time that is left for confirming."""
    budget, objectives = bench.budget, bench.question.objectives
    runs, confirmation = list(trial.runs), None
    search = bench.rate_search(runs, idle_ms, trial.simulated_rate_rps)
    with suppress(RepotoolError):  # The trials are still worth a report, which will say that this is unconfirmed.
        bench.deploy(trial.settings, afresh=share * budget.left_for("confirm") > _RESTARTS_TO_SPARE * budget.set_up)
        seconds = share * budget.left_for("confirm")
        if objectives and budget.limited and seconds < 2 * seconds_for_a_verdict(RATE_MARGIN * trial.score, objectives):
            seconds = share * budget.left_for("overtime")  # A verdict matters more than the report's curve.
        if seconds >= budget.probe(trial.score) and objectives:
            confirmation = search.confirm(seconds, bench.fresh_seeds())
        elif seconds >= budget.probe(trial.score):
            runs.append(bench.saturate(trial.settings, seconds / 2, trial.score))
            confirmation = None if runs[-1].errors else runs[-1]
    run = confirmation or _unrefuted(trial.runs, runs[len(trial.runs) :], objectives)
    for load in _CURVE_LOADS if objectives and confirmation else ():
        if budget.left_for("curve") > (length := budget.probe(load * rate_of(run))):
            search.probe(load * rate_of(run), length, bench.seed)
    return Winner(trial, run, sorted(runs, key=rate_of), confirmation is not None)


def _unrefuted(
    probes: Sequence[Measurement], long_runs: Sequence[Measurement], objectives: Sequence[Objective]
) -> Measurement:
    """A long run that held, though with too few samples; else the highest probe below every long run, or the lowest."""
    held = [run for run in long_runs if within_limits(run, objectives)]
    if held:
        return held[-1]
    held = [run for run in probes if within_limits(run, objectives)]
    ceiling = min(map(rate_of, long_runs), default=math.inf)
    return max((run for run in held if rate_of(run) < ceiling), key=rate_of, default=min(held, key=rate_of))

"""From what a search measured to the figures that a result keeps."""

import math
from dataclasses import replace

from analyzer.result import SweepPoint, SweepResult, Trial
from analyzer.tuning.constants import TIE
from analyzer.tuning.context import SearchContext
from analyzer.tuning.search import SearchOutcome
from analyzer.tuning.sweep import Sweep
from perf.measurement import Measurement
from perf.slo import Objective, within_limits


def summarize_trials(outcome: SearchOutcome) -> list[Trial]:
    return [_with_figures(trial, outcome.search) for trial in outcome.search.trials]


def _with_figures(trial: Trial, search: SearchContext) -> Trial:
    objectives, simulator = search.question.objectives, search.estimator.simulator
    loaded = [run for run in trial.runs if (run.offered_rps if objectives else run.concurrency != 1)]
    held = [run for run in loaded if within_limits(run, objectives)]
    shown = (
        max(held, key=lambda run: run.rate)
        if held
        else min(loaded or trial.runs, key=lambda run: run.rate, default=None)
    )
    if shown is None:
        return trial
    has_limit = loaded and not search.question.wants_lowest_latency
    is_simulated = has_limit and simulator and simulator.covers(trial.candidate)
    return replace(
        trial,
        simulated_rate_rps=search.estimator.expected_limit(trial.candidate) if is_simulated else None,
        interpolated_rate_rps=search.estimator.limit(trial.candidate) if has_limit else None,
        max_rate_rps=shown.rate if held else None,
        throughput_rps=shown.throughput_rps,
        p95_ms=shown.latency_ms["p95"],
        mean_batch_size=max(
            filter(None, (side.mean_batch_size for name, side in shown.server.items() if name in trial.settings)),
            default=None,
        ),
        stream=shown.stream,
    )


def summarize_sweep(outcome: SearchOutcome) -> SweepResult | None:
    sweep, trials = outcome.sweep, outcome.search.trials
    if sweep is None:
        return None
    planned, outside = dict(sweep.plan.points), dict(sweep.plan.baselines)
    best = sweep.typical_run(outcome.winner.candidate) if outcome.winner else None
    points = [
        _point(trial, sweep, best)
        for trial in trials
        if (sweep.runs_of(trial.candidate) or (trial.failure and trial.candidate in planned))
        and trial.candidate not in outside
    ]
    baselines = [
        _point(trial, sweep, best) for trial in trials if trial.candidate in outside and sweep.runs_of(trial.candidate)
    ]
    skipped = [str(each) for each in planned if not sweep.runs_of(each) and trials.is_eligible(each)]
    return SweepResult(sweep.plan.rate, points, sweep.plan.seconds, baselines, skipped)


def _point(trial: Trial, sweep: Sweep, best: Measurement | None) -> SweepPoint:
    point = SweepPoint(
        trial.number,
        trial.settings,
        trial.limits,
        host_memory_mib=trial.host_memory_mib,
        gpu_memory_mib=trial.gpu_memory_mib,
    )
    if (run := sweep.typical_run(trial.candidate)) is None:
        return point
    objectives = sweep.search.question.objectives
    busy = busy_shares(run, sweep.search.space.instances(trial.candidate))
    busiest = max(busy, key=busy.__getitem__, default=None)
    return replace(
        point,
        p50_ms=run.latency_ms["p50"],
        p95_ms=run.latency_ms["p95"],
        p99_ms=run.latency_ms["p99"],
        throughput_rps=run.throughput_rps,
        mean_batch_size=run.server[busiest].mean_batch_size if busiest else None,
        queue_ms=run.server[busiest].queue_ms if busiest else None,
        busy_share=busy[busiest] if busiest else None,
        samples=run.samples,
        errors=run.errors,
        overloaded=run.overloaded,
        meets_slo=within_limits(run, objectives) if objectives else None,
        tied=best is not None and _are_tied(run, best, objectives),
        stream=run.stream,
    )


def busy_shares(run: Measurement, instances: dict[str, int]) -> dict[str, float]:
    """For each model, the share of its instances' time that they spent on batches."""
    return {
        name: min(
            1.0,
            sum(cost.executions * cost.mean_ms for cost in side.batches.values())
            / (1e3 * run.elapsed_s * instances[name]),
        )
        for name, side in run.server.items()
        if name in instances and side.batches
    }


def _are_tied(run: Measurement, best: Measurement, objectives: list[Objective]) -> bool:
    """Whether they differ by less than the noise of the winner's run."""
    if run.errors or run.overloaded or best.overloaded:
        return False
    if not best.offered_rps:
        return abs(math.log(run.throughput_rps / best.throughput_rps)) < max(TIE, 2 / math.sqrt(max(1, best.samples)))
    for percentile, own, other in [
        (each.percentile, each.latencies_in(run), each.latencies_in(best)) for each in objectives
    ] or [("p95", run, best)]:
        latency, reference, bound = (
            own.latency_ms[percentile],
            other.latency_ms[percentile],
            other.likely_below_ms[percentile],
        )
        if not (latency and reference):
            return False
        noise = math.log(bound / reference) if bound else 2 / math.sqrt(other.samples)
        if abs(math.log(latency / reference)) > max(TIE, noise):
            return False
    return True

"""Whether a model holds its SLO at the stated rate. One bad run on a shared machine is not enough to fail."""

from analyzer.checks.result import Check, CheckStatus
from analyzer.gate.options import GateCheck, GateLoadOptions
from perf.figures import figure
from perf.measurement import Measurement
from perf.meter import Load, Meter
from perf.percentiles import samples_needed
from perf.slo import SloVerdict, verdict

_RUNS = 3
_WARMUP_S = 0.5
_LONGEST_UNASKED_S = 120.0
_SPARE_SAMPLES = 1.25
# A request that has waited this many times the loosest limit, and at least a second, ends the run.
_HOPELESS = 20


def check_slo(name: str, meter: Meter, options: GateLoadOptions) -> Check:
    rate, objectives = options.rate, options.objectives
    assert rate is not None
    needed_s = _SPARE_SAMPLES * max(samples_needed(each.percentile) for each in objectives) / rate
    duration = max(options.duration_s, min(needed_s, _LONGEST_UNASKED_S))
    patience = max(1.0, _HOPELESS * max(each.limit_ms for each in objectives) / 1e3)
    runs: list[Measurement] = []
    while len(runs) < _RUNS and not (runs and verdict(runs[0], objectives) is SloVerdict.MET):
        runs.append(meter.measure(Load(duration, rate, warmup=_WARMUP_S, seed=len(runs), abandon_after=patience)))
    verdicts = [verdict(run, objectives) for run in runs]
    asked = f"{', '.join(map(str, objectives))} at {rate:g} requests/s"
    details = [f"Run {number}: {_describe(run, options)}." for number, run in enumerate(runs, 1)]
    figures = {"rate_rps": rate, "runs": [{"latency_ms": run.latency_ms, "errors": run.errors} for run in runs]}
    if 2 * verdicts.count(SloVerdict.MET) > len(runs) and not any(run.errors for run in runs):
        summary = f"holds {asked}: {_describe(runs[-1], options)}"
        return Check(name, GateCheck.SLO, CheckStatus.PASSED, summary, details if len(runs) > 1 else (), figures)
    if set(verdicts) == {SloVerdict.MISSED}:
        return Check(
            name, GateCheck.SLO, CheckStatus.FAILED, f"misses {asked}, in each of {_RUNS} runs", details, figures
        )
    doubts = list(dict.fromkeys(doubt for run in runs for doubt in run.inconclusive))[:_RUNS]
    return Check(
        name, GateCheck.SLO, CheckStatus.INCONCLUSIVE, f"can't tell whether it holds {asked}", details + doubts, figures
    )


def _describe(run: Measurement, options: GateLoadOptions) -> str:
    parts = [f"{each.percentile} {figure(each.latency_in(run), 'ms')}" for each in options.objectives]
    if run.errors:
        parts.append(f"{run.errors:,} failed ({next(iter(run.error_messages))})")
    elif run.overloaded:
        parts.append(f"a growing queue at {figure(run.throughput_rps)} answers/s")
    return ", ".join(parts)

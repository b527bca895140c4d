"""From the times of each request to the figures of a run."""

from collections.abc import Sequence

import numpy as np

from perf.figures import figure
from perf.generator.messages import Records, RunPlan, Times
from perf.measurement import GeneratorLoad, Latencies, Measurement
from perf.percentiles import QUANTILES, drift, interval, is_growing, percentile, samples_needed

_SATURATED_CPU = 0.9
_NOTABLE_LAG_MS = 2.0
_NOTABLE_LAG_SHARE = 0.3
_ERROR_KINDS_KEPT = 5
_FEW_ROUNDS = 8


def usable_warmup(records: Records, warmup: float) -> float:
    """None of the run is dropped where nothing else would be left, as when it was abandoned early."""
    return 0.0 if float(records.due[-1]) < (2 * warmup if records.abandoned else warmup) else warmup


def summarize(records: Records, plan: RunPlan, warmup: float, models: Sequence[str], processes: int) -> Measurement:
    closed = plan.arrivals is None
    end = float(records.due[-1]) if records.abandoned else plan.duration
    timed = (records.due >= warmup) & ~records.failed
    due, milliseconds = records.due[timed], (records.finished - records.due)[timed] * 1e3
    overall = latencies_of(milliseconds)
    growing, drift_ms = is_growing(due, milliseconds / 1e3), drift(due, milliseconds)
    generator = _generator_load(records, overall, processes)
    return Measurement(
        **vars(overall),
        offered_rps=None if plan.arrivals is None else len(plan.arrivals) / plan.duration,
        concurrency=plan.concurrency if closed else None,
        throughput_rps=_throughput(records, warmup, end, plan.concurrency),
        duration_s=end - warmup,
        elapsed_s=float(records.finished.max()),
        errors=int(records.failed.sum()),
        error_messages=dict(records.errors.most_common(_ERROR_KINDS_KEPT)),
        overloaded=records.abandoned or (growing and not closed),
        generator=generator,
        by_model={name: latencies_of(milliseconds[records.model[timed] == index]) for index, name in enumerate(models)},
        drift_ms=drift_ms,
        inconclusive=_doubts(overall.samples, growing, drift_ms, generator),
        seed=plan.seed,
        scheduled_s=plan.duration,
        warmup_s=warmup,
    )


def latencies_of(milliseconds: Times) -> Latencies:
    if not len(milliseconds):
        return Latencies(
            0, dict.fromkeys([*QUANTILES, "mean", "max"]), dict.fromkeys(QUANTILES), dict.fromkeys(QUANTILES)
        )
    values: dict[str, float | None] = {name: percentile(milliseconds, name) for name in QUANTILES}
    narrow = {name: interval(milliseconds, name, confidence=0.80) for name in QUANTILES}
    return Latencies(
        samples=len(milliseconds),
        latency_ms=values | {"mean": float(milliseconds.mean()), "max": float(milliseconds.max())},
        interval_ms={name: interval(milliseconds, name) for name in QUANTILES},
        likely_below_ms={name: bounds and bounds[1] for name, bounds in narrow.items()},
    )


def _throughput(records: Records, warmup: float, end: float, concurrency: int) -> float:
    """Answers per second, over the timed window moved later by the shortest latency, which none can beat."""
    succeeded = ~records.failed
    if not succeeded.any():
        return 0.0
    finished = records.finished[succeeded]
    # Where a closed loop makes only a few rounds, one batch more or less in the window would decide the figure.
    if end <= warmup or records.abandoned or len(finished) < _FEW_ROUNDS * concurrency:
        return len(finished) / float(finished.max())
    shift = float((finished - records.due[succeeded]).min())
    return int(np.count_nonzero((finished >= warmup + shift) & (finished <= end + shift))) / (end - warmup)


def _generator_load(records: Records, latencies: Latencies, processes: int) -> GeneratorLoad:
    lag_ms = percentile(records.lag, "p95") * 1e3
    late = lag_ms > max(_NOTABLE_LAG_MS, _NOTABLE_LAG_SHARE * (latencies.latency_ms["p95"] or 0.0))
    return GeneratorLoad(processes, records.cpu_share, lag_ms, late or records.cpu_share > _SATURATED_CPU)


def _doubts(samples: int, growing: bool, ends: tuple[float, float] | None, generator: GeneratorLoad) -> list[str]:
    doubts = []
    if short := [
        f"{name} needs {samples_needed(name):,}" for name in ("p50", "p95", "p99") if samples < samples_needed(name)
    ]:
        doubts.append(f"Too few samples: the run has {samples:,}, and {', '.join(short)}.")
    if growing:
        doubts.append("Latency grew through the run, so a longer one would give higher percentiles.")
    elif ends:
        early, late = (figure(each, "ms") for each in ends)
        doubts.append(
            f"Latency {'fell' if ends[1] < ends[0] else 'rose'} through the run, from about {early} to {late}, so the "
            "percentiles depend on its length. If the model is still settling, give it a longer warm-up."
        )
    if generator.is_bottleneck:
        doubts.append(
            f"The load generator is a bottleneck: it used {generator.cpu_share:.0%} of a core, and was "
            f"{generator.lag_p95_ms:.1f} ms late at p95. The server may be faster than this shows."
        )
    return doubts

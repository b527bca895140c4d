"""Latency objectives, and whether a run met them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from perf.measurement import Latencies, Measurement
from perf.percentiles import samples_needed
from repotool.errors import RepotoolError
from repotool.units import parse_duration


class Metric(StrEnum):
    LATENCY = "latency"
    TTFT = "ttft"
    ITL = "itl"


@dataclass(frozen=True)
class Objective:
    model: str
    percentile: str
    limit_ms: float
    metric: Metric = Metric.LATENCY

    def latency_in(self, measurement: Measurement) -> float | None:
        return self.latencies_in(measurement).latency_ms[self.percentile]

    def latencies_in(self, measurement: Measurement) -> Latencies:
        if self.metric is Metric.LATENCY:
            return measurement.by_model[self.model]
        assert measurement.stream is not None
        return measurement.stream.ttft if self.metric is Metric.TTFT else measurement.stream.itl

    def __str__(self) -> str:
        metric = "" if self.metric is Metric.LATENCY else f"{self.metric.upper()} "
        return f"{metric}{self.percentile} \N{LESS-THAN OR EQUAL TO} {self.limit_ms:g} ms"


class SloVerdict(StrEnum):
    MET = "met"
    MISSED = "missed"
    INCONCLUSIVE = "inconclusive"


def parse_objectives(options: Mapping[str, Sequence[str]], models: Sequence[str]) -> list[Objective]:
    """`options` gives each percentile's limits: `50ms` for every model, or `NAME=50ms` for one.

    Its keys are the ends of the flags: `p95` for the whole request, and `ttft-p95` or `itl-p95` for tokens.
    """
    objectives = []
    for key, texts in options.items():
        flag = f"--slo-{key}"
        metric, _, percentile = key.rpartition("-")
        limits: dict[str, float] = {}
        for name, _, duration in sorted(text.rpartition("=") for text in texts):  # General limits sort first.
            if name and name not in models:
                raise RepotoolError(
                    f"{flag} names {name!r}, which gets no traffic.", f"Name one of: {', '.join(models)}."
                )
            seconds = parse_duration(duration, flag)
            if not seconds:
                raise RepotoolError(f"{flag} is zero, which nothing can meet.", "Give a limit such as 50ms.")
            limits |= dict.fromkeys([name] if name else models, round(seconds * 1e3, 6))
        objectives += [
            Objective(model, percentile, limit, Metric(metric or "latency")) for model, limit in limits.items()
        ]
    return objectives


def within_limits(measurement: Measurement, objectives: Sequence[Objective]) -> bool:
    """Whether this run's own figures meet the objectives, with no failed request and no growing queue."""
    if measurement.errors or measurement.overloaded or not measurement.samples:
        return False
    latencies = [(objective.latency_in(measurement), objective.limit_ms) for objective in objectives]
    return all(latency is not None and latency <= limit for latency, limit in latencies)


def strain_of(measurement: Measurement, objectives: Sequence[Objective]) -> float:
    """The largest ratio of a latency to its limit."""
    return max(((each.latency_in(measurement) or math.inf) / each.limit_ms for each in objectives), default=0.0)


def has_enough_samples(measurement: Measurement, objectives: Sequence[Objective]) -> bool:
    return all(each.latencies_in(measurement).samples >= samples_needed(each.percentile) for each in objectives)


def likely_to_hold(measurement: Measurement, objectives: Sequence[Objective]) -> bool:
    """Whether the run was within the limits by more than its own noise, so that another would be too."""
    bounds = [(each.latencies_in(measurement).likely_below_ms[each.percentile], each.limit_ms) for each in objectives]
    return within_limits(measurement, objectives) and all(
        bound is not None and bound <= limit for bound, limit in bounds
    )


def verdict(measurement: Measurement, objectives: Sequence[Objective]) -> SloVerdict:
    drift = measurement.drift_ms
    if within_limits(measurement, objectives):
        return SloVerdict.MET if has_enough_samples(measurement, objectives) and not drift else SloVerdict.INCONCLUSIVE
    # A generator that ran late is no fault of the server's, and a model that is still settling may yet be fast enough.
    is_settling = drift and drift[1] < min(drift[0], *(each.limit_ms for each in objectives))
    excused = (measurement.generator.is_bottleneck or is_settling) and not measurement.errors
    return SloVerdict.INCONCLUSIVE if excused else SloVerdict.MISSED

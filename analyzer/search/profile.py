"""What a batch costs at one placement of the models, fitted to a few short runs.

Closed loops give the curve's shape, and Poisson runs near the limit its height. All use the real requests, so the costs
include the instances' competition with one another, with the server's front end and with the load generator.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from analyzer.search.routes import Route, longest_path
from analyzer.search.setting import Setting
from perf.generator.messages import Times
from perf.measurement import Measurement, ServerSide

_P90_IN_SIGMAS = 1.28
_MOST_JITTER = 0.3
_NEARLY_ONE = 1.5


@dataclass(frozen=True)
class CostCurve:
    """Milliseconds for a batch, at some mean sizes, which ascend."""

    rows: list[float]
    milliseconds: list[float]

    def seconds(self, sizes: Iterable[float]) -> Times:
        rows, costs = np.array(self.rows), np.array(self.milliseconds)
        # Beyond the sizes measured, follow the slope of their upper half; with one size, assume no gain from batching.
        near = max(0, int(np.searchsorted(rows, rows[-1] / 2, side="right")) - 1)
        spread = rows[-1] / rows[near]
        slope = (costs[-1] - costs[near]) / (rows[-1] - rows[near]) if spread > 1.3 else costs[-1] / rows[-1]
        wanted = np.fromiter(sizes, float)
        beyond = np.maximum(0, wanted - rows[-1]) * min(slope, costs[-1] / rows[-1])
        return np.asarray((np.interp(wanted, rows, costs) + beyond) / 1e3)


@dataclass(frozen=True)
class Profile:
    settings: dict[str, Setting]
    costs: dict[str, CostCurve]
    busy: dict[str, float]  # The share of its time that each model's instances worked, at the highest load.
    overhead_ms: dict[str, float]  # For each entry, the latency that is neither queueing nor a batch's cost.
    idle_ms: float
    jitter: float  # The standard deviation of the logarithm of a batch's cost.
    peak_rps: float  # The highest throughput that was measured, or that the costs allow at the sizes measured.

    @property
    def busiest_first(self) -> list[str]:
        return sorted(self.settings, key=lambda name: -self.busy.get(name, 0.0))


def fit_profile(
    settings: Mapping[str, Setting],
    instances: Mapping[str, int],
    routes: Mapping[str, Route],
    runs: Sequence[Measurement],
    open_runs: Sequence[Measurement],
) -> Profile:
    """`runs` are closed loops at rising concurrency, the first with one request at a time."""
    lone, heaviest = runs[0], runs[-1]
    busy = {
        name: _executions(side) * _batch_ms(side) / (instances[name] * heaviest.elapsed_s * 1e3)
        for name, side in heaviest.server.items()
        if name in settings and side.batches
    }
    on_routes = {stop.model for route in routes.values() for stop in route}
    bottleneck = max(busy.keys() & on_routes, key=busy.__getitem__, default=None)
    open_runs = [run for run in open_runs if run.samples]
    costs = {name: _cost_curve(name, runs, open_runs, instances[name] if name == bottleneck else None) for name in busy}
    steady = [run for run in open_runs if not run.overloaded] or [heaviest]
    median, p90 = lone.latency_ms["p50"] or 0.0, lone.latency_ms["p90"] or 0.0
    return Profile(
        settings=dict(settings),
        costs=costs,
        busy=busy,
        overhead_ms={entry: min(_overhead_ms(entry, route, run) for run in steady) for entry, route in routes.items()},
        idle_ms=min(each.latency_ms["p50"] or math.inf for each in lone.by_model.values()),
        jitter=min(_MOST_JITTER, math.log(p90 / median) / _P90_IN_SIGMAS),
        peak_rps=max(
            *(run.throughput_rps for run in runs),
            _busy_rate(bottleneck, costs, instances, heaviest) if bottleneck else 0.0,
        ),
    )


def _overhead_ms(entry: str, route: Route, run: Measurement) -> float:
    inside = {name: side.queue_ms + _request_ms(side) for name, side in run.server.items()}
    return max(0.0, (run.by_model[entry].latency_ms["mean"] or 0.0) - longest_path(route, inside))


def _busy_rate(name: str, costs: Mapping[str, CostCurve], instances: Mapping[str, int], run: Measurement) -> float:
    """The run's throughput, had this model's instances never lacked work."""
    side = run.server[name]
    batch_seconds = float(costs[name].seconds([_batch_rows(side)])[0])
    return instances[name] * _requests(run) / _executions(side) / batch_seconds


def _cost_curve(
    name: str, runs: Sequence[Measurement], open_runs: Sequence[Measurement], saturated_instances: int | None
) -> CostCurve:
    sides = [run.server[name] for run in runs if name in run.server and run.server[name].batches]
    if len(sides) > 1 and _batch_rows(sides[1]) < _NEARLY_ONE * _batch_rows(sides[0]):
        del sides[0]  # The same size under load says more than a lone request does.
    rows, milliseconds = np.array(sorted((_batch_rows(side), _batch_ms(side)) for side in sides)).T
    milliseconds = np.maximum.accumulate(milliseconds)
    if open_sides := [run.server[name] for run in open_runs if name in run.server and run.server[name].batches]:
        closed = CostCurve(rows.tolist(), milliseconds.tolist())
        counts = np.array([_executions(side) for side in open_sides])
        sizes = np.array([_batch_rows(side) for side in open_sides])
        taken, expected = counts @ [_batch_ms(side) for side in open_sides], counts @ closed.seconds(sizes) * 1e3
        if taken > expected:
            # Requests that arrive one by one each interrupt the instances, which a closed loop's bunches don't.
            milliseconds += rows * (taken - expected) / (counts @ sizes)
        else:
            milliseconds *= taken / expected
    if saturated_instances:
        loaded = [run for run in (*runs, *open_runs) if run.samples and name in run.server]
        # A gap grows with its batch, and at most in proportion.
        gaps = [
            _gap_ms(name, run, saturated_instances) * np.maximum(1, rows / _batch_rows(run.server[name]))
            for run in loaded
        ]
        milliseconds += np.min(gaps, axis=0)
    return CostCurve(rows.tolist(), milliseconds.tolist())


def _gap_ms(name: str, run: Measurement, instances: int) -> float:
    """The time between an instance's batches, which the server's statistics leave out.

    An instance also idles for lack of work, so each run gives only an upper bound. A closed loop may even bunch all its
    requests into one instance's batch; but a gap that costs anything also shows in the latency outside the model.
    """
    side = run.server[name]
    batches_per_second = run.throughput_rps * _executions(side) / _requests(run)
    idle_ms = instances * 1e3 / batches_per_second - _batch_ms(side) if batches_per_second else math.inf
    outside_ms = (run.latency_ms["mean"] or 0.0) - _request_ms(side)
    return max(0.0, min(idle_ms, instances * outside_ms))


def _batch_rows(side: ServerSide) -> float:
    return sum(rows * cost.executions for rows, cost in side.batches.items()) / _executions(side)


def _requests(run: Measurement) -> int:
    return sum(run.server[entry].requests for entry in run.by_model if entry in run.server)


def _executions(side: ServerSide) -> int:
    return sum(cost.executions for cost in side.batches.values())


def _batch_ms(side: ServerSide) -> float:
    return sum(cost.executions * cost.mean_ms for cost in side.batches.values()) / _executions(side)


def _request_ms(side: ServerSide) -> float:
    return side.input_ms + side.compute_ms + side.output_ms

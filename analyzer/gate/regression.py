"""Whether a model has become slower than its baseline, from turns that the two take on the same machine."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from analyzer.checks.result import Check, CheckStatus
from analyzer.gate.options import GateCheck, GateLoadOptions
from perf.figures import figure
from perf.measurement import Measurement
from perf.meter import Load, Meter
from perf.pairs import PairedCosts, Pairs, compare_series, log_ratio
from perf.workload import ModelInterface
from repotool.errors import RepotoolError

# Short, so that both sides of a pair meet the same machine.
_TURN_S = 0.06
_REQUESTS_IN_A_TURN = 4
_USUAL_PAIRS = 8
_MOST_PAIRS = 20
_ENOUGH_PRECISION = 0.03  # Of a series' log ratio. Beyond it, new processes tell more than further turns.
_MOST_IN_FLIGHT = 64
_LONGEST_BACKLOG_S = 1.0
# Below this, a server's figure for the model is mostly its own overhead, and no client would notice a change.
_LEAST_COMPUTE_MS = 0.2
_LATENCY, _COMPUTE, _SATURATED = "latency", "compute", "saturated"
_TITLES = {
    _LATENCY: "Median latency, one request at a time",
    _COMPUTE: "The model's own time, one request at a time",
    _SATURATED: "Time for each request when saturated",
}


class _FailedUnderLoadError(RepotoolError):
    def __init__(self, side: "Side", run: Measurement) -> None:
        super().__init__(f"{run.errors:,} requests failed under load: {next(iter(run.error_messages))}")
        self.side = side


@dataclass(frozen=True)
class Side:
    meter: Meter
    restart: Callable[[], None]

    def run(self, duration: float, concurrency: int, seed: int = 0) -> Measurement:
        run = self.meter.measure(Load(duration, concurrency=concurrency, seed=seed))
        if run.errors:
            raise _FailedUnderLoadError(self, run)
        return run


def _saturating_concurrency(model: ModelInterface, latency_s: float) -> int:
    """Enough for one full batch to wait behind another, unless the model is too slow for a short turn of that."""
    return max(2, min(_MOST_IN_FLIGHT, 2 * (model.max_batch_size or 2), int(_LONGEST_BACKLOG_S / latency_s)))


def check_regression(
    model: ModelInterface, baseline: Side, candidate: Side, options: GateLoadOptions, against: str
) -> Check:
    """Series of turns, each with new processes, go on until the bounds lie on one side of the limit."""
    limit, deadline = options.max_slowdown, time.monotonic() + options.budget_s
    series: list[Mapping[str, Pairs]] = []
    try:
        while True:
            series.append(_take_turns(model, baseline, candidate, deadline))
            costs = _compare(series)
            is_slower = any(each.exceeds(limit) for each in costs.values())
            is_within = bool(costs) and all(each.is_within(limit) for each in costs.values())
            if is_slower or is_within or time.monotonic() > deadline:
                break
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda side: side.restart(), (baseline, candidate)))
    except _FailedUnderLoadError as error:
        status, who = (
            (CheckStatus.FAILED, "") if error.side is candidate else (CheckStatus.INCONCLUSIVE, "in the baseline, ")
        )
        return Check(model.name, GateCheck.REGRESSION, status, who + error.cause)
    details = [_describe(_TITLES[key], each) for key, each in costs.items()]
    if is_slower:
        status = CheckStatus.FAILED
        summary = f"more than {limit * 100:g}% slower than {against}, over {len(series)} series of turns"
    elif is_within:
        status, summary = CheckStatus.PASSED, f"not more than {limit * 100:g}% slower than {against}"
    else:
        status = CheckStatus.INCONCLUSIVE
        summary = f"too noisy, or too near the limit, to tell whether it is {limit * 100:g}% slower than {against}"
        details.append("Run it again, on a quieter machine or with a longer --budget.")
    votes = [1 if any(each.ratio > 1 + limit for each in _compare([one]).values()) else -1 for one in series]
    figures = {"max_slowdown": limit, "votes": votes, **{key: asdict(each) for key, each in costs.items()}}
    return Check(model.name, GateCheck.REGRESSION, status, summary, details, figures)


def _compare(series: Sequence[Mapping[str, Pairs]]) -> dict[str, PairedCosts]:
    by_cost = {key: [each[key] for each in series if key in each] for key in _TITLES}
    costs = {key: compare_series(each) for key, each in by_cost.items() if each}
    if _COMPUTE in costs and costs[_COMPUTE].baseline < _LEAST_COMPUTE_MS:
        del costs[_COMPUTE]
    return costs


def _take_turns(model: ModelInterface, baseline: Side, candidate: Side, deadline: float) -> Mapping[str, Pairs]:
    sides = (baseline, candidate)
    for side in sides:  # Warms them up.
        side.run(_TURN_S, 1)
    latency_s = max(_time_for_each(side.run(_TURN_S, 1)) for side in sides) / 1e3
    concurrency, duration = _saturating_concurrency(model, latency_s), max(_TURN_S, _REQUESTS_IN_A_TURN * latency_s)
    for side in sides:
        side.run(_TURN_S, concurrency)
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for number in range(1, _MOST_PAIRS + 1):
        # Who goes first alternates, so that a drift favours neither. One seed gives both the same requests.
        order = 1 if number % 2 else -1
        alone, saturated = (
            [side.run(duration, each, number) for side in sides[::order]][::order] for each in (1, concurrency)
        )
        costs: dict[str, list[float | None]] = {
            _LATENCY: [run.latency_ms["p50"] for run in alone],
            _COMPUTE: [run.server[model.name].compute_ms if model.name in run.server else None for run in alone],
            _SATURATED: [_time_for_each(run) for run in saturated],
        }
        for key, (before, after) in costs.items():
            if before and after:
                pairs[key].append((before, after))
        if time.monotonic() > deadline or (number >= _USUAL_PAIRS and not number % 2 and _is_precise(pairs)):
            break
    return pairs


def _is_precise(pairs: Mapping[str, Pairs]) -> bool:
    return all(log_ratio(pairs[key])[1] <= _ENOUGH_PRECISION for key in _compare([pairs]))


def _time_for_each(run: Measurement) -> float:
    """Up to the last answer, since a short window would cut a batch in or out."""
    return 1e3 * run.elapsed_s / run.samples


def _describe(title: str, each: PairedCosts) -> str:
    bounds = "" if each.low is None or each.high is None else f"between {each.low - 1:+.0%} and {each.high - 1:+.0%}, "
    return (
        f"{title}: {figure(each.baseline, 'ms')} before, {figure(each.candidate, 'ms')} now, "
        f"{each.ratio - 1:+.0%} ({bounds}from {each.pairs} pairs)."
    )

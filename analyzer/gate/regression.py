"""Whether a model has become slower than its baseline, from turns that the two take on the same machine."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

from analyzer.checks.result import Check, CheckStatus
from analyzer.gate.options import GateCheck, GateLoadOptions
from analyzer.gate.pairs import VOTES_TO_FAIL, VOTES_TO_PASS, PairedCosts, compare_pairs, vote
from perf.figures import figure
from perf.measurement import Measurement
from perf.meter import Load, Meter
from perf.workload import ModelInterface
from repotool.errors import RepotoolError

_TURN_S = 0.2
_REQUESTS_IN_A_TURN = 4
_FEWEST_PAIRS = 8
_MOST_PAIRS = 12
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
    """Two processes of the same model can differ by a fifth for as long as they live, by where their memory lies, and
    no number of turns evens that out. So each series of turns has new processes, and only votes."""
    limit, deadline = options.max_slowdown, time.monotonic() + options.budget_s
    votes: list[int] = []
    try:
        while True:
            series = _take_turns(model, baseline, candidate, limit, deadline)
            votes.append(vote(list(series.values()), limit))
            if not VOTES_TO_PASS < sum(votes) < VOTES_TO_FAIL or time.monotonic() > deadline:
                break
            for side in (baseline, candidate):
                side.restart()
    except _FailedUnderLoadError as error:
        status, who = (
            (CheckStatus.FAILED, "") if error.side is candidate else (CheckStatus.INCONCLUSIVE, "in the baseline, ")
        )
        return Check(model.name, GateCheck.REGRESSION, status, who + error.cause)
    if sum(votes) >= VOTES_TO_FAIL:
        status, summary = (
            CheckStatus.FAILED,
            f"more than {limit * 100:g}% slower than {against}, in {votes.count(1)} series of turns",
        )
    elif sum(votes) <= VOTES_TO_PASS:
        status, summary = CheckStatus.PASSED, f"not more than {limit * 100:g}% slower than {against}"
    else:
        status = CheckStatus.INCONCLUSIVE
        summary = f"too noisy, or too near the limit, to tell whether it is {limit * 100:g}% slower than {against}"
    details = [_describe(_TITLES[key], each) for key, each in series.items()]
    if status is CheckStatus.INCONCLUSIVE:
        details.append("Run it again, on a quieter machine or with a longer --budget.")
    figures = {"max_slowdown": limit, "votes": votes, **{key: asdict(each) for key, each in series.items()}}
    return Check(model.name, GateCheck.REGRESSION, status, summary, details, figures)


def _take_turns(
    model: ModelInterface, baseline: Side, candidate: Side, limit: float, deadline: float
) -> Mapping[str, PairedCosts]:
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
            pairs[key] += [(before, after)] if before and after else []
        series = {key: compare_pairs(each) for key, each in pairs.items() if each}
        if _COMPUTE in series and series[_COMPUTE].baseline < _LEAST_COMPUTE_MS:
            del series[_COMPUTE]
        if (number >= _FEWEST_PAIRS and vote(list(series.values()), limit)) or time.monotonic() > deadline:
            break
    return series


def _time_for_each(run: Measurement) -> float:
    """Up to the last answer, since a short window would cut a batch in or out."""
    return 1e3 * run.elapsed_s / run.samples


def _describe(title: str, each: PairedCosts) -> str:
    bounds = "" if each.low is None or each.high is None else f"between {each.low - 1:+.0%} and {each.high - 1:+.0%}, "
    return (
        f"{title}: {figure(each.baseline, 'ms')} before, {figure(each.candidate, 'ms')} now, "
        f"{each.ratio - 1:+.0%} ({bounds}from {each.pairs} pairs)."
    )

"""The geometry of the report's plots. The template draws them as SVG, so the page needs no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from analyzer.reports.content import trial_state
from analyzer.result import Best, Origin, Result
from perf.figures import figure
from perf.limit import rate_of
from perf.measurement import Measurement
from perf.slo import Metric, Objective

WIDTH, HEIGHT = 560, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, WIDTH - 20, 14, HEIGHT - 46
_TICKS = 5
_HEADROOM = 2.0  # The latency axis ends at this many times the limit; overloaded runs would flatten all the rest.
_MOST_BARS = 16


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    style: str
    tooltip: str = ""


@dataclass(frozen=True)
class Plot:
    """In pixels. A point above the top of the latency axis is drawn there, with the style `clipped`."""

    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    points: list[Point]
    line: list[Point]
    limit: tuple[float, str] | None
    frame: tuple[int, int, int, int] = (_LEFT, _TOP, _RIGHT, _BOTTOM)
    size: tuple[int, int] = (WIDTH, HEIGHT)


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """The points that no other beats on both throughput and latency, by rising throughput."""
    front: list[Point] = []
    for point in sorted(points, key=lambda each: (-each.x, each.y)):
        if not front or point.y < front[-1].y:
            front.append(point)
    return front[::-1]


def trials_plot(result: Result) -> Plot:
    """Every run of every trial: p95 against throughput."""
    styles = {Origin.OWN: "own", Origin.UNBATCHED: "unbatched"}
    points = []
    for trial in result.trials:
        is_best = result.best is not None and trial.number == result.best.trial
        label = f"Trial {trial.number}: {trial.label} {trial_state(trial)}".rstrip()
        for run in result.best.curve if result.best and is_best else trial.runs:
            style = "answer" if result.best and run == result.best.run else "best" if is_best else None
            points += _point(run, run.throughput_rps, "p95", style or styles.get(trial.origin, "other"), label)
    return _plot(points, pareto_front(points), "throughput (requests/s)", "p95", result)


def winner_plot(result: Result, best: Best) -> Plot:
    """The winner's latency against the offered rate, at the percentile that the SLO is about."""
    name = next((objective.percentile for objective in result.question.objectives), "p95")
    runs = [(run, "answer" if run == best.run else "best") for run in best.curve]
    points = [
        point for run, style in runs for point in _point(run, rate_of(run), name, style, f"{run.duration_s:.1f} s")
    ]
    return _plot(points, points, "offered (requests/s)", name, result)


def token_plots(result: Result) -> dict[str, Plot]:
    """By title: time to first token and inter-token latency against the offered rate, for every open-loop run."""
    plots = {}
    for metric, title in ((Metric.TTFT, "Time to first token"), (Metric.ITL, "Inter-token latency")):
        name = next((each.percentile for each in result.question.objectives if each.metric is metric), "p95")
        objective, points = Objective(result.model, name, math.inf, metric), []
        for trial in result.trials:
            is_best = result.best is not None and trial.number == result.best.trial
            style = "best" if is_best else "own" if trial.origin is Origin.OWN else "other"
            for run in trial.runs:
                if run.offered_rps and (latency := objective.latency_in(run)) is not None:
                    tooltip = (
                        f"Trial {trial.number}: {trial.label}\n{figure(run.offered_rps)}/s, {figure(latency, 'ms')}"
                    )
                    is_answer = result.best is not None and run == result.best.run
                    points.append(Point(run.offered_rps, latency, "answer" if is_answer else style, tooltip))
        plots[f"{title} against the offered rate"] = _plot(points, [], "offered (requests/s)", name, result, metric)
    return plots


def batch_size_bars(best: Best) -> dict[str, list[tuple[str, float]]]:
    """For each model, the percentage of its batches at each size, or in each range of sizes."""
    bars = {}
    for name in best.settings:
        batches = best.run.server[name].batches if name in best.run.server else {}
        if total := sum(cost.executions for cost in batches.values()):
            width = math.ceil(max(batches) / _MOST_BARS)
            bars[name] = [
                (
                    f"{low}\N{EN DASH}{low + width - 1}" if width > 1 else str(low),
                    100 * sum(cost.executions for size, cost in batches.items() if low <= size < low + width) / total,
                )
                for low in range(1, max(batches) + 1, width)
            ]
    return bars


def _point(run: Measurement, rate: float, percentile: str, style: str, label: str) -> list[Point]:
    latency = run.latency_ms[percentile]
    if latency is None:
        return []
    return [Point(rate, latency, style, f"{label}\n{figure(rate)}/s, {percentile} {figure(latency, 'ms')}")]


def _ticks(largest: float) -> list[float]:
    magnitude = 10 ** math.floor(math.log10(largest / _TICKS))
    step = next(each * magnitude for each in (1, 2, 2.5, 5, 10) if each * magnitude * _TICKS >= largest)
    return [index * step for index in range(math.ceil(largest / step) + 1)]


def _plot(
    points: list[Point],
    line: list[Point],
    x_label: str,
    percentile: str,
    result: Result,
    metric: Metric = Metric.LATENCY,
) -> Plot:
    objectives = result.question.objectives
    limits = [each.limit_ms for each in objectives if (each.percentile, each.metric) == (percentile, metric)]
    limit = min(limits, default=0.0)
    latencies = [point.y for point in points] or [1.0]
    highest = min(max(latencies), _HEADROOM * max(limit, min(latencies))) if limit else max(latencies)
    x_ticks = _ticks(max([1.0, *(point.x for point in points)]))
    y_ticks = _ticks(max(highest, 1.1 * limit))

    def x_of(value: float) -> float:
        return round(_LEFT + value / x_ticks[-1] * (_RIGHT - _LEFT), 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - min(1.0, value / y_ticks[-1]) * (_BOTTOM - _TOP), 1)

    def place(point: Point) -> Point:
        style = f"{point.style} clipped" if point.y > y_ticks[-1] else point.style
        return Point(x_of(point.x), y_of(point.y), style, point.tooltip)

    drawing_order = ["other", "unbatched", "own", "best", "answer"]
    return Plot(
        x_label=x_label,
        y_label=f"{percentile} {metric if metric is Metric.LATENCY else metric.upper()} (ms)",
        x_ticks=[(x_of(tick), f"{tick:,g}") for tick in x_ticks],
        y_ticks=[(y_of(tick), f"{tick:,g}") for tick in y_ticks],
        points=[place(point) for point in sorted(points, key=lambda point: drawing_order.index(point.style))],
        line=[place(point) for point in line if point.y <= y_ticks[-1]],
        limit=(y_of(limit), f"SLO {limit:g} ms") if limit else None,
    )

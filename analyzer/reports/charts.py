"""The geometry of the report's plots. The template draws them as SVG, so the page needs no script."""

import math
from dataclasses import dataclass

from analyzer.result import Best, Result
from perf.figures import figure
from perf.slo import Metric, Objective

WIDTH, HEIGHT = 560, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, WIDTH - 20, 14, HEIGHT - 46
_TICKS = 5
_HIGHEST = 2.0  # The latency axis ends at this many times the limit; overloaded runs would flatten all the rest.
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


def latency_plots(result: Result, best: Best) -> dict[str, Plot]:
    """By title: the winner's latency against the offered rate, for each kind of latency that it has."""
    plots = {}
    for metric in Metric if best.run.stream else [Metric.LATENCY]:
        limited = [each for each in result.question.objectives if each.metric is metric]
        objective = limited[0] if limited else Objective(next(iter(best.run.by_model)), "p95", 0.0, metric)
        points = [
            Point(
                run.rate,
                latency,
                "answer" if run == best.run else "best",
                f"{figure(run.rate)}/s for {run.duration_s:.1f} s: {figure(latency, 'ms')}",
            )
            for run in best.curve
            if run.offered_rps and (latency := objective.latency_in(run)) is not None
        ]
        name = f"{objective.percentile} {metric if metric is Metric.LATENCY else metric.upper()}"
        if len(points) > 1:
            plots[f"The winner's {name} against the rate"] = _plot(
                points, [], "offered (requests/s)", f"{name} (ms)", objective.limit_ms
            )
    return plots


def cost_plots(result: Result, best: Best) -> dict[str, Plot]:
    """By title: the time of a batch against its size, with the winner's threads."""
    plots = {}
    for table in result.cost_tables:
        setting = best.settings[table.model]
        if table.threads == setting.threads and len(table.batch_ms) > 1:
            chosen = {setting.max_batch_size, *setting.preferred}
            points = [
                Point(rows, cost, "answer" if rows in chosen else "other", f"{rows} rows: {figure(cost, 'ms')}")
                for rows, cost in sorted(table.batch_ms.items())
            ]
            plots[f"What a batch of {table.model} costs"] = _plot(points, points, "rows", "time alone (ms)", 0.0)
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


def _ticks(largest: float) -> list[float]:
    magnitude = 10 ** math.floor(math.log10(largest / _TICKS))
    step = next(each * magnitude for each in (1, 2, 2.5, 5, 10) if each * magnitude * _TICKS >= largest)
    return [index * step for index in range(math.ceil(largest / step) + 1)]


def _plot(points: list[Point], line: list[Point], x_label: str, y_label: str, limit: float) -> Plot:
    latencies = [point.y for point in points] or [1.0]
    highest = min(max(latencies), _HIGHEST * max(limit, min(latencies))) if limit else max(latencies)
    x_ticks = _ticks(max([1.0, *(point.x for point in points)]))
    y_ticks = _ticks(max(highest, 1.1 * limit))

    def x_of(value: float) -> float:
        return round(_LEFT + value / x_ticks[-1] * (_RIGHT - _LEFT), 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - min(1.0, value / y_ticks[-1]) * (_BOTTOM - _TOP), 1)

    def place(point: Point) -> Point:
        style = f"{point.style} clipped" if point.y > y_ticks[-1] else point.style
        return Point(x_of(point.x), y_of(point.y), style, point.tooltip)

    return Plot(
        x_label=x_label,
        y_label=y_label,
        x_ticks=[(x_of(tick), f"{tick:,g}") for tick in x_ticks],
        y_ticks=[(y_of(tick), f"{tick:,g}") for tick in y_ticks],
        points=[place(point) for point in sorted(points, key=lambda point: point.style == "answer")],
        line=[place(point) for point in line if point.y <= y_ticks[-1]],
        limit=(y_of(limit), f"SLO {limit:g} ms") if limit else None,
    )

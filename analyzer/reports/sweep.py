"""The sweep as a table, and as heat maps."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from analyzer.candidate import Setting, describe_delay, describe_fields, describe_models, describe_preferred
from analyzer.reports.content import TextTable, trial_state
from analyzer.result import Origin, Result, SweepPoint, SweepResult
from perf.figures import figure
from repotool.units import counted

_Figure = Callable[[SweepPoint], float | None]
_Key = tuple[tuple[object, ...], str]  # What a row or a column of a heat map is sorted by, and its label.
_LATENCIES: dict[str, _Figure] = {
    "p50 ms": lambda point: point.p50_ms,
    "p95 ms": lambda point: point.p95_ms,
    "p99 ms": lambda point: point.p99_ms,
    "TTFT p95 ms": lambda point: point.stream.ttft.latency_ms["p95"] if point.stream else None,
    "ITL p95 ms": lambda point: point.stream.itl.latency_ms["p95"] if point.stream else None,
    "queue ms": lambda point: point.queue_ms,
}
_FIGURES: dict[str, _Figure] = {
    **_LATENCIES,
    "requests/s": lambda point: point.throughput_rps,
    "tokens/s": lambda point: point.stream.output_tokens_per_s if point.stream else None,
    "mean batch": lambda point: point.mean_batch_size,
    "busy %": lambda point: point.busy_share and 100 * point.busy_share,
    "GPU MiB": lambda point: point.gpu_memory_mib,
    "host MiB": lambda point: point.host_memory_mib,
}


@dataclass(frozen=True)
class HeatCell:
    text: str
    heat: float = 0.0  # From 0 for the map's least value to 1 for twice that, or for its greatest if that is more.
    state: str = ""  # best, tie, miss or none.


@dataclass(frozen=True)
class HeatMap:
    title: str
    corner: str
    columns: list[str]
    rows: list[tuple[str, list[HeatCell]]]

    def as_table(self) -> TextTable:
        """Turned on its side, since the columns' labels are too long to stand abreast in a terminal."""
        marks = {"best": " (best)", "tie": " (tie)"}
        rows = [
            [label, *(cells[index].text + marks.get(cells[index].state, "") for _, cells in self.rows)]
            for index, label in enumerate(self.columns)
        ]
        headings = [f"{self.title} by {self.corner}", *(label for label, _ in self.rows)]
        return TextTable(headings, rows, range(1, len(headings)))


def title(result: Result) -> str:
    if result.sweep is None:
        return "Every trial"
    load = f"at {figure(result.sweep.rate)} requests/s" if result.sweep.rate else "each saturated"
    return f"The sweep: {counted(len(result.sweep.points), 'config')}, {load}"


def legend(result: Result) -> str:
    if result.sweep is None:
        return "Each trial's figures are those of the highest rate that one of its short runs held."
    same = "the same arrivals and inputs" if result.sweep.rate else "the same inputs"
    parts = [
        f"Every config got {same} for {result.sweep.seconds:.1f} s.",
        "A tie differs from the best by less than the noise.",
    ]
    if usual := _usual_settings(result):
        parts.append(
            f"The settings are those of {_most_varied(result)}. Unless a row differs, {describe_models(usual)}."
        )
    if any(setting.threads for point in result.sweep.points for setting in point.settings.values()):
        parts.append("2\N{MULTIPLICATION SIGN}1t is 2 instances of 1 thread.")
    return " ".join(parts)


def table(result: Result) -> TextTable:
    if result.sweep is None:
        return _trials_table(result)
    points = sorted(result.sweep.points, key=_order) + result.sweep.baselines
    figures = _measured(points)
    varied, usual = _most_varied(result), _usual_settings(result)
    settings = [_settings(point, varied, usual) for point in points]
    headings = [heading for heading in settings[0] if any(each[heading] for each in settings)] if points else []
    rows = [
        [
            *(own[heading] for heading in headings),
            *(_text(point, name) for name in figures),
            _remark(result, point),
        ]
        for point, own in zip(points, settings, strict=True)
    ]
    marked = next((index for index, point in enumerate(points) if _state(result, point) == "best"), None)
    return TextTable([*headings, *figures, ""], rows, range(len(headings), len(headings) + len(figures)), marked)


def _settings(point: SweepPoint, varied: str, usual: dict[str, Setting]) -> dict[str, str]:
    """By heading. Of a pipeline's other models, only what is unusual, since the whole would fill three lines."""
    if not point.settings:
        return {"config": str(point.limits)}
    setting = point.settings[varied]
    unusual = {name: point.settings[name] for name in usual if point.settings[name] != usual[name]}
    cells = [*_cells(setting), describe_fields(setting.fields), describe_models(unusual)]
    return dict(zip(["instances", "max batch", "preferred", "delay", "fields", "other models"], cells, strict=True))


def _most_varied(result: Result) -> str:
    """Empty for a language model's engine, which has no settings by model."""
    points, names = result.sweep.points if result.sweep else [], result.trials[0].settings if result.trials else {}
    return max(names, key=lambda name: len({point.settings[name] for point in points}), default="")


def _usual_settings(result: Result) -> dict[str, Setting]:
    """Of a pipeline's models, but for the one that was varied most."""
    if not result.sweep or not (points := result.sweep.points):
        return {}
    usual = {name: statistics.mode(point.settings[name] for point in points) for name in points[0].settings}
    usual.pop(_most_varied(result), None)
    return usual


def heat_maps(result: Result) -> list[HeatMap]:
    """One for each figure, the most telling first. None where the points don't span rows and columns."""
    corner, cells = _layout(result, result.sweep) if result.sweep else ("", {})
    rows, columns = (sorted({key[axis] for key in cells}) for axis in (0, 1))
    if len(cells) < 3:
        return []
    names = _measured(list(cells.values()))
    leading = ["TTFT p95 ms", "ITL p95 ms", "p95 ms" if result.sweep and result.sweep.rate else "requests/s"]
    maps = []
    for name in dict.fromkeys([*(each for each in leading if each in names), *names]):
        values = [value for point in cells.values() if not point.overloaded and (value := _FIGURES[name](point))]
        least, most = min(values, default=1.0), max(values, default=1.0)
        grid = [
            (row[1], [_cell(result, cells.get((row, column)), name, least, most) for column in columns]) for row in rows
        ]
        maps.append(HeatMap(name, corner, [label for _, label in columns], grid))
    return maps


def _layout(result: Result, sweep: SweepResult) -> tuple[str, dict[tuple[_Key, _Key], SweepPoint]]:
    """In a pipeline, the maps are of the model that was varied most."""
    cells: dict[tuple[_Key, _Key], SweepPoint] = {}
    points = sorted(sweep.points, key=lambda point: _state(result, point) == "best")  # It keeps a cell that is shared.
    if result.is_of_streams:
        for point in (each for each in points if each.limits):
            sequences, tokens = (count or 0 for count in vars(point.limits).values())
            cells[((sequences,), str(sequences or "default")), ((tokens,), f"{tokens or 'default'} tokens")] = point
        return "sequences", cells
    name = _most_varied(result)
    batching = [point for point in points if point.settings[name].batching]
    counts = Counter(point.settings[name].max_batch_size for point in batching)
    best = result.best.settings[name].max_batch_size if result.best else None
    sizes = {size for size, count in counts.items() if count > 1 or size == best}
    for point in (each for each in batching if each.settings[name].max_batch_size in sizes):
        setting = point.settings[name]
        instances, size, preferred, delay = _cells(setting)
        label = f"{instances} inst., pref. {preferred}" + (f", max {size}" if len(sizes) > 1 else "")
        label += f", {describe_fields(setting.fields)}" if setting.fields else ""
        column = (setting.instances, setting.threads or 0, setting.max_batch_size, setting.preferred)
        cells[((setting.delay_us,), delay), (column, label)] = point
    return "delay" if len(result.trials[0].settings) == 1 else f"delay of {name}", cells


def _cell(result: Result, point: SweepPoint | None, name: str, least: float, most: float) -> HeatCell:
    if point is None or not (value := _FIGURES[name](point)):
        return HeatCell("", state="none")
    if point.overloaded and name in _LATENCIES:
        return HeatCell("overloaded", state="miss")
    heat = min(1.0, max(0.0, math.log(value / least) / math.log(max(2.0, most / least))))
    return HeatCell(figure(value), round(heat, 2), _state(result, point))


def _measured(points: Sequence[SweepPoint]) -> list[str]:
    return [name for name, read in _FIGURES.items() if any(read(point) is not None for point in points)]


def _text(point: SweepPoint, name: str) -> str:
    """The latency of an overloaded server says only how long the run was."""
    return "-" if point.overloaded and name in _LATENCIES else figure(_FIGURES[name](point))


def _cells(setting: Setting) -> list[str]:
    instances = (
        f"{setting.instances}\N{MULTIPLICATION SIGN}{setting.threads}t" if setting.threads else str(setting.instances)
    )
    if not setting.batching:
        return [instances, "off", "-", "-"]
    return [
        instances,
        str(setting.max_batch_size),
        describe_preferred(setting.preferred),
        describe_delay(setting.delay_us),
    ]


def _order(point: SweepPoint) -> list[object]:
    order = [
        (each.instances, each.threads or 0, each.batching, each.max_batch_size, each.preferred, each.delay_us)
        for each in point.settings.values()
    ]
    return [*order, [count or 0 for count in vars(point.limits).values()] if point.limits else []]


def _state(result: Result, point: SweepPoint) -> str:
    if result.best and point.trial == result.best.trial:
        return "best"
    return "miss" if point.overloaded or point.errors or point.meets_slo is False else "tie" if point.tied else ""


def _remark(result: Result, point: SweepPoint) -> str:
    trial, state = result.trials[point.trial - 1], _state(result, point)
    remarks = {
        state: state in ("best", "tie"),
        "yours": trial.origin is Origin.OWN,
        "overloaded": point.overloaded,
        f"{point.errors} failed": bool(point.errors),
        "misses the SLO": point.meets_slo is False and not (point.overloaded or point.errors),
        trial_state(trial).partition("\n")[0]: bool(trial.failure or trial.excluded),
    }
    return ", ".join(text for text, applies in remarks.items() if applies)


def _trials_table(result: Result) -> TextTable:
    """For a result without a sweep: the first release's, or one where nothing could meet the SLO."""
    rows = [
        [
            str(trial.candidate),
            *map(figure, (trial.max_rate_rps, trial.p95_ms, trial.mean_batch_size, trial.gpu_memory_mib)),
            trial_state(trial),
        ]
        for trial in result.trials
    ]
    headings = ["config", "requests/s", "p95 ms", "mean batch", "GPU MiB", ""]
    return TextTable(headings, rows, range(1, 5), result.best.trial - 1 if result.best else None)

"""A `perf` result as text, JSON and CSV."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from perf.commands import stream_output
from perf.figures import figure
from perf.hardware import describe_hardware
from perf.measurement import Measurement
from perf.percentiles import samples_needed
from perf.slo import Objective, Verdict
from repotool.files import write_atomically
from repotool.output.console import show, stdout
from repotool.output.formats import Format
from repotool.output.spreadsheet import to_csv
from repotool.units import counted

FORMAT_VERSION = 1
_SHOWN = ("p50", "p95", "p99")


@dataclass(frozen=True)
class Report:
    model: str
    target: dict[str, Any]
    inputs: str
    objectives: Sequence[Objective]
    outcome: Verdict
    held: Measurement | None
    runs: Sequence[Measurement]

    def write(self, output_format: Format, csv: Path | None) -> None:
        rows = to_csv([as_row(self.model, run) for run in self.runs])
        if output_format is Format.JSON:
            print(json.dumps(self._as_json(), indent=2))
        elif output_format is Format.CSV:
            print(rows, end="")
        else:
            self._show()
        if csv:
            write_atomically(csv, rows)

    def _as_json(self) -> dict[str, Any]:
        headline = self.held or self.runs[-1]
        return {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "target": self.target,
            "generator_hardware": asdict(describe_hardware()),
            "inputs": self.inputs,
            "slo": [asdict(objective) for objective in self.objectives],
            "verdict": self.outcome if self.objectives else None,
            "max_rate_rps": self.held and self.held.offered_rps,
            **asdict(headline),
            **stream_output.summary(headline),
            "runs": [asdict(run) for run in self.runs],
        }

    def _show(self) -> None:
        held = self.held
        stdout.print(f"{self.model} at {self.target['url']} over {self.target['protocol']}; inputs {self.inputs}")
        show(*as_text(self.model, held or self.runs[-1], self.runs))
        if self.objectives:
            rate = f" at {figure(held.offered_rps)} requests/s" if held and held.offered_rps else ""
            stdout.print(f"{' and '.join(map(str, self.objectives))}: {self.outcome}{rate}.", style="bold")


def as_row(model: str, run: Measurement) -> dict[str, object]:
    server, gpu = run.server.get(model), run.gpu
    low, high = run.interval_ms["p95"] or (None, None)
    return {
        "model": model,
        **{key: getattr(run, key) for key in ("offered_rps", "concurrency", "throughput_rps", "errors", "samples")},
        **{f"{name}_ms": value for name, value in run.latency_ms.items()},
        "p95_low_ms": low,
        "p95_high_ms": high,
        **{
            key: server and getattr(server, key)
            for key in ("mean_batch_size", "queue_ms", "input_ms", "compute_ms", "output_ms")
        },
        **{f"gpu_{key}": gpu and getattr(gpu, key) for key in ("memory_mib", "utilization", "power_watts")},
        **stream_output.columns(run),
        "generator_lag_p95_ms": run.generator.lag_p95_ms,
        "inconclusive": " ".join(run.inconclusive),
    }


def as_text(model: str, headline: Measurement, runs: Sequence[Measurement]) -> list[RenderableType]:
    details = Table.grid(padding=(0, 2))
    details.add_column(style="bold")
    details.add_column(overflow="fold")
    for label, text in _details(model, headline):
        details.add_row(label, Text(text))
    notes = [Text(f"{count:,} failed: {error}", style="red") for error, count in headline.error_messages.items()]
    notes += [Text(doubt, style="yellow") for doubt in headline.inconclusive]
    return [*([_runs_table(model, runs)] if len(runs) > 1 else []), details, *notes]


def _load(run: Measurement) -> str:
    return f"{run.concurrency} at once" if run.offered_rps is None else f"{figure(run.offered_rps)}/s"


def _runs_table(model: str, runs: Sequence[Measurement]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    last = stream_output.HEADINGS if runs[0].stream else ("batch",)
    for heading in ("offered", "answers/s", *(f"{name} ms" for name in _SHOWN), "errors", *last, ""):
        table.add_column(heading, justify="right")
    for run in runs:
        batch = run.server[model].mean_batch_size if model in run.server else None
        table.add_row(
            _load(run),
            figure(run.throughput_rps),
            *(figure(run.latency_ms[name]) for name in _SHOWN),
            str(run.errors),
            *(stream_output.cells(run.stream) if run.stream else [figure(batch)]),
            "overloaded" if run.overloaded else "",
        )
    return table


def _details(model: str, run: Measurement) -> Iterator[tuple[str, str]]:
    loop = "closed loop, which overstates what independent arrivals allow" if run.offered_rps is None else "open loop"
    yield "Offered", f"{_load(run)} for {run.duration_s:.3g} s ({loop})"
    yield "Throughput", f"{figure(run.throughput_rps)} requests/s, {run.errors:,} errors"
    if run.stream:
        yield from stream_output.details(run, run.stream)
    for name in () if run.stream else _SHOWN:
        bounds = run.interval_ms[name]
        range_text = f"95% interval {figure(bounds[0])} to {figure(bounds[1])}" if bounds else ""
        yield name, f"{figure(run.latency_ms[name], 'ms')} ({range_text or f'needs {samples_needed(name):,} samples'})"
    for name, side in sorted(run.server.items(), key=lambda item: item[0] != model):
        stages = {"queue": side.queue_ms, "input": side.input_ms, "compute": side.compute_ms, "output": side.output_ms}
        times = ", ".join(f"{stage} {figure(value)}" for stage, value in stages.items())
        yield "Server", f"{name}: batches of {figure(side.mean_batch_size)}; {times} ms"
    if gpu := run.gpu:
        use = "-" if gpu.utilization is None else f"{gpu.utilization:.0%}"
        yield (
            "GPU",
            f"{figure(gpu.memory_mib, 'MiB')} ({gpu.memory_source}), {use} busy, {figure(gpu.power_watts, 'W')}",
        )
    generator = run.generator
    lag = figure(generator.lag_p95_ms, "ms")
    processes = counted(generator.processes, "process")
    yield "Generator", f"{processes}, {generator.cpu_share:.0%} of a core, {lag} late at p95"

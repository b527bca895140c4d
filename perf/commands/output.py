"""A `perf` result as text, JSON and CSV."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from perf.figures import figure
from perf.hardware import describe_hardware
from perf.measurement import Latencies, Measurement, StreamFigures
from perf.percentiles import samples_needed
from perf.slo import Objective, SloVerdict
from repotool.files import write_atomically
from repotool.output.console import labelled, show, stdout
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
    outcome: SloVerdict
    held: Measurement | None
    runs: Sequence[Measurement]
    percentile: int | None = None  # One more to show.

    def write(self, output_format: Format, csv: Path | None) -> None:
        rows = to_csv([_as_row(self.model, run) for run in self.runs])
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
            **(_token_keys(headline.stream) if headline.stream else {}),
            "runs": [asdict(run) for run in self.runs],
        }

    def _show(self) -> None:
        held, headline = self.held, self.held or self.runs[-1]
        stdout.print(f"{self.model} at {self.target['url']} over {self.target['protocol']}; inputs {self.inputs}")
        if len(self.runs) > 1:
            show(_runs_table(self.model, self.runs))
        extra = [f"p{self.percentile}"] if self.percentile and f"p{self.percentile}" not in _SHOWN else []
        more = [(name, figure(headline.latency_ms.get(name), "ms")) for name in extra]
        show(labelled([*_details(self.model, headline), *more]))
        show(*(Text(f"{count:,} failed: {error}", style="red") for error, count in headline.error_messages.items()))
        show(*(Text(reason, style="yellow") for reason in headline.inconclusive))
        if self.objectives:
            rate = f" at {figure(held.offered_rps)} requests/s" if held and held.offered_rps else ""
            stdout.print(f"{' and '.join(map(str, self.objectives))}: {self.outcome}{rate}.", style="bold")


def _as_row(model: str, run: Measurement) -> dict[str, object]:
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
        **(_token_columns(run.stream) if run.stream else {}),
        "generator_lag_p95_ms": run.generator.lag_p95_ms,
        "inconclusive": " ".join(run.inconclusive),
    }


def _token_keys(stream: StreamFigures) -> dict[str, object]:
    """The keys that scripts want most, beside `latency_ms`."""
    rates = {"output_tokens_per_s": stream.output_tokens_per_s, "goodput_rps": stream.goodput_rps}
    return {"ttft_ms": stream.ttft.latency_ms, "itl_ms": stream.itl.latency_ms, **rates}


def _token_columns(stream: StreamFigures) -> dict[str, object]:
    counts = ("output_tokens_per_s", "goodput_rps", "mean_prompt_tokens", "mean_output_tokens")
    return {
        **{f"ttft_{name}_ms": value for name, value in stream.ttft.latency_ms.items()},
        **{f"itl_{name}_ms": value for name, value in stream.itl.latency_ms.items()},
        **{key: getattr(stream, key) for key in counts},
    }


def _load(run: Measurement) -> str:
    return f"{run.concurrency} at once" if run.offered_rps is None else f"{figure(run.offered_rps)}/s"


def _runs_table(model: str, runs: Sequence[Measurement]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    last = ("tokens/s", "TTFT p95", "ITL p95") if runs[0].stream else ("batch",)
    for heading in ("offered", "answers/s", *(f"{name} ms" for name in _SHOWN), "errors", *last, ""):
        table.add_column(heading, justify="right")
    for run in runs:
        if stream := run.stream:
            figures = [stream.output_tokens_per_s, stream.ttft.latency_ms["p95"], stream.itl.latency_ms["p95"]]
        else:
            figures = [run.server[model].mean_batch_size if model in run.server else None]
        table.add_row(
            _load(run),
            figure(run.throughput_rps),
            *(figure(run.latency_ms[name]) for name in _SHOWN),
            str(run.errors),
            *map(figure, figures),
            "overloaded" if run.overloaded else "",
        )
    return table


def _details(model: str, run: Measurement) -> Iterator[tuple[str, str]]:
    loop = "closed loop, which overstates what independent arrivals allow" if run.offered_rps is None else "open loop"
    yield "Offered", f"{_load(run)} for {run.duration_s:.3g} s ({loop})"
    yield "Throughput", f"{figure(run.throughput_rps)} requests/s, {run.errors:,} errors"
    if run.stream:
        yield from _token_details(run, run.stream)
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
        memory, power = figure(gpu.memory_mib, "MiB"), figure(gpu.power_watts, "W")
        yield "GPU", f"{memory} ({gpu.memory_source}), {use} busy, {power}"
    generator = run.generator
    lag = figure(generator.lag_p95_ms, "ms")
    processes = counted(generator.processes, "process")
    yield "Generator", f"{processes}, {generator.cpu_share:.0%} of a core, {lag} late at p95"


def _token_details(run: Measurement, stream: StreamFigures) -> Iterator[tuple[str, str]]:
    if stream.tokens_counted_by:
        prompts = f" and {stream.mean_prompt_tokens:,.0f} in a prompt" if stream.mean_prompt_tokens else ""
        lengths = f"on average {figure(stream.mean_output_tokens)} in an answer{prompts}"
        yield "Tokens", f"{figure(stream.output_tokens_per_s)}/s; {lengths}, counted by {stream.tokens_counted_by}"
    if stream.goodput_rps is not None:
        yield "Goodput", f"{figure(stream.goodput_rps)} requests/s met every limit"
    yield "First token", _percentiles(stream.ttft)
    yield "Inter-token", _percentiles(stream.itl)
    yield "Longest gap", _percentiles(stream.longest_gap)
    yield "Whole answer", _percentiles(run)


def _percentiles(latencies: Latencies) -> str:
    bounds = latencies.interval_ms["p95"]
    interval = f" (95% interval of p95: {figure(bounds[0])} to {figure(bounds[1])})" if bounds else ""
    return ", ".join(f"{name} {figure(latencies.latency_ms[name], 'ms')}" for name in _SHOWN) + interval

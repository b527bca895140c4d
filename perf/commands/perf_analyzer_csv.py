"""Runs as the CSV that perf_analyzer's `-f` writes. Its times are whole microseconds."""

from collections.abc import Sequence

from perf.commands.perf_analyzer import Translation
from perf.measurement import Measurement
from perf.streams.apis import OpenAiModel
from perf.workload import ModelInterface
from repotool.output.spreadsheet import to_csv

_STAGES = {
    "Queue": "queue_ms",
    "Compute Input": "input_ms",
    "Compute Infer": "compute_ms",
    "Compute Output": "output_ms",
}
_CACHE_STAGES = {"Cache Hit": "cache_hit_ms", "Cache Miss": "cache_miss_ms"}


def render_csv(
    runs: Sequence[Measurement],
    rates: Sequence[float],
    model: ModelInterface | OpenAiModel,
    rows: int,
    options: Translation,
) -> str:
    """`rates` are those that were asked for, which a whole number of requests can only come near."""
    table = []
    for run, rate in zip(runs, [*rates, *(run.rate for run in runs[len(rates) :])], strict=False):
        row: dict[str, object] = (
            {"Concurrency": run.concurrency} if runs[-1].concurrency else {"Request Rate": f"{rate:g}"}
        )
        row["Inferences/Second"] = run.throughput_rps * rows
        if isinstance(model, OpenAiModel) or model.decoupled:
            row["Response Throughput"] = None
        # Requests are encoded before the clock starts, and answers are not decoded while it runs.
        row |= {"Client Send": 0, **_server_columns(run, model), "Client Recv": 0}
        for percentile in sorted({50, 90, 95, 99, options.percentile or 50}):
            row[f"p{percentile} latency"] = _microseconds(run.latency_ms.get(f"p{percentile}"))
        table.append((run.throughput_rps, row | (_verbose_columns(run, options) if options.verbose_report else {})))
    return to_csv([row for _, row in sorted(table, key=lambda each: each[0])])


def _server_columns(run: Measurement, model: ModelInterface | OpenAiModel) -> dict[str, int | None]:
    if isinstance(model, OpenAiModel):
        return {}
    side, mean = run.server.get(model.name), run.latency_ms["mean"]
    stages = _STAGES | _CACHE_STAGES if model.cached else _STAGES
    times = {f"Server {title}": getattr(side, key, None) for title, key in stages.items()}
    outside = max(0.0, mean - sum(each or 0.0 for each in times.values())) if side and mean else None
    return {title: _microseconds(each) for title, each in {"Network+Server Send/Recv": outside, **times}.items()}


def _verbose_columns(run: Measurement, options: Translation) -> dict[str, object]:
    mean, gpu = _microseconds(run.latency_ms["mean"]), run.gpu
    columns: dict[str, object] = {} if options.percentile else {"Avg latency": mean}
    columns |= {"request/response": 0, "response wait": mean}
    figures = {
        "Avg GPU Utilization": gpu and gpu.utilization,
        "Avg GPU Power Usage": gpu and gpu.power_watts,
        "Max GPU Memory Usage": gpu and gpu.memory_mib and round(gpu.memory_mib * (1 << 20)),
        "Total GPU Memory": None,
    }
    if options.reports_gpu:
        columns |= {title: None if value is None else f"all:{value};" for title, value in figures.items()}
    return columns


def _microseconds(milliseconds: float | None) -> int | None:
    return None if milliseconds is None else int(milliseconds * 1e3)

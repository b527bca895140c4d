"""`repotool perf`: measure one model on a running server."""

import itertools
import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, TextColumn
from typer import Argument, Option

from perf.arrivals import Pattern, make_schedule, read_replay
from perf.capacity import find_highest_rate
from perf.clients import open_client
from perf.commands import options, output
from perf.commands.levels import parse_levels
from perf.endpoint import Tls, parse_endpoint
from perf.figures import figure
from perf.generator.driver import MAX_IN_FLIGHT
from perf.gpu_telemetry import probe_for
from perf.hardware import describe_hardware
from perf.measurement import Measurement
from perf.meter import Load, Meter, MeterOptions
from perf.slo import Objective, Verdict, parse_objectives, verdict
from perf.workload import InputChoice, build_workload, describe_model
from repotool.console import show, stderr, stdout
from repotool.errors import ExitStatus, RepotoolError
from repotool.files import write_atomically
from repotool.formats.onnx_indices import index_limits
from repotool.spreadsheet import to_csv
from repotool.tensors.synthetic import parse_shape_ranges
from repotool.units import parse_duration

_DEFAULT_DURATION_S = 10.0
_STATUS = {Verdict.MET: ExitStatus.OK, Verdict.MISSED: ExitStatus.FAILED, Verdict.INCONCLUSIVE: ExitStatus.INCONCLUSIVE}


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def perf(
    model: Annotated[str, Argument(help="The model's name on the server.")],
    url: Annotated[str | None, Option("--url", "-u", metavar="HOST:PORT", help="[default: localhost]")] = None,
    protocol: options.ProtocolOption = None,
    model_version: Annotated[str, Option(help="[default: the server's choice]")] = "",
    rate: Annotated[str | None, Option(help="Open loop: requests/s, a list, or START:END[:STEP].")] = None,
    concurrency: Annotated[str | None, Option(help="Closed loop: requests in flight, a list, or a range.")] = None,
    arrivals: Annotated[Pattern, Option(help="How an open loop's requests are spaced.")] = Pattern.POISSON,
    burst_size: Annotated[int, Option(min=1, help="Requests in each burst of --arrivals bursty.")] = 8,
    replay: Annotated[Path | None, Option(help="Arrival times, one on each line. --rate stretches them.")] = None,
    duration: Annotated[str | None, Option(help="Of each run, after its warm-up. [default: 10s]")] = None,
    warmup: Annotated[str | None, Option(help="[default: a tenth of the duration]")] = None,
    timeout: Annotated[str, Option(help="A run ends, and fails, once a request has waited this long.")] = "30s",
    slo_p50: options.SloP50 = None,
    slo_p95: options.SloP95 = None,
    slo_p99: options.SloP99 = None,
    shape: options.Shapes = None,
    input_data: options.InputData = None,
    model_file: Annotated[Path | None, Option(help="The ONNX file, so that synthetic ids span its tables.")] = None,
    batch_size: options.BatchSize = 1,
    sequences: Annotated[int, Option(min=1, max=MAX_IN_FLIGHT, help="Open at once, for a stateful model.")] = 16,
    sequence_length: Annotated[int, Option(min=1, max=10_000, help="Steps in a synthetic sequence.")] = 20,
    shared_memory: Annotated[bool, Option("--shared-memory", help="Pass tensors in system shared memory.")] = False,
    processes: Annotated[int | None, Option(min=1, max=256, help="That send load. [default: as needed]")] = None,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    metrics_url: options.MetricsUrl = None,
    seed: options.Seed = 0,
    output_format: Annotated[Format, Option("--format")] = Format.TEXT,
    csv: Annotated[Path | None, Option(help="Also write the runs to this file.")] = None,
) -> None:
    """Measure a model on a running KServe v2 server.

    Give --rate for independent arrivals, or --concurrency for a closed loop. With an SLO and neither, it searches for
    the highest rate that meets the SLO.
    """
    endpoint = parse_endpoint(url, protocol, header or [], Tls(tls_ca, tls_cert, tls_key))
    objectives = parse_objectives({"p50": slo_p50 or [], "p95": slo_p95 or [], "p99": slo_p99 or []}, [model])
    recorded = read_replay(replay) if replay else None
    seconds = parse_duration(duration, "--duration") if duration else recorded.duration if recorded else None
    template = Load(
        duration=_DEFAULT_DURATION_S if seconds is None else seconds,
        seed=seed,
        schedule=recorded or make_schedule(arrivals, burst_size),
        timeout=parse_duration(timeout, "--timeout"),
    )
    default_warmup = 0.0 if recorded else min(template.duration / 10, 2.0)
    template = replace(template, warmup=parse_duration(warmup, "--warmup") if warmup else default_warmup)
    loads = _loads(template, rate or (str(recorded.rate) if recorded else None), concurrency, bool(objectives))
    choice = InputChoice(input_data, parse_shape_ranges(shape or []), batch_size, sequence_length, seed)
    with closing(open_client(endpoint)) as client:
        server = client.server_metadata()
        interface = describe_model(client, model, model_version)
    workload = build_workload(interface, choice, index_limits(model_file) if model_file else {})

    columns = (TextColumn("Measuring"), BarColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        bar = progress.add_task("", total=1)
        probe = probe_for(endpoint, metrics_url)
        settings = MeterOptions(
            processes, sequences, shared_memory, probe, lambda done: progress.update(bar, completed=done)
        )
        with Meter(endpoint, [workload], settings) as meter:
            if loads:
                runs = [meter.measure(load) for load in loads]
                held = next((run for run in reversed(runs) if objectives and _met(run, objectives)), None)
            else:
                held, runs = find_highest_rate(
                    meter, objectives, template.schedule, template.duration, itertools.count(seed)
                )

    headline = held or runs[-1]
    outcome = _outcome(runs, objectives, searched=not loads, held=held is not None)
    rows = [output.as_row(model, run) for run in runs]
    if output_format is Format.JSON:
        about = {
            "model": model,
            "target": {"url": endpoint.address, "protocol": endpoint.protocol, "server": server},
            "generator_hardware": asdict(describe_hardware()),
            "inputs": workload.description,
            "slo": [asdict(objective) for objective in objectives],
            "verdict": outcome if objectives else None,
            "max_rate_rps": held and held.offered_rps,
        }
        print(json.dumps(output.as_json(about, headline, runs), indent=2))
    elif output_format is Format.CSV:
        print(to_csv(rows), end="")
    else:
        stdout.print(f"{model} at {endpoint.address} over {endpoint.protocol}; inputs {workload.description}")
        show(*output.as_text(model, headline, runs))
        if objectives:
            rate_text = f" at {figure(held.offered_rps)} requests/s" if held and held.offered_rps else ""
            stdout.print(f"{' and '.join(map(str, objectives))}: {outcome}{rate_text}.", style="bold")
    if csv:
        write_atomically(csv, to_csv(rows))
    raise typer.Exit(_STATUS[outcome])


def _loads(template: Load, rate: str | None, concurrency: str | None, has_slo: bool) -> list[Load]:
    """Empty where the rate is to be searched for."""
    if not (template.duration and template.timeout):
        raise RepotoolError("--duration and --timeout can't be zero.", "Give a time such as 10s.")
    if rate and concurrency:
        raise RepotoolError("A run has either a rate or a concurrency.", "Drop --concurrency, or --rate and --replay.")
    if rate:
        return [replace(template, rate=level) for level in parse_levels(rate, "--rate")]
    if has_slo and not concurrency:
        return []
    levels = parse_levels(concurrency or "1", "--concurrency")
    if any(level != int(level) or level > 10_000 for level in levels):
        raise RepotoolError(f"--concurrency {concurrency} is out of range.", "Use whole numbers up to 10,000.")
    return [replace(template, concurrency=int(level)) for level in levels]


def _met(run: Measurement, objectives: Sequence[Objective]) -> bool:
    return verdict(run, objectives) is Verdict.MET


def _outcome(runs: Sequence[Measurement], objectives: Sequence[Objective], searched: bool, held: bool) -> Verdict:
    if not objectives:
        return Verdict.MISSED if any(run.errors for run in runs) else Verdict.MET
    if held:
        return Verdict.MET
    considered = [run for run in runs if run.offered_rps] if searched else runs
    missed = all(verdict(run, objectives) is Verdict.MISSED for run in considered)
    return Verdict.MISSED if missed else Verdict.INCONCLUSIVE

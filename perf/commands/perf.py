"""`repotool perf`: measure one model on a running server."""

import itertools
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from perf.arrivals import Pattern, make_schedule
from perf.clients import open_client
from perf.clients.base import Json
from perf.commands import options
from perf.commands.loads import LoadFlags
from perf.commands.output import Report
from perf.commands.perf_analyzer import Command, Translation
from perf.commands.perf_analyzer_csv import render_csv
from perf.commands.prompt_options import parse_prompt_choice, refuse_flags
from perf.endpoint import Endpoint, Protocol, Tls, parse_endpoint
from perf.generator.driver import MAX_IN_FLIGHT
from perf.gpu_telemetry import probe_for
from perf.measurement import Measurement
from perf.members import examples_on_server
from perf.meter import Load, Meter, MeterOptions
from perf.rate_search import find_highest_rate
from perf.slo import Metric, Objective, SloVerdict, parse_objectives, verdict
from perf.streams.apis import OpenAiModel
from perf.streams.meter import StreamMeter
from perf.workload import InputChoice, ModelInterface, build_workload, describe_model
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import ExitStatus
from repotool.files import refuse_input, write_atomically
from repotool.formats.onnx_indices import index_limits
from repotool.llm.requests import generates_text
from repotool.output.formats import FORMAT_OPTION, Format
from repotool.output.progress import show_progress
from repotool.repository.discovery import refuse_repository_file

_FIRST_REQUEST_S = 10.0  # A model may set itself up on its first request, whatever the timeout for the rest.
_SEARCH_IN_RUNS = 6
_STATUS = {
    SloVerdict.MET: ExitStatus.OK,
    SloVerdict.MISSED: ExitStatus.FAILED,
    SloVerdict.INCONCLUSIVE: ExitStatus.INCONCLUSIVE,
}


class Api(StrEnum):
    HTTP = "http"
    GRPC = "grpc"
    OPENAI = "openai"
    OPENAI_COMPLETIONS = "openai-completions"


def _load(help: str, metavar: str | None = None, **bounds: Any) -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Shaping the load", **bounds)


def _input(help: str, *flags: str, **bounds: Any) -> Any:
    return Option(*flags, help=help, rich_help_panel=options.INPUTS, **bounds)


def perf(
    context: typer.Context,
    model: Annotated[str, Argument(help="The model's name on the server.")],
    url: Annotated[str | None, Option("--url", "-u", metavar="HOST:PORT", help="[default: localhost]")] = None,
    rate: Annotated[str | None, Option(help="Open loop: requests/s, a list, or START:END[:STEP].")] = None,
    concurrency: Annotated[str | None, Option(help="Closed loop: requests in flight, a list, or a range.")] = None,
    slo_p95: options.SloP95 = None,
    duration: Annotated[str | None, Option(help="Of a run, after its warm-up. [default: 10s; for tokens 30s]")] = None,
    output_format: Annotated[Literal[Format.TEXT, Format.JSON, Format.CSV], FORMAT_OPTION] = Format.TEXT,
    csv: Annotated[Path | None, Option(help="Also write the runs to this file.")] = None,
    shape: options.Shapes = None,
    input_data: Annotated[
        list[str] | None,
        _input("Real inputs, from files or a folder. [default: synthetic]", metavar="PATH|zero|random"),
    ] = None,
    batch_size: options.BatchSize = 1,
    model_file: Annotated[Path | None, _input("The ONNX file, so that synthetic ids span its tables.")] = None,
    sequences: Annotated[int, _input("Open at once, for a stateful model.", min=1, max=MAX_IN_FLIGHT)] = 16,
    sequence_length: Annotated[int, _input("Steps in a synthetic sequence.", min=1, max=10_000)] = 20,
    shared_memory: Annotated[bool, _input("Pass tensors in system shared memory.", "--shared-memory")] = False,
    arrivals: Annotated[Pattern, _load("How an open loop's requests are spaced.")] = Pattern.POISSON,
    burst_size: Annotated[int, _load("Requests in each burst of --arrivals bursty.", min=1)] = 8,
    replay: Annotated[Path | None, _load("Arrival times, one on each line. --rate stretches them.")] = None,
    warmup: Annotated[str | None, _load("[default: a tenth of the duration]")] = None,
    timeout: Annotated[str | None, _load("The longest wait for an answer. [default: 30s; for tokens 5min]")] = None,
    processes: Annotated[int | None, _load("That send load. [default: as needed]", min=1, max=256)] = None,
    slo_p50: options.SloP50 = None,
    slo_p99: options.SloP99 = None,
    protocol: Annotated[
        Api | None,
        Option("--protocol", "-i", help="[default: http]", case_sensitive=False, rich_help_panel=options.SERVER),
    ] = None,
    model_version: Annotated[str, Option(help="[default: the server's choice]", rich_help_panel=options.SERVER)] = "",
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    metrics_url: options.MetricsUrl = None,
    slo_ttft_p95: options.SloTtftP95 = None,
    slo_ttft_p99: options.SloTtftP99 = None,
    slo_itl_p95: options.SloItlP95 = None,
    slo_itl_p99: options.SloItlP99 = None,
    prompt_tokens: options.PromptTokens = None,
    output_tokens: options.OutputTokens = None,
    tokenizer: options.TokenizerOption = None,
    extra: options.Extra = None,
    seed: options.Seed = 0,
) -> None:
    """Measure a model on a running KServe v2 server, or a language model on an OpenAI-compatible one.

    Give --rate for independent arrivals, or --concurrency for a closed loop. With an SLO and neither, it searches for
    the highest rate that meets the SLO. A model that generates text is measured token by token. perf_analyzer's options
    work too.

    \b
    Examples:
      repotool perf ranker --url localhost:8000 --rate 500 --duration 30s
      repotool perf ranker --url localhost:8001 --protocol grpc --slo-p95 50ms
      repotool perf -m ranker --concurrency-range 1:8 -f latency.csv
    """
    theirs: Translation = context.obj
    wire = None if protocol is None else Protocol.GRPC if protocol is Api.GRPC else Protocol.HTTP
    endpoint = parse_endpoint(url, wire, header or [], Tls(tls_ca, tls_cert, tls_key))
    endpoint = replace(endpoint, tls=endpoint.tls or Tls()) if theirs.tls else endpoint
    limits = {"p50": slo_p50, "p95": slo_p95, "p99": slo_p99, "ttft-p95": slo_ttft_p95, "ttft-p99": slo_ttft_p99}
    limits |= {"itl-p95": slo_itl_p95, "itl-p99": slo_itl_p99}
    objectives = parse_objectives({key: texts or [] for key, texts in limits.items()}, [model])
    flags = LoadFlags(
        rate,
        concurrency,
        make_schedule(arrivals, burst_size),
        replay,
        duration,
        warmup,
        timeout,
        seed,
        theirs.intervals,
    )
    plans = {streams: flags.loads(bool(objectives), streams) for streams in (False, True)}  # Refused before connecting.
    inputs = InputChoice(None, parse_shape_ranges(shape or []), batch_size, sequence_length, seed)
    inputs = replace(inputs.with_sources(input_data or []), text=theirs.text, text_length=theirs.text_length)
    prompts = parse_prompt_choice(inputs.path, prompt_tokens, output_tokens, tokenizer, extra, seed)
    for flag, path in (("--csv", csv), ("-f", theirs.report)):
        refuse_input(path, [*inputs.paths, replay, theirs.intervals, model_file], f"Give another {flag}.")
        refuse_repository_file(path)
    server, subject = _describe(endpoint, protocol, model, model_version)

    with show_progress(log=False) as progress:
        on_tick = partial(progress.update, "Measuring", total=1)
        settings = MeterOptions(processes, sequences, shared_memory, probe_for(endpoint, metrics_url), on_tick)
        settings = replace(settings, percentile=theirs.percentile)
        if timeout:
            settings = replace(settings, trial_timeout=max(plans[False][0].timeout, _FIRST_REQUEST_S))
        if isinstance(subject, OpenAiModel) or generates_text(
            [spec.name for spec in subject.inputs], subject.decoupled
        ):
            tensor_flags = {"--shape": shape, "--batch-size": batch_size > 1, "--shared-memory": shared_memory}
            tensor_flags |= {"--input-data zero": inputs.zeros, "A second --input-data": bool(inputs.more_paths)}
            tensor_flags |= {"--string-data": theirs.text is not None, "--string-length": bool(theirs.text_length)}
            refuse_flags({**tensor_flags, "--model-file": model_file}, f"{model!r} generates text")
            with StreamMeter(endpoint, subject, prompts, objectives, settings) as stream_meter:
                held, runs = _measure(stream_meter, *plans[True], objectives, theirs)
            description = stream_meter.prompts.description
        else:
            token_flags = {"--prompt-tokens": prompt_tokens, "--output-tokens": output_tokens, "--tokenizer": tokenizer}
            token_limit = any(each.metric is not Metric.LATENCY for each in objectives)
            reason = f"{model!r} is no language model, which would take 'text_input'"
            refuse_flags({**token_flags, "--extra": extra, "A limit on tokens": token_limit}, reason)
            with closing(open_client(endpoint)) as client:
                tables = index_limits(model_file) if model_file else {}
                workload = build_workload(subject, inputs, tables, partial(examples_on_server, client, model))
            with Meter(endpoint, [workload], settings) as meter:
                held, runs = _measure(meter, *plans[False], objectives, theirs)
            description = workload.description

    outcome = _outcome(runs, objectives, searched=not plans[False][1], held=held is not None)
    target = {"url": endpoint.address, "protocol": protocol or endpoint.protocol, "server": server}
    Report(model, target, description, objectives, outcome, held, runs, theirs.percentile).write(output_format, csv)
    if theirs.report:
        rates = [load.rate for load in plans[False][1] if load.rate]
        write_atomically(theirs.report, render_csv(runs, rates, subject, batch_size, theirs))
    raise typer.Exit(_STATUS[outcome])


vars(perf)["parser"] = Command  # The root command looks for it there.


def _describe(
    endpoint: Endpoint, api: Api | None, model: str, version: str
) -> tuple[Json | None, ModelInterface | OpenAiModel]:
    path = endpoint.path_prefix
    if api in (Api.OPENAI, Api.OPENAI_COMPLETIONS) or (api is None and path.endswith(("/v1", "/completions"))):
        is_plain = path.endswith("/completions") and not path.endswith("/chat/completions")
        return None, OpenAiModel(model, chat=not (is_plain or api is Api.OPENAI_COMPLETIONS))
    with closing(open_client(endpoint)) as client:
        return client.server_metadata(), describe_model(client, model, version)


def _measure(
    meter: Meter | StreamMeter,
    template: Load,
    loads: Sequence[Load],
    objectives: Sequence[Objective],
    theirs: Translation,
) -> tuple[Measurement | None, list[Measurement]]:
    """The run with the highest load that met the objectives, if any did, and all the runs."""
    seeds = itertools.count(template.seed)
    if loads:
        runs = []
        for load in loads:
            runs.append(_measure_enough(meter, load, theirs.least_requests))
            latency = runs[-1].latency_ms.get(f"p{theirs.percentile}" if theirs.percentile else "mean")
            if (latency or math.inf) > theirs.threshold_ms:
                break
        met = (run for run in reversed(runs) if objectives and verdict(run, objectives) is SloVerdict.MET)
        return next(met, None), runs
    # For streams the duration is that of the whole search. For tensors it is that of the confirming run.
    budget = template.duration if isinstance(meter, StreamMeter) else _SEARCH_IN_RUNS * template.duration
    return find_highest_rate(meter.measure, objectives, template, budget, seeds)


def _measure_enough(meter: Meter | StreamMeter, load: Load, requests: int) -> Measurement:
    run = meter.measure(load)
    while run.samples < requests and not run.errors:
        load = replace(load, duration=load.duration * (1.1 * requests / run.samples if run.samples else 2))
        run = meter.measure(load)
    return run


def _outcome(runs: Sequence[Measurement], objectives: Sequence[Objective], searched: bool, held: bool) -> SloVerdict:
    if not objectives:
        return SloVerdict.MISSED if any(run.errors for run in runs) else SloVerdict.MET
    if held:
        return SloVerdict.MET
    considered = [run for run in runs if run.offered_rps] if searched else runs
    missed = all(verdict(run, objectives) is SloVerdict.MISSED for run in considered)
    return SloVerdict.MISSED if missed else SloVerdict.INCONCLUSIVE

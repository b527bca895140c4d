"""`repotool analyze`: sweep configs, and find the one with the highest rate within an SLO."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
import typer
from typer import Argument, Option

from analyzer.analysis import run_analysis, run_variant
from analyzer.commands import analyze_options as reading
from analyzer.commands.analyze_apply import apply_result
from analyzer.commands.analyze_job import Job
from analyzer.commands.analyze_subjects import check_use, choose_out, is_of_tokens, open_subjects
from analyzer.commands.model_analyzer.jobs import read_jobs
from analyzer.commands.progress import showing_progress
from analyzer.experiment import Experiment
from analyzer.reports.folder import BEST_FOLDER, REPORT_FILE, claim_folder, variant_log, write_folder
from analyzer.reports.terminal import render_terminal
from analyzer.result import RESULTS_FOLDER, Outcome, Result
from analyzer.targets.choice import parse_target
from analyzer.tuning.budget import Budget
from analyzer.tuning.constants import BUILDS_BUDGET_S, DEFAULT_BUDGET_S, MOST_TUNED_BUILDS, STREAM_BUDGET_S
from perf.commands import options
from perf.endpoint import Tls
from perf.figures import figure
from repotool.cloud import local_repository, refuse_url
from repotool.errors import ExitStatus, RepotoolError
from repotool.gpus import Device
from repotool.output.console import show, stderr, stdout
from repotool.settings import read_settings

_WORST_FIRST = (ExitStatus.COULD_NOT_RUN, ExitStatus.FAILED, ExitStatus.INCONCLUSIVE, ExitStatus.OK)
_STATUS = {
    Outcome.CONFIRMED: ExitStatus.OK,
    Outcome.NOT_MET: ExitStatus.FAILED,
    Outcome.UNCONFIRMED: ExitStatus.INCONCLUSIVE,
}
_AUTO = "auto"
_SWEEP, _SEVERAL = "What to sweep", "Several models"


def _option(group: str, metavar: str | None, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=group)


def analyze(
    context: typer.Context,
    source: Annotated[
        str | None, Argument(metavar="REPO_OR_MODEL_FILE", help="A repository, a model's folder or its file.")
    ] = None,
    slo_p95: options.SloP95 = None,
    rate: Annotated[
        float | None, Option(help="Sweep at these requests/s. With an SLO, find the cheapest config.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="The model to tune. Several share the device and the traffic.")
    ] = None,
    apply: Annotated[bool, Option("--apply", help="Write the winner into your config, keeping comments.")] = False,
    budget: Annotated[
        str | None, Option(metavar="DURATION", help="[default: 2min; --variant auto 8min; tokens 10min; a grid none]")
    ] = None,
    out: Annotated[Path | None, Option(help=f"For the results. [default: {RESULTS_FOLDER}/MODEL]")] = None,
    file: Annotated[
        Path | None, Option("--config-file", "-f", help="Model Analyzer's YAML. Flags override it.")
    ] = None,
    shape: options.Shapes = None,
    input_data: Annotated[list[str] | None, _option(options.INPUTS, "[NAME=]FILE", "Real inputs, as for perf.")] = None,
    batch_size: Annotated[
        int | None,
        Option("--batch-size", "-b", min=1, help="Rows in each request. [default: 1]", rich_help_panel=options.INPUTS),
    ] = None,
    queue_delays: Annotated[str | None, _option(_SWEEP, "0,2ms", "Try only these queue delays.")] = None,
    preferred_sizes: Annotated[
        list[str] | None, _option(_SWEEP, "4,8|none", "Try only this list of preferred sizes. Repeat it for others.")
    ] = None,
    instances: Annotated[str | None, _option(_SWEEP, "1,2", "Try only these instance counts.")] = None,
    max_batch_sizes: Annotated[str | None, _option(_SWEEP, "8,32", "Try only these maximum batches.")] = None,
    threads: Annotated[str | None, _option(_SWEEP, "1,4", "Try only these threads for each CPU instance.")] = None,
    sweep: Annotated[
        list[str] | None, _option(_SWEEP, "[NAME:]FIELD=A,B", "Measure these values of any config field. Repeat it.")
    ] = None,
    search: Annotated[
        Literal["guided", "exhaustive"] | None, _option(_SWEEP, None, "Exhaustive measures the whole grid.")
    ] = None,
    slo_p50: options.SloP50 = None,
    slo_p99: options.SloP99 = None,
    headroom: Annotated[
        str | None, _option(options.LIMITS, "PERCENT", "How far under the limit the rate stays. [default: 10%]")
    ] = None,
    max_gpu_memory: Annotated[
        str | None, _option(options.LIMITS, "SIZE", "Rule out configs that use more of a card.")
    ] = None,
    target: Annotated[
        str | None, _option(options.SERVER, "embedded|triton|URL", "The server to measure. [default: embedded]")
    ] = None,
    protocol: options.ProtocolOption = None,
    device: Annotated[
        Device | None, _option(options.SERVER, None, "cpu runs a KIND_GPU repository without a GPU.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace your files under --out, and use CPU figures for a GPU config.")
    ] = False,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    metrics_url: options.MetricsUrl = None,
    share: Annotated[list[str] | None, _option(_SEVERAL, "NAME=WEIGHT", "A model's share of the traffic.")] = None,
    variant: Annotated[
        list[str] | None,
        Option(metavar="auto|NAME|FILE", help="Another build, to tune and compare. auto makes INT8 and others."),
    ] = None,
    slo_ttft_p95: options.SloTtftP95 = None,
    slo_ttft_p99: options.SloTtftP99 = None,
    slo_itl_p95: options.SloItlP95 = None,
    slo_itl_p99: options.SloItlP99 = None,
    prompt_tokens: options.PromptTokens = None,
    output_tokens: options.OutputTokens = None,
    tokenizer: options.TokenizerOption = None,
    extra: options.Extra = None,
    max_sequences: Annotated[
        str | None, _option(options.TOKENS, "16,64", "Try only these limits on sequences.")
    ] = None,
    max_batched_tokens: Annotated[
        str | None, _option(options.TOKENS, "512,2048", "Try only these limits on a step's tokens.")
    ] = None,
    seed: options.Seed = 0,
    storage: Annotated[
        str | None, _option(options.REPEATING, "URL", "A PostgreSQL database, to share the study.")
    ] = None,
) -> None:
    """Sweep queue delays, preferred sizes and instances, and find the highest rate that holds an SLO.

    With only --rate it finds the lowest p95, and with neither the highest throughput. An interrupted run resumes when
    the command is repeated.

    \b
    Examples:
      repotool analyze model.onnx --slo-p95 50ms
      repotool analyze models --slo-p95 100ms --input-data pairs.csv --variant auto --apply
      repotool analyze models --model ranker --rate 150 --queue-delays 0,5ms --instances 1,2
      repotool analyze -f search.yaml
    """
    started = time.monotonic() - (time.time() - psutil.Process().create_time())  # The budget covers our own start.
    settings = {
        "slo_p50": slo_p50,
        "slo_p95": slo_p95,
        "slo_p99": slo_p99,
        "headroom": headroom,
        "max_gpu_memory": max_gpu_memory,
        "budget": budget,
        "shapes": shape,
        "input_data": input_data,
        "instances": instances,
        "threads": threads,
        "max_batch_sizes": max_batch_sizes,
        "queue_delays": queue_delays,
        "preferred_sizes": preferred_sizes,
        "slo_ttft_p95": slo_ttft_p95,
        "slo_ttft_p99": slo_ttft_p99,
        "slo_itl_p95": slo_itl_p95,
        "slo_itl_p99": slo_itl_p99,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "tokenizer": tokenizer,
        "extra": extra,
        "max_sequences": max_sequences,
        "max_batched_tokens": max_batched_tokens,
    }
    typed = Job(
        source=source,
        models=model or [],
        settings={key: value for key, value in settings.items() if value},
        rate=rate,
        rows=batch_size,
        search=search,
        sweeps=sweep or [],
        shares=share or [],
        variants=variant or [],
        target=target,
        protocol=protocol,
        device=device,
        headers=header or [],
        tls=Tls(tls_ca, tls_cert, tls_key),
        metrics_url=metrics_url,
        out=out,
        apply=apply,
        force=force,
        seed=seed,
        storage=storage,
    )
    jobs, notes = read_jobs(file, typed) if file else ([typed], [])
    for note in notes:
        stderr.print(f"note: {note}")
    statuses = set()
    for number, job in enumerate(jobs, 1):
        if jobs[1:]:
            stderr.print(f"Analysis {number} of {len(jobs)}: {Path('+'.join(job.models), job.subfolder)}")
        try:
            statuses.add(_analyze(job, reading.typed_command(context), started))
        except RepotoolError as error:
            if not jobs[1:]:
                raise
            stderr.print(f"error: {error}")  # The others may still run, and nobody watches a long file to its end.
            statuses.add(ExitStatus.COULD_NOT_RUN)
        started = time.monotonic()
    raise typer.Exit(min(statuses, key=_WORST_FIRST.index))


def _analyze(job: Job, command: str, started: float) -> ExitStatus:
    if job.source is None:
        raise RepotoolError("There is nothing to analyze.", "Give a repository or a model's file, or -f FILE.")
    choice = parse_target(
        job.target or "embedded", job.protocol, job.device or Device.AUTO, job.headers, job.tls, job.metrics_url
    )
    if job.apply:
        refuse_url(job.source, "--apply")
    with (
        local_repository(job.source, models=[] if job.variants else job.models) as path,
        tempfile.TemporaryDirectory(prefix="repotool-") as scratch,
    ):
        makes_builds = _AUTO in job.variants
        if makes_builds and job.variants[1:]:
            raise RepotoolError("--variant auto makes its own builds.", "Compare yours in another analysis.")
        subjects = open_subjects(path, job.models, [] if makes_builds else job.variants, Path(scratch))
        check_use(subjects, choice.on_cpu and not job.force, job.apply, job.rate)
        tensor_flags = {"--batch-size": (job.rows or 1) > 1, "--sweep": job.sweeps}
        of_tokens = is_of_tokens(
            subjects, tensor_flags | {"model_config_parameters": any(map(any, job.choices.values()))}
        )
        settings = read_settings(subjects[0].entries[0].folder.parent, "analyze", **job.settings)
        settings, out = reading.for_kind(settings, of_tokens), choose_out(job.out, path, subjects[0]) / job.subfolder
        experiments: list[Experiment] = []
        for subject in subjects:
            question = reading.read_question(settings, [entry.name for entry in subject.entries], job.shares, job.rate)
            load = (
                reading.read_stream_options(settings, subject.entries[0].name, job.seed)
                if of_tokens
                else reading.read_tensor_options(settings, subject, job)
            )
            chosen = reading.read_search_options(settings, load, question, subject, job)
            default_s = STREAM_BUDGET_S if of_tokens else BUILDS_BUDGET_S if makes_builds else DEFAULT_BUDGET_S
            whole = Budget.from_settings(settings, default_s, started, is_grid=chosen.exhaustive or chosen.only_given)
            log = variant_log(len(experiments)) if experiments else "server.log"
            experiments.append(
                Experiment(subject, question, choice, load, chosen, whole, out, job.storage, command, log)
            )
        if not job.force:
            models = [model.name for subject in subjects for model in subject.models]
            logs = [] if choice.endpoint else [each.log_name for each in experiments]
            logs += map(variant_log, range(1, MOST_TUNED_BUILDS + 1) if makes_builds else ())
            claim_folder(out, models, logs, of_tokens=of_tokens, has_study=job.storage is None)
        if makes_builds:
            from analyzer.commands.analyze_builds import analyze_builds  # It loads the quantizer and the server.

            is_timed = bool(settings.get("budget"))
            result = analyze_builds(
                experiments[0], Path(scratch, "builds"), is_timed=is_timed, apply=job.apply, force=job.force
            )
        else:
            result = _run(experiments, job.force, job.apply)
    if result.best:
        files = (Path(place).name for place in result.best.configs[next(iter(result.question.shares))].files)
        stdout.print(
            f"{'Best config' if result.was_tuned else 'Config'}: {out / BEST_FOLDER / next(files, 'config.pbtxt')}"
        )
    stdout.print(f"Report: {(out / REPORT_FILE).resolve()}")
    answered = result.best.max_rate_rps * (job.rows or 1) if result.best else math.inf
    if job.least_throughput and round(answered / job.least_throughput, 2) < 1:
        stdout.print(f"{figure(answered)} inferences/s are under the file's minimum of {job.least_throughput:g}.")
        return ExitStatus.FAILED
    return _STATUS[result.outcome]


def _run(experiments: Sequence[Experiment], force: bool, apply: bool) -> Result:
    """The model, and then its variants. The folder is written after each, so that none can lose another's work."""
    first, *variants = experiments
    whole = first.budget
    with showing_progress(whole) as observer:
        result = run_analysis(replace(first, budget=whole.share(len(experiments), is_first=True)), observer).result
        write_folder(result, first.out, force)
        for index, variant in enumerate(variants):
            share = whole.share(len(variants) - index, is_first=False)
            tuned = run_variant(replace(variant, budget=share), observer, result).result
            result = replace(result, variants=[*result.variants, tuned])
            write_folder(result, first.out, force)
    show(*render_terminal(result), "")
    for experiment, each in zip(experiments, (result, *result.variants), strict=True) if apply else ():
        apply_result(each, experiment.subject.models)
    return result

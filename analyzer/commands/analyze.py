"""`repotool analyze`: find the config with the highest rate within an SLO."""

import tempfile
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import psutil
import typer
from typer import Argument, Option

from analyzer.analysis import Experiment, run_analysis
from analyzer.apply import apply_best
from analyzer.commands.analyze_options import Options
from analyzer.commands.analyze_subjects import check_use, choose_out, is_of_tokens, open_subjects
from analyzer.commands.progress import showing_progress
from analyzer.llm import analysis as language
from analyzer.reports.folder import BEST_FOLDER, REPORT_FILE, write_folder
from analyzer.reports.terminal import render_terminal
from analyzer.result import RESULTS_FOLDER, Outcome, Result
from analyzer.search.budget import DEFAULT_BUDGET_S, Budget
from analyzer.subject import Subject
from analyzer.targets.choice import parse_target
from perf.commands import options
from perf.endpoint import Tls
from repotool.cloud import local_repository, refuse_url
from repotool.errors import ExitStatus
from repotool.gpus import Device
from repotool.output.console import show, stdout

_STATUS = {
    Outcome.CONFIRMED: ExitStatus.OK,
    Outcome.NOT_MET: ExitStatus.FAILED,
    Outcome.UNCONFIRMED: ExitStatus.INCONCLUSIVE,
}


class Search(StrEnum):
    GUIDED = "guided"
    EXHAUSTIVE = "exhaustive"


def analyze(
    source: Annotated[str, Argument(metavar="REPO_OR_MODEL_FILE", help="A repository, a model's folder or its file.")],
    model: Annotated[
        list[str] | None, Option(help="The model to tune. Several share the device and the traffic.")
    ] = None,
    slo_p50: options.SloP50 = None,
    slo_p95: options.SloP95 = None,
    slo_p99: options.SloP99 = None,
    slo_ttft_p95: options.SloTtftP95 = None,
    slo_ttft_p99: options.SloTtftP99 = None,
    slo_itl_p95: options.SloItlP95 = None,
    slo_itl_p99: options.SloItlP99 = None,
    rate: Annotated[float | None, Option(help="Find the cheapest config that carries these requests/s.")] = None,
    max_gpu_memory: Annotated[str | None, Option(metavar="SIZE", help="Rule out configs that use more.")] = None,
    share: Annotated[list[str] | None, Option(metavar="NAME=WEIGHT", help="A model's share of the traffic.")] = None,
    variant: Annotated[list[str] | None, Option(help="Another build of the model, to tune and compare.")] = None,
    shape: options.Shapes = None,
    input_data: Annotated[list[str] | None, Option(metavar="[NAME=]FILE", help="Real inputs, as for perf.")] = None,
    batch_size: options.BatchSize = 1,
    instances: Annotated[str | None, Option(metavar="1,2", help="Try only these instance counts.")] = None,
    threads: Annotated[str | None, Option(metavar="1,4", help="Try only these threads per CPU instance.")] = None,
    max_batch_sizes: Annotated[str | None, Option(metavar="8,32", help="Try only these maximum batches.")] = None,
    queue_delays: Annotated[str | None, Option(metavar="0,2ms", help="Try only these queue delays.")] = None,
    preferred_sizes: Annotated[
        list[str] | None, Option(metavar="4,8|none", help="Try this list of preferred sizes. Repeat it for others.")
    ] = None,
    prompt_tokens: options.PromptTokens = None,
    output_tokens: options.OutputTokens = None,
    tokenizer: options.TokenizerOption = None,
    extra: options.Extra = None,
    max_sequences: Annotated[str | None, Option(metavar="16,64", help="Try these limits on its sequences.")] = None,
    max_batched_tokens: Annotated[
        str | None, Option(metavar="512,2048", help="Try these limits on the tokens in one of its steps.")
    ] = None,
    search: Annotated[Search, Option(help="Exhaustive measures the whole grid.")] = Search.GUIDED,
    budget: Annotated[
        str | None, Option(metavar="DURATION", help="[default: 2min; for tokens 10min; none if exhaustive]")
    ] = None,
    target: Annotated[str, Option(metavar="embedded|triton|URL", help="The server to measure.")] = "embedded",
    protocol: options.ProtocolOption = None,
    device: Annotated[Device, Option(help="cpu runs a KIND_GPU repository without a GPU.")] = Device.AUTO,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    metrics_url: options.MetricsUrl = None,
    storage: Annotated[str | None, Option(metavar="URL", help="A PostgreSQL database, to share the study.")] = None,
    seed: options.Seed = 0,
    out: Annotated[Path | None, Option(help=f"For the results. [default: {RESULTS_FOLDER}/MODEL]")] = None,
    apply: Annotated[bool, Option("--apply", help="Write the winner into your config, keeping comments.")] = False,
    force: Annotated[bool, Option("--force", help="Use figures from --device cpu for a GPU config.")] = False,
) -> None:
    """Find the config that holds the highest rate of independent arrivals within an SLO.

    With no SLO, it finds the highest throughput. An interrupted run resumes when the command is repeated.
    For a language model, give --slo-ttft-p95 and --slo-itl-p95; the engine's limits are what is tuned.
    """
    started = time.monotonic() - (time.time() - psutil.Process().create_time())  # The budget covers our own start.
    choice = parse_target(
        target, protocol, device is Device.CPU, header or [], Tls(tls_ca, tls_cert, tls_key), metrics_url
    )
    flags = {
        "slo_p50": slo_p50,
        "slo_p95": slo_p95,
        "slo_p99": slo_p99,
        "max_gpu_memory": max_gpu_memory,
        "instances": instances,
        "threads": threads,
        "max_batch_sizes": max_batch_sizes,
        "budget": budget,
        "queue_delays": queue_delays,
        "preferred_sizes": preferred_sizes,
        "shapes": shape,
        "input_data": input_data,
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
    if apply:
        refuse_url(source, "--apply")
    with (
        local_repository(source, models=[] if variant else model or []) as path,
        tempfile.TemporaryDirectory(prefix="repotool-") as scratch,
    ):
        subjects = open_subjects(path, model or [], variant or [], Path(scratch))
        check_use(subjects, choice.on_cpu and not force, apply, rate)
        of_tokens = is_of_tokens(subjects, {"--storage": storage, "--batch-size": batch_size > 1})
        chosen = Options.read(flags, subjects[0].entries[0].folder.parent, of_tokens)
        out = choose_out(out, path, subjects[0])
        seconds, exhaustive = chosen.budget_seconds(), search is Search.EXHAUSTIVE
        default_seconds = language.DEFAULT_BUDGET_S if of_tokens else DEFAULT_BUDGET_S
        whole = Budget(seconds or default_seconds, limited=bool(seconds) or not exhaustive, started=started)
        results: list[Result] = []
        with showing_progress(whole) as observer:
            for subject in subjects:
                question = chosen.question([entry.name for entry in subject.entries], share or [], rate)
                part = whole.part(len(subjects) - len(results), is_first=not results)
                if of_tokens:
                    asked = chosen.prompts(seed), chosen.limit_choices()
                    of_language = language.LanguageExperiment(subject, question, choice, *asked, part, out)
                    results.append(language.run_language_analysis(of_language, observer))
                    continue
                inputs = chosen.inputs(subject.entries, batch_size, seed)
                experiment = Experiment(
                    subject, question, choice, inputs, chosen.narrowing(), exhaustive, part, out, storage, seed
                )
                results.append(run_analysis(experiment, observer))
    result = replace(results[0], variants=results[1:])
    write_folder(result, out)
    show(*render_terminal(result), "")
    for subject, each in zip(subjects, results, strict=True) if apply else ():
        _apply(subject, each)
    if result.best:
        files = (Path(place).name for place in result.best.configs[next(iter(result.question.shares))].files)
        stdout.print(f"Best config: {out / BEST_FOLDER / next(files, 'config.pbtxt')}")
    stdout.print(f"Report: {(out / REPORT_FILE).resolve()}")
    raise typer.Exit(_STATUS[result.outcome])


def _apply(subject: Subject, result: Result) -> None:
    if result.best is None or result.outcome is not Outcome.CONFIRMED:
        stdout.print(f"Nothing was applied to {result.model}, since no config was confirmed.")
        return
    for changed in apply_best(result.best, subject.models):
        stdout.print(f"Applied to {changed}")

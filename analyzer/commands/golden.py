"""`repotool golden`: record requests with their answers, and check that a model still gives them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from analyzer.checks.reports import check_lines
from analyzer.checks.result import Check, Status
from analyzer.checks.selection import Selection, select_models
from analyzer.checks.stage import Stage, open_stage
from analyzer.commands import verdicts
from analyzer.commands.verdicts import Verdicts, show_status, workspace
from analyzer.golden.checking import GoldenOptions, check_goldens, no_goldens, try_to_serve
from analyzer.golden.reading import GoldenFile, find_golden_file
from analyzer.golden.requests import DEFAULT_COUNT, RequestChoice
from analyzer.golden.rules import Rule, parse_rule_options
from analyzer.golden.updating import Outcome, Recorder
from analyzer.targets.choice import parse_target
from perf.commands import options
from perf.endpoint import Tls
from repotool.cloud import local_repository, refuse_url
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import ExitStatus, RepotoolError
from repotool.gpus import Device
from repotool.output.console import stdout
from repotool.output.formats import Format
from repotool.repository import Model
from repotool.spelling import did_you_mean
from repotool.validate.reports import printable

golden = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Record requests with their answers, and check them later."
)
Compare = Annotated[
    list[str] | None,
    Option(
        "--compare",
        metavar="[OUTPUT:]RULE",
        help="How to compare an output: exact, atol=X,rtol=X, cosine=X, top_k=N, text, prefix=N, ignore.",
    ),
]


@golden.command("record")
def record_command(
    repo: verdicts.Repo,
    model: verdicts.Models = None,
    input_data: options.InputData = None,
    shape: options.Shapes = None,
    count: Annotated[
        int | None, Option(min=1, max=10_000, help=f"Cases to keep. [default: up to {DEFAULT_COUNT}]")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Chooses other synthetic inputs.")] = None,
    compare: Compare = None,
    fresh: Annotated[bool, Option("--fresh", help="Start over, without the file's requests and comparisons.")] = False,
    force: Annotated[bool, Option("--force", help="Replace goldens that differ.")] = False,
    target: verdicts.TargetOption = "embedded",
    protocol: options.ProtocolOption = None,
    device: verdicts.DeviceOption = Device.AUTO,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    server_log: verdicts.ServerLog = None,
) -> None:
    """Save requests and their answers in MODEL/golden.json.

    Where that exists, its own requests are sent again, and what has changed is shown.
    """
    refuse_url(repo, "golden record")
    choice = parse_target(target, protocol, device is Device.CPU, header or [], Tls(tls_ca, tls_cert, tls_key), None)
    selection, rules = select_models(Path(repo), model or []), parse_rule_options(compare or [])
    _check_rule_names(rules, selection.models)
    if (input_data or shape) and len(selection.entries) > 1:
        listed = ", ".join(sorted(selection.entries))
        raise RepotoolError(
            f"--input-data and --shape are for one model, and there are several: {listed}.", "Choose one with --model."
        )
    requests = RequestChoice(input_data, parse_shape_ranges(shape or []), count, seed)
    recorder = Recorder(selection, requests, rules, fresh=fresh, force=force)
    outcomes = []
    with workspace(server_log) as (_, log), open_stage(choice, selection, log) as stage:
        for each in selection.models:
            show_status(f"Recording {each.name}")
            outcomes.append(recorder.update(stage, each))
            _show(each.name, outcomes[-1])
    if any(outcome.withheld for outcome in outcomes):
        raise RepotoolError("Goldens that differ were left as they are.", "If the changes are right, add --force.")
    if any(outcome.in_batches and outcome.in_batches.status is Status.FAILED for outcome in outcomes):
        raise typer.Exit(ExitStatus.FAILED)


def _show(name: str, outcome: Outcome) -> None:
    for line in (f"{name}: {outcome.summary}", *(f"  {detail}" for detail in outcome.details)):
        stdout.print(printable(line.replace("\n", " ")))
    if outcome.in_batches and outcome.in_batches.status is not Status.PASSED:
        stdout.print(check_lines(outcome.in_batches))


@golden.command("check")
def check_command(
    repo: verdicts.Repo,
    model: verdicts.Models = None,
    variant: Annotated[
        str | None, Option(metavar="NAME", help="Send the goldens of --model to this other build of it.")
    ] = None,
    compare: Compare = None,
    target: verdicts.TargetOption = "embedded",
    protocol: options.ProtocolOption = None,
    device: verdicts.DeviceOption = Device.AUTO,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    form: verdicts.FormatOption = Format.TEXT,
    junit: verdicts.Junit = None,
    json: verdicts.JsonFile = None,
    markdown: verdicts.Markdown = None,
    server_log: verdicts.ServerLog = None,
) -> None:
    """Check readiness and the contract, then send each golden request alone and inside concurrent batches."""
    result, names = Verdicts("golden check", repo, form, junit, json, markdown), model or []
    with result.reporting_errors(), local_repository(repo, models=() if variant else names) as path:
        choice = parse_target(
            target, protocol, device is Device.CPU, header or [], Tls(tls_ca, tls_cert, tls_key), None
        )
        selection = select_models(path, names)
        files = {each.name: find_golden_file(each) for each in selection.models}
        if variant:
            selection, files = _for_variant(variant, selection, files)
        golden_options = GoldenOptions(parse_rule_options(compare or []), is_variant=bool(variant))
        _check_rule_names(golden_options.rules, selection.models)
        result.add(no_goldens(name) for name, file in files.items() if name in selection.entries and not file)
        if any(files.values()):
            with workspace(server_log) as (_, log), open_stage(choice, selection, log) as stage:
                result.target = stage.describe()
                result.add(_check_all(stage, files, golden_options))
    result.conclude()


def _check_all(stage: Stage, files: Mapping[str, GoldenFile | None], options: GoldenOptions) -> Iterator[Check]:
    for name, file in files.items():
        if file:
            ready, served = try_to_serve(stage, name)
            yield ready
            yield from check_goldens(stage, served, file, options) if served else ()


def _for_variant(
    variant: str, selection: Selection, files: Mapping[str, GoldenFile | None]
) -> tuple[Selection, dict[str, GoldenFile | None]]:
    candidates = [name for name in selection.entries if name != variant and files[name]]
    if len(candidates) != 1:
        fault = "Several models have" if candidates else "No other model chosen has"
        raise RepotoolError(f"{fault} goldens to send to {variant!r}.", "Name a recorded model with --model.")
    return select_models(selection.root, [variant]), {variant: files[candidates[0]]}


def _check_rule_names(rules: Mapping[str, Rule], models: Sequence[Model]) -> None:
    outputs = {tensor.name for model in models for tensor in model.config.output}
    if any(model.open_ended or model.errors for model in models):
        return
    if unknown := [name for name in rules if name and name not in outputs]:
        raise RepotoolError(f"--compare names {unknown[0]!r}, which is no output.", did_you_mean(unknown[0], outputs))

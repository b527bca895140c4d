"""`repotool golden`: record requests with their answers, and check that a model still gives them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from analyzer.checks.reports import check_lines
from analyzer.checks.result import Check, CheckStatus
from analyzer.checks.selection import Selection, select_models
from analyzer.checks.server import ModelServer, open_server
from analyzer.commands import checks
from analyzer.commands.checks import CheckReporter, print_beside_progress, workspace
from analyzer.golden.checking import GoldenOptions, check_callee, check_goldens, left_out, no_goldens, try_to_serve
from analyzer.golden.reading import GoldenFile, find_golden_file
from analyzer.golden.requests import DEFAULT_COUNT, RequestOptions
from analyzer.golden.rules import OutputRule, parse_rule_options, takes_general_rule
from analyzer.golden.updating import Recorder, RecordOutcome
from analyzer.targets.choice import parse_target
from perf.commands import options
from perf.endpoint import Tls
from repotool.cloud import local_repository, refuse_url
from repotool.config.schema import datatype_of
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import ExitStatus, RepotoolError
from repotool.gpus import Device
from repotool.output.formats import Format
from repotool.output.help import GroupedHelp
from repotool.output.progress import Progress, show_progress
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
        help="How to compare an output: exact, atol=X,rtol=X, cosine=X, top_k=N, text, prefix=N, ignore, optional.",
    ),
]


@golden.command("record", cls=GroupedHelp)
def record_command(
    repo: checks.Repo,
    model: checks.Models = None,
    input_data: options.InputData = None,
    shape: options.Shapes = None,
    count: Annotated[
        int | None, Option(min=1, max=10_000, help=f"Cases to keep. [default: up to {DEFAULT_COUNT}]")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Chooses other synthetic inputs, or other samples.")] = None,
    compare: Compare = None,
    fresh: Annotated[bool, Option("--fresh", help="Start over, without the file's requests and comparisons.")] = False,
    force: Annotated[bool, Option("--force", help="Replace goldens that differ.")] = False,
    target: checks.TargetOption = "embedded",
    protocol: options.ProtocolOption = None,
    device: checks.DeviceOption = Device.AUTO,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    server_log: checks.ServerLog = None,
) -> None:
    """Save requests and their answers in MODEL/golden.json.

    Where that exists, its own requests are sent again, and what has changed is shown.

    \b
    Example:
      repotool golden record models --model ranker --input-data samples.npz
    """
    refuse_url(repo, "golden record")
    choice = parse_target(target, protocol, device, header or [], Tls(tls_ca, tls_cert, tls_key), None)
    selection, rules = select_models(Path(repo), model or []), parse_rule_options(compare or [])
    _check_rule_names(rules, selection.models)
    if (input_data or shape) and len(selection.entries) > 1:
        listed = ", ".join(sorted(selection.entries))
        raise RepotoolError(
            f"--input-data and --shape are for one model, and there are several: {listed}.", "Choose one with --model."
        )
    requests = RequestOptions(input_data, parse_shape_ranges(shape or []), count, seed)
    recorder = Recorder(selection, requests, rules, fresh=fresh, force=force)
    outcomes = []
    with workspace(server_log) as (_, log), open_server(choice, selection, log) as server, show_progress() as progress:
        for each in sorted(selection.models, key=lambda each: each.name not in selection.entries):
            with progress.step(f"Recording {each.name!r}"):
                outcomes.append(recorder.update(server, each))
            _show(each.name, outcomes[-1])
    if any(outcome.withheld for outcome in outcomes):
        raise RepotoolError("Goldens that differ were left as they are.", "If the changes are right, add --force.")
    if any(outcome.in_batches and outcome.in_batches.status is CheckStatus.FAILED for outcome in outcomes):
        raise typer.Exit(ExitStatus.FAILED)


def _show(name: str, outcome: RecordOutcome) -> None:
    for line in (f"{name}: {outcome.summary}", *(f"  {detail}" for detail in outcome.details)):
        print_beside_progress(printable(line.replace("\n", " ")))
    if outcome.in_batches and outcome.in_batches.status is not CheckStatus.PASSED:
        print_beside_progress(check_lines(outcome.in_batches))


@golden.command("check", cls=GroupedHelp)
def check_command(
    repo: checks.Repo,
    model: checks.Models = None,
    variant: Annotated[
        str | None, Option(metavar="NAME", help="Send the goldens of --model to this other build of it.")
    ] = None,
    compare: Compare = None,
    target: checks.TargetOption = "embedded",
    protocol: options.ProtocolOption = None,
    device: checks.DeviceOption = Device.AUTO,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    form: checks.FormatOption = Format.TEXT,
    junit: checks.Junit = None,
    json: checks.JsonFile = None,
    markdown: checks.Markdown = None,
    server_log: checks.ServerLog = None,
) -> None:
    """Check readiness and the contract, then send each golden request alone and inside concurrent batches."""
    result, names = CheckReporter("golden check", repo, form, junit, json, markdown), model or []
    with result.reporting_errors(), local_repository(repo, models=() if variant else names) as path:
        choice = parse_target(target, protocol, device, header or [], Tls(tls_ca, tls_cert, tls_key), None)
        selection = select_models(path, names)
        files = {each.name: find_golden_file(each) for each in selection.models}
        if variant:
            selection, files = _for_variant(variant, selection, files)
        golden_options = GoldenOptions(parse_rule_options(compare or []), is_variant=bool(variant))
        _check_rule_names(golden_options.rules, selection.models)
        result.add(no_goldens(name) for name, file in files.items() if name in selection.entries and not file)
        result.add(left_out(selection))
        if any(files.values()):
            with (
                workspace(server_log) as (_, log),
                open_server(choice, selection, log) as server,
                show_progress() as progress,
            ):
                with progress.step("Connecting to the server"):
                    result.target = server.describe()
                result.add(_check_all(server, files, golden_options, progress))
    result.conclude()


def _check_all(
    server: ModelServer, files: Mapping[str, GoldenFile | None], options: GoldenOptions, progress: Progress
) -> Iterator[Check]:
    for name, file in files.items():
        if file:
            with progress.step(f"Checking {name!r}"):
                ready, served = try_to_serve(server, name)
                yield ready
                yield from check_goldens(server, served, file, options) if served else ()
    for model in server.selection.models:
        if not files[model.name] and model.name not in server.selection.entries:
            yield check_callee(server, model)


def _for_variant(
    variant: str, selection: Selection, files: Mapping[str, GoldenFile | None]
) -> tuple[Selection, dict[str, GoldenFile | None]]:
    candidates = [name for name in selection.entries if name != variant and files[name]]
    if len(candidates) != 1:
        fault = "Several models have" if candidates else "No other model chosen has"
        raise RepotoolError(f"{fault} goldens to send to {variant!r}.", "Name a recorded model with --model.")
    return select_models(selection.root, [variant]), {variant: files[candidates[0]]}


def _check_rule_names(rules: Mapping[str, OutputRule], models: Sequence[Model]) -> None:
    outputs = {tensor.name for model in models for tensor in model.config.output}
    if any(model.open_ended or model.errors for model in models):
        return
    if unknown := [name for name in rules if name and name not in outputs]:
        raise RepotoolError(f"--compare names {unknown[0]!r}, which is no output.", did_you_mean(unknown[0], outputs))
    types = {datatype_of(tensor) for model in models for tensor in model.config.output}
    if "" in rules and not any(takes_general_rule(datatype, rules[""]) for datatype in types if datatype):
        raise RepotoolError(f"--compare {rules['']} suits no float or string output.", "Name one: OUTPUT:RULE.")

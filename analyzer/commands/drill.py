"""`repotool drill`: rehearse rollouts, faults and a restart on a scratch copy, under load."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from analyzer.checks.selection import select_models
from analyzer.checks.server import describe_server
from analyzer.commands import checks
from analyzer.commands.checks import CheckReporter, workspace
from analyzer.drill.run import DrillOptions, open_drill
from analyzer.golden.requests import RequestOptions
from analyzer.targets.choice import parse_target
from embedded_server.options import ControlMode
from perf.commands import options
from perf.endpoint import Tls
from repotool.cloud import local_repository
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import RepotoolError
from repotool.gpus import Device
from repotool.output.formats import Format
from repotool.output.progress import show_progress
from repotool.repository import Model
from repotool.units import parse_duration


def drill(
    repo: checks.Repo,
    model: Annotated[str | None, Option(help="The model that gets the traffic.")] = None,
    member: Annotated[str | None, Option(help="The member of an ensemble to replace. [default: the largest]")] = None,
    model_control_mode: Annotated[
        Literal[ControlMode.POLL, ControlMode.EXPLICIT], checks.server_option(help="How the server learns of changes.")
    ] = ControlMode.POLL,
    strict_readiness: Annotated[
        bool, checks.server_option(help="As Triton's flag: not ready while any version is not.")
    ] = True,
    rate: Annotated[float, Option(min=1, max=10_000, help="Requests per second, at most.")] = 100,
    input_data: Annotated[
        Path | None, Option(help="Inputs, as for perf. [default: the goldens', or synthetic]")
    ] = None,
    shape: options.Shapes = None,
    timeout: Annotated[str, Option(metavar="DURATION", help="The longest that a step may take.")] = "2min",
    target: Annotated[str, checks.server_option(metavar="embedded|triton", help="The server to start.")] = "embedded",
    protocol: options.ProtocolOption = None,
    device: checks.DeviceOption = Device.AUTO,
    form: checks.FormatOption = Format.TEXT,
    junit: checks.Junit = None,
    json: checks.JsonFile = None,
    markdown: checks.Markdown = None,
    server_log: checks.ServerLog = None,
) -> None:
    """Under load, roll out a good version, a bad config and a corrupt version, roll back, and restart the server.

    It works on a scratch copy, and fails if a request is lost outside the restart.

    \b
    Example:
      repotool drill models --model ranker --target triton
    """
    result, names = CheckReporter("drill", repo, form, junit, json, markdown), [model] if model else []
    with (
        result.reporting_errors(input_data),
        local_repository(repo, models=names) as path,
        workspace(server_log) as (scratch, log),
        show_progress() as progress,
    ):
        choice = parse_target(target, protocol, device, [], Tls(), None)
        if choice.endpoint:
            raise RepotoolError(
                "A drill breaks models and restarts the server, so it runs only on one that it starts.",
                "Use --target embedded or --target triton.",
            )
        requests = RequestOptions(input_data, parse_shape_ranges(shape or []))
        seconds = parse_duration(timeout, "--timeout")
        options = DrillOptions(
            _models(path, names), member, choice, model_control_mode, strict_readiness, requests, rate, seconds
        )
        with open_drill(options, scratch, log, progress) as running:
            result.target = f"{describe_server(running.target)} in {model_control_mode} mode"
            result.add(running.run())
    result.conclude()


def _models(path: Path, names: list[str]) -> list[Model]:
    selection = select_models(path, names)
    entry, *others = sorted(selection.entries)
    if others:
        raise RepotoolError(
            f"{path} holds several models: {', '.join([entry, *others])}.", "Choose one with --model NAME."
        )
    return list(selection.needs[entry])

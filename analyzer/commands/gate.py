"""`repotool gate`: every check that a model change should pass, with one exit status."""

from contextlib import ExitStack
from functools import partial
from typing import Annotated

from typer import Option

from analyzer.checks.result import Check, CheckStatus
from analyzer.checks.selection import select_models
from analyzer.checks.server import open_server
from analyzer.commands import checks
from analyzer.commands.checks import CheckReporter, workspace
from analyzer.gate.baseline import open_baseline
from analyzer.gate.options import DEFAULT_BUDGET, DEFAULT_DURATION, DEFAULT_SLOWDOWN, GateCheck, make_gate_options
from analyzer.gate.run import GateRun, check_validity
from analyzer.golden.reading import find_golden_file
from analyzer.targets.choice import parse_target
from perf.commands import options
from perf.endpoint import Tls
from repotool.cloud import local_repository
from repotool.gpus import Device
from repotool.output.formats import Format
from repotool.output.progress import show_progress
from repotool.settings import read_settings

_slo = partial(Option, rich_help_panel="Latency at a rate")
_baseline = partial(Option, rich_help_panel="Speed against a baseline")
_Limit = Annotated[str | None, _slo(metavar="DURATION", help="A limit on that latency at --rate.")]


def gate(
    repo: checks.Repo,
    model: checks.Models = None,
    rate: Annotated[float | None, _slo(help="The requests/s at which the SLO must hold.")] = None,
    slo_p50: _Limit = None,
    slo_p95: _Limit = None,
    slo_p99: _Limit = None,
    duration: Annotated[
        str | None, _slo("--duration", metavar="DURATION", help=f"Of a run at --rate. [default: {DEFAULT_DURATION}]")
    ] = None,
    max_gpu_memory: Annotated[str | None, Option(metavar="SIZE", help="A cap on the server's peak.")] = None,
    baseline: Annotated[
        str | None, _baseline(metavar="REPO|REVISION", help="A repository or git revision not to be slower than.")
    ] = None,
    max_slowdown: Annotated[
        str | None, _baseline(metavar="PERCENT", help=f"Against the baseline. [default: {DEFAULT_SLOWDOWN}]")
    ] = None,
    budget: Annotated[
        str | None, _baseline(metavar="DURATION", help=f"For each model's comparison. [default: {DEFAULT_BUDGET}]")
    ] = None,
    removed: Annotated[
        list[str] | None, _baseline(metavar="NAME", help="A model of the baseline that is meant to be gone.")
    ] = None,
    input_data: Annotated[
        str | None, Option(metavar="FILE", help="Inputs for the load, as for perf. [default: the goldens']")
    ] = None,
    shape: options.Shapes = None,
    skip: Annotated[list[GateCheck] | None, Option(help="Leave a check out; may be repeated.")] = None,
    target: checks.TargetOption = "embedded",
    protocol: options.ProtocolOption = None,
    device: checks.DeviceOption = Device.AUTO,
    header: options.Headers = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    metrics_url: options.MetricsUrl = None,
    form: checks.FormatOption = Format.TEXT,
    junit: checks.Junit = None,
    json: checks.JsonFile = None,
    markdown: checks.Markdown = None,
    server_log: checks.ServerLog = None,
) -> None:
    """Check that a repository is valid, keeps its clients' contract, answers as recorded, and is fast enough.

    Settings come from [gate] in repotool.toml. Exits with 0 if it passed, 1 if it failed, and 3 if it can't tell.

    \b
    Examples:
      repotool gate models --baseline origin/main --junit gate.xml
      repotool gate models --rate 100 --slo-p95 50ms
    """
    result, names = CheckReporter("gate", repo, form, junit, json, markdown), model or []
    with result.reporting_errors(input_data), show_progress() as progress, ExitStack() as stack:
        tls = Tls(tls_ca, tls_cert, tls_key)
        choice = parse_target(target, protocol, device, header or [], tls, metrics_url)
        path = stack.enter_context(local_repository(repo, models=names))
        selection = select_models(path, names)
        settings = read_settings(
            selection.root,
            "gate",
            rate=rate,
            slo_p50=slo_p50,
            slo_p95=slo_p95,
            slo_p99=slo_p99,
            duration=duration,
            max_gpu_memory=max_gpu_memory,
            baseline=baseline,
            max_slowdown=max_slowdown,
            budget=budget,
            input_data=input_data,
            shapes=shape,
            skip=skip,
            removed=removed,
        )
        gate_options = make_gate_options(selection, settings)
        goldens = {each.name: find_golden_file(each) for each in selection.models}
        scratch, log = stack.enter_context(workspace(server_log))
        before = None
        if gate_options.baseline and GateCheck.REGRESSION not in gate_options.skip:
            with progress.step("Opening the baseline"):
                before = stack.enter_context(open_baseline(gate_options.baseline, selection, choice, scratch))
        server = stack.enter_context(open_server(choice, selection, log))
        skipped = Check("", GateCheck.VALIDATE, CheckStatus.SKIPPED, "skipped, as asked")
        result.add([skipped if GateCheck.VALIDATE in gate_options.skip else check_validity(path, names)])
        with progress.step("Starting the server"):
            result.target = server.describe()
        result.add(GateRun(server, gate_options, goldens, before, scratch, progress).run())
    result.conclude()

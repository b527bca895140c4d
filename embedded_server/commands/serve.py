"""`repotool serve`. Where Triton has a flag for the same thing, it is spelled as Triton's."""

import asyncio
import logging
import os
import re
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Annotated, Any, NoReturn

import psutil
import typer

from embedded_server.frontends.service import Service
from embedded_server.options import ControlMode, GrpcTransport, Limits, ListenAddress, ServerOptions
from embedded_server.server import Server
from repotool.cloud import local_repository
from repotool.config.schema import InstanceGroup
from repotool.errors import ExitStatus, RepotoolError
from repotool.gpus import Device
from repotool.output.console import stdout
from repotool.output.progress import show_progress
from repotool.units import parse_size

_log = logging.getLogger(__name__)
_MODELS, _PORTS, _LIFE, _LIMITS = "Models", "Ports", "Starting and stopping", "Limits and features"
_TRUTH = {**dict.fromkeys(["true", "on", "1"], True), **dict.fromkeys(["false", "off", "0"], False)}


def _option(panel: str, text: str, *flags: str, **traits: Any) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel=panel, **traits)


def _switch(panel: str, text: str) -> Any:
    """An option that takes a value, as Triton's do: `--allow-grpc=false`."""
    return _option(panel, text, metavar="true|false", callback=_check_switch)


def _check_switch(value: str) -> str:
    if value.lower() not in _TRUTH:
        raise typer.BadParameter("write true or false.")
    return value.lower()


def _port(text: str) -> Any:
    return _option(_PORTS, text, min=1, max=65535, metavar="PORT")


def serve(
    repository: Annotated[
        str | None, typer.Argument(metavar="REPO", help="A repository or one model's folder; a path or a URL.")
    ] = None,
    model_repository: Annotated[
        list[str] | None, _option(_MODELS, "The same as REPO; may be repeated.", "--model-repository", "--model-store")
    ] = None,
    device: Annotated[Device, _option(_MODELS, "cpu runs KIND_GPU instances on the CPU.")] = Device.AUTO,
    model_control_mode: Annotated[ControlMode, _option(_MODELS, "When models are loaded.")] = ControlMode.NONE,
    load_model: Annotated[list[str] | None, _option(_MODELS, "In explicit mode, load at start; * for all.")] = None,
    repository_poll_secs: Annotated[float, _option(_MODELS, "In poll mode, the time between looks.", min=0.01)] = 15,
    model_config_name: Annotated[str | None, _option(_MODELS, "Prefer configs/NAME.pbtxt to config.pbtxt.")] = None,
    disable_auto_complete_config: Annotated[
        bool, _option(_MODELS, "Take each config as it is written.", "--disable-auto-complete-config")
    ] = False,
    strict_model_config: Annotated[str, _switch(_MODELS, "Triton's older name for the flag above.")] = "false",
    host: Annotated[str, _option(_PORTS, "The address to listen on; 0.0.0.0 opens it to the network.")] = "127.0.0.1",
    http_port: Annotated[int, _port("For KServe v2 over HTTP.")] = 8000,
    grpc_port: Annotated[int, _port("For KServe v2 over gRPC.")] = 8001,
    metrics_port: Annotated[int, _port("For Prometheus.")] = 8002,
    http_address: Annotated[str | None, _option(_PORTS, "In place of --host, for HTTP.")] = None,
    grpc_address: Annotated[str | None, _option(_PORTS, "In place of --host, for gRPC.")] = None,
    metrics_address: Annotated[str | None, _option(_PORTS, "In place of --host, for metrics.")] = None,
    allow_http: Annotated[str, _switch(_PORTS, "Serve HTTP.")] = "true",
    allow_grpc: Annotated[str, _switch(_PORTS, "Serve gRPC.")] = "true",
    allow_metrics: Annotated[str, _switch(_PORTS, "Serve metrics.")] = "true",
    grpc_transport: Annotated[GrpcTransport, _option(_PORTS, "aio is slower; see docs/serve.md.")] = GrpcTransport.CORE,
    exit_on_error: Annotated[str, _switch(_LIFE, "Exit if a model fails to load at start.")] = "true",
    strict_readiness: Annotated[str, _switch(_LIFE, "Report not ready while any model has failed.")] = "true",
    exit_timeout_secs: Annotated[float, _option(_LIFE, "How long to drain for, when stopped.", min=0)] = 30,
    exit_with_stdin: Annotated[
        bool, _option(_LIFE, "Stop when standard input closes, as when the parent dies.", "--exit-with-stdin")
    ] = False,
    max_request_size: Annotated[str, _option(_LIMITS, "The largest request, over either protocol.")] = "1GiB",
    http_max_input_size: Annotated[str, _option(_LIMITS, "The largest JSON, or body once decompressed.")] = "64MiB",
    max_queued_size: Annotated[str, _option(_LIMITS, "The most that a model's waiting requests may hold.")] = "1GiB",
    cache_config: Annotated[str | None, _option(_LIMITS, "Turn the response cache on: local,size=256MiB.")] = None,
    allow_client_shm: Annotated[str, _switch(_LIMITS, "Let clients register system shared memory.")] = "false",
    log_verbose: Annotated[int, _option(_LIMITS, "Above 0, show models' verbose log lines.", min=0)] = 0,
) -> None:
    """Serve a model repository over KServe v2, as Triton does, until interrupted.

    A repository is code: its Python models run with your permissions. There is no TLS or authentication.

    \b
    repotool serve models
    repotool serve models --device cpu --model-control-mode poll
    """
    listeners = {
        "http": (allow_http, ListenAddress(http_address or host, http_port)),
        "grpc": (allow_grpc, ListenAddress(grpc_address or host, grpc_port)),
        "metrics": (allow_metrics, ListenAddress(metrics_address or host, metrics_port)),
    }
    options = ServerOptions(
        repositories=(),
        endpoints={protocol: endpoint for protocol, (allowed, endpoint) in listeners.items() if _TRUTH[allowed]},
        limits=Limits(
            request_bytes=parse_size(max_request_size, "--max-request-size"),
            input_bytes=_triton_size(http_max_input_size, "--http-max-input-size"),
            queued_bytes=parse_size(max_queued_size, "--max-queued-size"),
        ),
        control_mode=model_control_mode,
        startup_models=tuple(load_model or ()),
        poll_seconds=repository_poll_secs,
        device=device,
        config_name=model_config_name,
        auto_complete=not (disable_auto_complete_config or _TRUTH[strict_model_config]),
        exit_on_error=_TRUTH[exit_on_error],
        strict_readiness=_TRUTH[strict_readiness],
        exit_timeout_seconds=exit_timeout_secs,
        exit_with_stdin=exit_with_stdin,
        cache_bytes=_cache_size(cache_config),
        allow_shared_memory=_TRUTH[allow_client_shm],
        grpc_transport=grpc_transport,
    )
    named = [*filter(None, [repository]), *(model_repository or [])]
    _check(options, named)
    _set_up_process(verbose=log_verbose > 0)
    with ExitStack() as copies, asyncio.Runner(loop_factory=_new_loop) as runner:
        paths = tuple(copies.enter_context(local_repository(each)).absolute() for each in named)
        runner.run(_run(replace(options, repositories=paths), copies))


def _triton_size(text: str, flag: str) -> int:
    """Triton's flags take a bare number of bytes."""
    return int(text) if text.isdecimal() else parse_size(text, flag)


def _cache_size(setting: str | None) -> int:
    if setting is None:
        return 0
    if match := re.fullmatch(r"local,size=(.+)", setting):
        return _triton_size(match[1], "--cache-config size")
    raise RepotoolError(f"--cache-config {setting!r} is not understood.", "Write local,size=256MiB; only local exists.")


def _check(options: ServerOptions, repositories: list[str]) -> None:
    if not repositories:
        raise RepotoolError("No repository was given.", "Run `repotool serve REPO`.")
    if options.startup_models and options.control_mode is not ControlMode.EXPLICIT:
        raise RepotoolError("--load-model applies only in explicit mode.", "Add --model-control-mode explicit.")
    if not options.endpoints.keys() & {"http", "grpc"}:
        raise RepotoolError("Both HTTP and gRPC are off.", "Allow at least one.")


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, which then goes above the progress bars and not through them."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except Exception:  # Logging must never fail a request.
            self.handleError(record)


def _set_up_process(verbose: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", handlers=[_StderrHandler()])
    logging.getLogger("embedded_server").setLevel(logging.DEBUG if verbose else logging.INFO)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # Each connection is an open file, and the usual soft limit is 1024.
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


async def _run(options: ServerOptions, copies: ExitStack) -> None:
    def on_ready(service: Service) -> None:
        loading.close()
        _announce(service, options)

    with ExitStack() as loading:
        drained = await Server(options).run(loading.enter_context(show_progress(log=False)), on_ready)
    if not drained:
        _log.warning("Stopping while models are still at work.")
        copies.close()
        _exit_now()


def _announce(service: Service, options: ServerOptions) -> None:
    for model in service.models.catalog.served():
        places = map(_describe_group, model.config.instance_group)
        stdout.print(
            f"{model.name} version {model.version}: {', '.join([model.config.backend or 'ensemble', *places])}"
        )
    for protocol, endpoint in options.endpoints.items():
        stdout.print(f"{protocol:8}{endpoint}")
    stdout.print("Ready. Ctrl-C stops the server.")


def _describe_group(group: InstanceGroup) -> str:
    gpus = f"GPU {' and on GPU '.join(map(str, group.gpus))}"
    place = {group.KIND_CPU: "the CPU", group.KIND_GPU: gpus}.get(group.kind, "the devices that the model chooses")
    return f"{group.count} {'instance' if group.count == 1 else 'instances'} on {place}"


def _exit_now() -> NoReturn:
    """A thread that is inside a model can't be stopped, and would hang or crash an ordinary exit."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    sys.stdout.flush()
    os._exit(ExitStatus.INTERRUPTED)

"""The root command. Only the command that was asked for is imported, so each starts as fast as it can."""

import errno
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from repotool import __version__
from repotool.errors import ExitStatus, RepotoolError
from repotool.output.help import GroupedHelp

# Name, help text, and "module:attribute" of a function or of a `typer.Typer` group.
COMMANDS = [
    ("init", "Lay out a model and write its config.pbtxt.", "repotool.commands.init:init"),
    ("validate", "Report every fault in a repository, as Triton would.", "repotool.commands.validate:validate"),
    ("inspect", "Show a file's signature, or a repository as Triton sees it.", "repotool.commands.inspect:inspect"),
    ("explain", "Explain one of validate's codes.", "repotool.commands.explain:explain"),
    ("estimate", "Size a model's weights and KV cache for a GPU.", "repotool.commands.estimate:estimate"),
    ("quantize", "Quantize an ONNX model, and prove its accuracy.", "analyzer.commands.quantize:quantize"),
    ("build-engine", "Build and install a TensorRT engine.", "analyzer.commands.build_engine:build_engine"),
    ("serve", "Serve a repository as Triton does.", "embedded_server.commands.serve:serve"),
    ("perf", "Measure a running KServe v2 server under load.", "perf.commands.perf:perf"),
    ("analyze", "Find the config with the highest rate within an SLO.", "analyzer.commands.analyze:analyze"),
    ("report", "Render a saved analysis again.", "analyzer.commands.report:report"),
    ("compare", "Set two saved analyses side by side.", "analyzer.commands.report:compare"),
    ("export", "Write what runs a repository on Docker or Kubernetes.", "analyzer.commands.export:export"),
    ("golden", "Record requests with their answers, and check them.", "analyzer.commands.golden:golden"),
    ("gate", "Check for CI that a change is not broken, wrong or slow.", "analyzer.commands.gate:gate"),
    ("drill", "Rehearse rollouts, faults and a restart under load.", "analyzer.commands.drill:drill"),
    ("doctor", "Say what is installed, and which device will be used.", "repotool.commands.doctor:doctor"),
]


class _Notices(logging.Handler):
    """Looks stderr up each time, since a progress display takes its place."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def _show_what_is_read() -> None:
    log = logging.getLogger("repotool.data")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"repotool {__version__}")
        raise typer.Exit


def _root(
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Write, check, serve and tune NVIDIA Triton model repositories, without Docker."""


def _build_app(chosen: str | None) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name, summary, target in COMMANDS:
        if name != chosen:
            app.command(name, short_help=summary)(lambda: None)  # Listed in the help, never run.
            continue
        module, _, attribute = target.partition(":")
        command = getattr(importlib.import_module(module), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=summary)
        else:
            app.command(name, short_help=summary, cls=getattr(command, "parser", GroupedHelp))(command)
    return app


def _describe(error: Exception) -> str:
    if isinstance(error, RepotoolError):
        return f"{error.cause}\n{error.help}".rstrip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        # Users' files are named where they are written, so this is one of the rest.
        return f"Scratch files or the output can't be written: {error.strerror}.\nMake room, or set TMPDIR."
    return f"unexpected {type(error).__name__}: {error}\nRun again with --debug for the traceback."


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit with its status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    debug = "--debug" in words  # Accepted anywhere, since people add it at the end of the line that failed.
    words = [word for word in words if word != "--debug"]
    # CI systems cancel with SIGTERM: clean up as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # No command should reach the network unasked.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # NVML's order. CUDA's own is the fastest first.
    _show_what_is_read()
    try:
        _build_app(next((word for word in words if not word.startswith("-")), None))(words, prog_name="repotool")
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
    except Exception as error:
        if debug:
            raise
        print(f"error: {_describe(error)}", file=sys.stderr)
        sys.exit(ExitStatus.COULD_NOT_RUN)
    sys.exit(ExitStatus.OK)

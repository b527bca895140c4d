"""Running TensorRT in a child process, so that Ctrl-C stops it at once and a crash in it is only an error."""

import logging
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NoReturn

from repotool.engine.toolchain import Toolchain
from repotool.errors import RepotoolError
from repotool.formats.signature import Profile, Signature
from repotool.output.progress import Progress
from repotool.processes import child_environment

_log = logging.getLogger(__name__)
_COMMAND = [sys.executable, "-P", "-m", "repotool.engine.build_worker"]


@dataclass(frozen=True)
class BuilderSettings:
    workspace: int | None = None
    timing_cache: Path | None = None  # None: the toolchain's own.
    optimization_level: int | None = None
    version_compatible: bool = False
    plugins: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Builder:
    toolchain: Toolchain
    profiles: tuple[Profile, ...]  # The first takes every shape.
    source: Path  # For messages.
    settings: BuilderSettings

    def run(self, onnx: Path, plan: Path | None, progress: Progress) -> Signature:
        """The engine's tensors. Without `plan` it only parses, which finds an unsupported operator in seconds."""
        with (
            progress.step("Building the engine" if plan else "Checking the operators"),
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(
                _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=child_environment()
            ) as worker,
        ):
            assert worker.stdin and worker.stdout
            try:
                with suppress(BrokenPipeError), worker.stdin:  # A worker that is already dead has crashed too.
                    pickle.dump((self, onnx, plan), worker.stdin)
                return _follow(worker.stdout, progress) or self._raise_crash(worker.wait(), log)
            finally:
                worker.kill()

    def _raise_crash(self, status: int, log: IO[str]) -> NoReturn:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        log.seek(0)
        last_words = log.read().strip().rpartition("\n")[2]
        raise RepotoolError(
            f"{self.toolchain.runtime.label} stopped while it worked on {self.source} ({how}). {last_words}".rstrip(),
            "Nothing was installed. If memory ran out, lower --max-shapes or --workspace; else see `repotool doctor`.",
        )


def _follow(events: IO[bytes], progress: Progress) -> Signature | None:
    """None if the worker ends without a result."""
    with suppress(EOFError, pickle.UnpicklingError):
        while not isinstance(event := pickle.load(events), Signature):
            if isinstance(event, RepotoolError):
                raise event
            if isinstance(event, str):
                _log.warning("TensorRT: %s", event)
            else:
                progress.update(*event)
        return event
    return None

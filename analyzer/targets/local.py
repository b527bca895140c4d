"""A server that we start, on a scratch repository: the embedded one, or a `tritonserver` from PATH."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from analyzer.result import LOG_HEADING
from analyzer.targets.base import Target
from perf.clients.base import UnreachableError
from perf.endpoint import Endpoint, Protocol
from perf.gpu_telemetry import NvmlProbe
from repotool.config import ModelConfig
from repotool.config.devices import leaves_device_open
from repotool.errors import MissingDependencyError, RepotoolError
from repotool.extras import unused_gpu_notice
from repotool.files import is_stream, write_atomically
from repotool.gpus import visible_gpus
from repotool.processes import child_environment

_log = logging.getLogger(__name__)
_LOOPBACK = "127.0.0.1"
_START_TIMEOUT_S = 120.0
_STOP_TIMEOUT_S = 10.0
_POLL_S = 0.05
_LOG_LINES_SHOWN = 3
_EXPLICIT = ("--model-control-mode=explicit",)


class LocalTarget(Target):
    def __init__(
        self, kind: str, repository: Path, protocol: Protocol, on_cpu: bool, log: Path, control: Sequence[str]
    ) -> None:
        """`control` holds the server's flags for when models are loaded."""
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None
        self._was_live = False
        self._placed: set[str] = set()
        ports = dict(zip(("http", "grpc", "metrics"), _free_ports(3), strict=True))
        self._command = [
            *_program(kind, on_cpu),
            f"--model-repository={repository}",
            *control,
            *(f"--{service}-port={port}" for service, port in ports.items()),
        ]
        probe = None if on_cpu else NvmlProbe(lambda: self._process.pid if self._process else None)
        super().__init__(kind, Endpoint(_LOOPBACK, ports[protocol], protocol), probe, on_cpu)

    def start(self) -> None:
        """Returns at once; the first `deploy` waits for the server."""
        # Python models would otherwise leave __pycache__ in the user's folders, through the links.
        environment = child_environment() | {"PYTHONDONTWRITEBYTECODE": "1"}
        if self.on_cpu:  # For the configs that name no device, and the code that chooses its own.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "analyzer.targets.watchdog", *self._command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )

    def stop(self) -> None:
        process, self._process = self._process, None
        self._deployed.clear()
        self._was_live = False
        if process is None:
            return
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_STOP_TIMEOUT_S)  # Closing its input tells the watchdog to end the server.
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def deploy(self, configs: Mapping[str, ModelConfig]) -> None:
        # After a lasting CUDA fault, the process goes on, but is no longer live.
        if self._process is None or self._process.poll() is not None or (self._was_live and not self.client.is_live()):
            self.stop()
            self.start()
        self.wait_until_live()
        try:
            super().deploy(configs)
        except UnreachableError as error:
            raise RepotoolError(self.death_notice() or str(error)) from error
        if self.kind == "embedded" and not self.on_cpu:
            self._tell_of_unused_gpu(configs)

    def _tell_of_unused_gpu(self, configs: Mapping[str, ModelConfig]) -> None:
        for name in sorted(configs.keys() - self._placed):
            self._placed.add(name)
            if leaves_device_open(configs[name]) and visible_gpus():
                served = self.served_config(name)
                if all(group.kind == group.KIND_CPU for group in served.instance_group):
                    _log.warning("%s", unused_gpu_notice(name))

    def unload(self, *, restart: bool) -> None:
        if restart:
            self.stop()
        while self._deployed and self.client.is_live():
            self.client.unload(self._deployed.popitem()[0])

    def has_loaded_cuda(self) -> bool | None:
        with suppress(psutil.Error):
            return any("libcuda.so" in part.path for each in self._processes() for part in each.memory_maps())
        return None

    def host_memory_mib(self) -> float | None:
        with suppress(psutil.Error):
            # The proportional size counts a library that several instances have loaded only once.
            sizes = [each.memory_full_info() for each in self._processes()]
            return sum(getattr(size, "pss", size.uss) for size in sizes) / (1 << 20) or None
        return None

    def _processes(self) -> list[psutil.Process]:
        return psutil.Process(self._process.pid).children(recursive=True) if self._process else []

    def death_notice(self) -> str | None:
        if self._process is None or self.client.is_live():
            return None
        try:
            status = self._process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return f"The server is no longer live: {self._last_words()}" if self._was_live else None
        if status == 128 + signal.SIGKILL:
            return "The server was killed, most likely for lack of memory."
        return f"The server exited with status {status}: {self._last_words()}"

    def _last_words(self) -> str:
        said = self._log.read_text(errors="replace") if self._log.is_file() else f"see {self._log}"
        return " | ".join(said.removeprefix(LOG_HEADING).strip().splitlines()[-_LOG_LINES_SHOWN:])

    def wait_until_live(self) -> None:
        assert self._process is not None
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self.client.is_live():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RepotoolError(self.death_notice() or "The server did not start.", f"Its log is {self._log}.")
            time.sleep(_POLL_S)
        self._was_live = True


@contextmanager
def local_target(
    kind: str, repository: Path, protocol: Protocol, on_cpu: bool, log: Path, control: Sequence[str] = _EXPLICIT
) -> Iterator[LocalTarget]:
    target = LocalTarget(kind, repository, protocol, on_cpu, log, control)
    try:
        if not is_stream(log):
            write_atomically(log, LOG_HEADING)
        target.start()
        yield target
    finally:
        target.client.close()
        target.stop()


def _program(kind: str, on_cpu: bool) -> Sequence[str]:
    if kind == "embedded":
        return [sys.executable, "-P", "-m", "repotool", "serve", *(["--device", "cpu"] if on_cpu else [])]
    program = shutil.which("tritonserver")
    if program is None:
        raise MissingDependencyError(
            "--target triton needs tritonserver, which is not on PATH.", "Add it, or use --target embedded."
        )
    return [program, *(f"--{service}-address={_LOOPBACK}" for service in ("http", "grpc", "metrics"))]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:  # All at once, so that they differ.
        sockets = [held.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]

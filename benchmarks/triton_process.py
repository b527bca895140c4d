"""The real `tritonserver` from PATH, on free loopback ports."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path


class Triton:
    def __init__(self, port: int) -> None:
        self.port = port

    def request(self, method: str, path: str, timeout: float = 60) -> tuple[int, bytes]:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        try:
            connection.request(method, path, body=b"" if method == "POST" else None)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def refusal(self, model: str, timeout: float = 60) -> str | None:
        """Load a model, and return why Triton refused it. Raises OSError if Triton hangs or dies."""
        status, body = self.request("POST", f"/v2/repository/models/{model}/load", timeout)
        return None if status == 200 else str(json.loads(body.decode(errors="replace"), strict=False)["error"])

    def is_ready(self) -> bool:
        with suppress(OSError):
            return self.request("GET", "/v2/health/ready")[0] == 200
        return False


@contextmanager
def running_triton(repository: Path, *flags: str) -> Iterator[Triton]:
    """Yields as soon as the server is ready."""
    program = shutil.which("tritonserver") or sys.exit("tritonserver is not on PATH.")
    with ExitStack() as probes:
        http, grpc = (probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2))
    command = [program, f"--model-repository={repository}", f"--http-port={http}", f"--grpc-port={grpc}", *flags]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([*command, "--allow-metrics=false"], stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        server, deadline = Triton(http), time.monotonic() + 300
        while not server.is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"tritonserver did not become ready on {repository}.")
            time.sleep(0.01)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its own group: any stub that a hung load left.
        process.wait()

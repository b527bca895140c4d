"""A real `repotool serve` process, on free ports."""

import http.client
import json
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.cli import REPOTOOL, free_port


def wait_until(condition, seconds=60):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


@dataclass
class RunningServer:
    process: subprocess.Popen
    repository: Path
    http: str  # HOST:PORT, as tritonclient takes it.
    grpc: str
    metrics: str
    log_path: Path

    def log(self):
        return self.log_path.read_text()

    def call(self, path, body=None, headers=None, method=None, address=None):
        """The status and body of one HTTP request: a POST if there is a body, which may be bytes or data for JSON."""
        connection = http.client.HTTPConnection(address or self.http, timeout=60)
        try:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def json(self, path, body=None):
        status, content = self.call(path, body)
        assert status == 200, content
        return json.loads(content or "null")

    def statistics(self, model):
        return self.json(f"/v2/models/{model}/stats")["model_stats"][-1]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        lines = self.call("/metrics", address=self.metrics)[1].decode().splitlines()
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        samples = [line for line in lines if line.startswith((f"{name}{{", f"{name} "))]
        return sum(float(line.split()[-1]) for line in samples if all(label in line for label in wanted))

    def is_live(self):
        assert self.process.poll() is None, self.log()
        with suppress(OSError):
            return self.call("/v2/health/live")[0] == 200
        return False


@contextmanager
def running_server(repository, *flags, command=(*REPOTOOL, "serve", "--exit-with-stdin")):
    """Yield the server once its models are loaded. With `command=["tritonserver"]` it is the real Triton."""
    ports = {}
    while len(set(ports.values())) < 3:
        ports = {name: free_port() for name in ("http", "grpc", "metrics")}
    arguments = [*command, f"--model-repository={repository}", *[f"--{n}-port={p}" for n, p in ports.items()], *flags]
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=log, stderr=log) as process,
    ):
        addresses = [f"127.0.0.1:{port}" for port in ports.values()]
        server = RunningServer(process, Path(repository), *addresses, Path(log.name))
        try:
            wait_until(server.is_live, 180)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()

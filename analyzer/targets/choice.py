"""From `--target` to a target."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from analyzer.targets.base import Target
from analyzer.targets.links import link_repository
from analyzer.targets.local import local_target
from analyzer.targets.remote import remote_target
from perf.endpoint import Endpoint, Protocol, Tls, parse_endpoint
from perf.gpu_telemetry import probe_for
from repotool.errors import RepotoolError
from repotool.gpus import Device
from repotool.repository import Model

_LOCAL_KINDS = ("embedded", "triton")


@dataclass(frozen=True)
class TargetChoice:
    kind: str = "embedded"
    protocol: Protocol = Protocol.HTTP
    on_cpu: bool = False
    endpoint: Endpoint | None = None  # Of a running server.
    metrics_url: str | None = None


def parse_target(
    text: str, protocol: Protocol | None, device: Device, headers: Sequence[str], tls: Tls, metrics_url: str | None
) -> TargetChoice:
    on_cpu = device is Device.CPU
    if text.lower() in _LOCAL_KINDS:
        return TargetChoice(text.lower(), protocol or Protocol.HTTP, on_cpu)
    if ":" not in text:  # A mistyped word must not be taken for a host to send load to.
        raise RepotoolError(f"--target {text!r} is not understood.", "Give embedded, triton, or a server's HOST:PORT.")
    endpoint = parse_endpoint(text, protocol, headers, tls)
    return TargetChoice("remote", endpoint.protocol, on_cpu, endpoint, metrics_url)


@contextmanager
def open_target(choice: TargetChoice, models: Sequence[Model], log: Path) -> Iterator[Target]:
    if choice.endpoint:
        names = [model.name for model in models]
        probe = probe_for(choice.endpoint, choice.metrics_url)
        with remote_target(choice.endpoint, names, probe, choice.on_cpu) as remote:
            yield remote
        return
    with tempfile.TemporaryDirectory(prefix="repotool-") as scratch:
        link_repository(models, Path(scratch), choice.on_cpu)
        with local_target(choice.kind, Path(scratch), choice.protocol, choice.on_cpu, log) as local:
            yield local

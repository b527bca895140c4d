"""Somebody's running server, which gets its own configs back however the experiment ends."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from analyzer.targets.base import Target
from perf.clients.base import Json, NoRouteError, RefusedError
from perf.endpoint import Endpoint
from perf.gpu_telemetry import GpuProbe
from repotool.config import ModelConfig
from repotool.errors import RepotoolError


class RemoteTarget(Target):
    def __init__(self, endpoint: Endpoint, gpu_probe: GpuProbe | None, on_cpu: bool) -> None:
        super().__init__("remote", endpoint, gpu_probe, on_cpu)
        self._originals: dict[str, Json | None] = {}  # None for a model that was not loaded.
        self._changed = False
        self._hidden: NoRouteError | None = None

    def remember(self, names: list[str]) -> None:
        """All before the first load, since loading an ensemble loads its members too."""
        self.client.server_metadata()
        try:
            for name in names:
                self._originals[name] = self.client.model_config(name) if self.client.is_model_ready(name) else None
        except NoRouteError as error:
            self._hidden = error

    def restore(self) -> None:
        if not self._changed:
            return
        failures = []
        for name, original in self._originals.items():
            try:
                self._restore(name, original)
            except RepotoolError as error:
                failures.append(f"{name} ({error.cause})")
        if failures:
            raise RepotoolError(
                f"The server at {self.endpoint.address} did not get its own config back for {', '.join(failures)}.",
                "Load each model again through the server's API, or restart the server.",
            )

    def _restore(self, name: str, original: Json | None) -> None:
        if original is None:
            self.client.unload(name)
            return
        self.client.load(name)
        if self.client.model_config(name) != original:  # It had been given an override, or its file has changed since.
            self.client.load(name, original)

    def _load(self, name: str, config: ModelConfig) -> None:
        if self._hidden:  # A config that could not be read could not be put back.
            raise self._hidden
        changed_before, self._changed = self._changed, True
        try:
            super()._load(name, config)
        except RefusedError as error:
            if changed_before or "explicit" not in error.cause:
                raise
            self._changed = False
            raise RepotoolError(
                f"The server at {self.endpoint.address} does not let configs be changed: {error}",
                "Start it with --model-control-mode=explicit.",
            ) from error


@contextmanager
def remote_target(
    endpoint: Endpoint, names: list[str], gpu_probe: GpuProbe | None, on_cpu: bool
) -> Iterator[RemoteTarget]:
    target = RemoteTarget(endpoint, gpu_probe, on_cpu)
    try:
        target.remember(names)
        yield target
    finally:
        with _uninterrupted():
            target.restore()
        target.client.close()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """An impatient second Ctrl-C must not leave a trial's config on the server."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)

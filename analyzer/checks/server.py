"""A server with a repository's models on it. One that somebody else started is only ever asked and sent requests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from analyzer.checks.selection import Selection
from analyzer.targets.base import Target
from analyzer.targets.choice import TargetChoice, open_target
from analyzer.targets.local import LocalTarget
from perf.clients.base import Client
from perf.workload import ModelInterface, describe_model, takes_binary
from repotool.config import ModelConfig, config_from_json, copy_config
from repotool.errors import RepotoolError
from repotool.repository import Model

_LONG_DELAY_US = 50_000


class NotServedError(RepotoolError):
    """The model did not load, or is not ready."""


@dataclass(frozen=True)
class Served:
    """A model as its server describes it."""

    client: Client
    interface: ModelInterface
    configs: Sequence[ModelConfig]  # Its own and those of the models it calls, where the server gives them.
    binary: bool  # The server takes binary tensors over HTTP.
    versions: Sequence[str] = ()  # Oldest first.

    @property
    def name(self) -> str:
        return self.interface.name


def describe_server(target: Target) -> str:
    metadata = target.client.server_metadata()
    name = f"{metadata.get('name')} {metadata.get('version')}" if metadata else "an unnamed server"
    return f"{name} ({target.kind}, {target.endpoint.protocol})"


def describe_served(client: Client, name: str, callees: Sequence[str]) -> Served:
    if not client.is_model_ready(name):
        if not client.server_metadata():  # Raises if it is the server that is missing.
            client.model_metadata(name)  # Raises if the address leads to no server's routes at all.
        raise NotServedError(f"The server says that {name!r} is not ready.", "Check that it is loaded.")
    configs = [config for each in [name, *callees] if (config := _served_config(client, each))]
    interface = describe_model(client, name)
    return Served(client, interface, configs, takes_binary(client, interface), _served_versions(client, name))


def _served_versions(client: Client, name: str) -> list[str]:
    """Empty where the server does not number them."""
    return sorted(filter(str.isdecimal, client.model_metadata(name).get("versions") or ()), key=int)


def _served_config(client: Client, name: str) -> ModelConfig | None:
    try:
        return config_from_json(client.model_config(name))
    except RepotoolError:  # Other KServe servers have no such route.
        return None


@dataclass(frozen=True)
class ModelServer:
    target: Target
    selection: Selection

    @property
    def is_ours(self) -> bool:
        return isinstance(self.target, LocalTarget)

    def describe(self) -> str:
        if self.is_ours:
            self.target.deploy({})
        return describe_server(self.target)

    def serve(self, name: str) -> Served:
        """Raises NotServedError."""
        needed = self.selection.needs[name]
        if self.is_ours:
            for model in needed:
                if model.errors:
                    raise NotServedError(f"Triton would refuse to load {model.name!r}: {model.errors[0]}")
            try:
                self._load(needed)
            except RepotoolError as error:
                raise NotServedError(self.target.death_notice() or f"It did not load: {error}") from error
        return describe_served(self.target.client, name, [model.name for model in needed[1:]])

    def unserved_versions(self, name: str) -> list[str]:
        """A sentence for the model, and for each that it calls, if the server lacks a version of the repository's."""
        found = []
        for model in self.selection.needs[name]:
            wanted = [str(version.number) for version in model.versions]
            served = _served_versions(self.target.client, model.name) if self.is_ready(model.name) else []
            if served and not set(wanted) <= set(served):
                here, there = ", ".join(wanted), ", ".join(served)
                found.append(f"The repository has version {here} of {model.name!r}, and the server runs {there}.")
        return found

    def is_ready(self, name: str) -> bool:
        return self.target.client.is_model_ready(name)

    def restart(self, name: str) -> None:
        """Serve the model from a new process, where the server is ours."""
        if isinstance(self.target, LocalTarget):
            self.target.stop()
            self.serve(name)

    @contextmanager
    def holding_batches_open(self, configs: Sequence[ModelConfig]) -> Iterator[None]:
        """Give these served configs a long queue delay, so that batches form however fast the models are."""
        assert self.is_ours
        self.target.deploy({config.name: _with_long_delay(config) for config in configs})
        try:
            yield
        finally:
            self.target.deploy({config.name: config for config in configs})

    def _load(self, models: Sequence[Model]) -> None:
        self.target.deploy({})  # Waits for the server, and starts it again if a model has brought it down.
        for model in reversed(models):
            if not self.is_ready(model.name):
                self.target.client.load(model.name)


def _with_long_delay(config: ModelConfig) -> ModelConfig:
    config = copy_config(config)
    sequences = config.sequence_batching
    if not (config.HasField("dynamic_batching") or sequences.HasField("oldest")):
        sequences.direct.minimum_slot_utilization = 1.0
        sequences.direct.max_queue_delay_microseconds = _LONG_DELAY_US
        return config
    batcher = config.dynamic_batching if config.HasField("dynamic_batching") else sequences.oldest
    batcher.ClearField("preferred_batch_size")
    batcher.max_queue_delay_microseconds = _LONG_DELAY_US
    return config


@contextmanager
def open_server(choice: TargetChoice, selection: Selection, log: Path) -> Iterator[ModelServer]:
    with open_target(choice, selection.everything, log) as target:
        yield ModelServer(target, selection)

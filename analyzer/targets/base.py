"""What every target can do. Configs reach all of them in one way: as overrides, through the load API."""

from collections.abc import Mapping

from perf.clients import open_client
from perf.clients.base import RefusedError
from perf.endpoint import Endpoint
from perf.gpu_telemetry import GpuProbe
from repotool.config import ModelConfig, config_from_json, override_json
from repotool.config.devices import moved_to_cpu


class Target:
    def __init__(self, kind: str, endpoint: Endpoint, gpu_probe: GpuProbe | None, on_cpu: bool) -> None:
        self.kind = kind
        self.endpoint = endpoint
        self.gpu_probe = gpu_probe
        self.on_cpu = on_cpu
        self.client = open_client(endpoint)
        self._deployed: dict[str, ModelConfig] = {}

    def deploy(self, configs: Mapping[str, ModelConfig]) -> None:
        """Serve these configs, loading only those that changed. Raises RepotoolError if one doesn't load."""
        for name, config in configs.items():
            if self._deployed.get(name) == config:
                continue
            self._deployed.pop(name, None)
            try:
                self._load(name, config)
            except RefusedError as error:
                raise RefusedError(f"The server could not load {name!r}: {error}") from error
            self._deployed[name] = config
            if config.HasField("ensemble_scheduling"):
                # Triton then reloads the members from their files, so those must come later in `configs`.
                for step in config.ensemble_scheduling.step:
                    self._deployed.pop(step.model_name, None)

    def served_config(self, name: str) -> ModelConfig:
        """As the server completed it."""
        return config_from_json(self.client.model_config(name))

    def unload(self, *, restart: bool) -> None:
        """Drop what is loaded, where that is ours to do. Caching allocators give memory back only at a `restart`."""

    def has_loaded_cuda(self) -> bool | None:
        """Whether any of the server's processes has, where they are ours."""
        return None

    def host_memory_mib(self) -> float | None:
        """Of the server's processes now, where they are ours."""
        return None

    def death_notice(self) -> str | None:
        """Why the server has stopped, if it has and we can tell."""
        return None

    def _load(self, name: str, config: ModelConfig) -> None:
        self.client.load(name, override_json(moved_to_cpu(config) if self.on_cpu else config))

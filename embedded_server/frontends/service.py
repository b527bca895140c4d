"""The server as both protocols present it. Answers are plain data, in the fields of the protocol's messages."""

from typing import Any

from embedded_server.backends.gpu_state import CUDA_IS_BROKEN
from embedded_server.control.manager import ModelManager
from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.reader import Reader
from embedded_server.frontends.shared_memory import SharedMemory
from embedded_server.options import ServerOptions
from embedded_server.scheduling.model import ServedModel
from repotool import __version__
from repotool.tensors.spec import TensorSpec

_EXTENSIONS = [
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
]


class Service:
    def __init__(self, models: ModelManager, options: ServerOptions) -> None:
        self.models = models
        self.limits = options.limits
        self.shared_memory = SharedMemory(options.allow_shared_memory)
        self.reader = Reader(options.limits.queued_bytes)
        self.draining = False

    @property
    def is_live(self) -> bool:
        return not CUDA_IS_BROKEN.is_set()

    @property
    def is_ready(self) -> bool:
        return self.is_live and not self.draining and self.models.is_ready

    def model_is_ready(self, name: str, version: str) -> bool:
        return not self.draining and self.models.catalog.is_ready(name, version)

    def find(self, name: str, version: str) -> ServedModel:
        """The model for a new request. Requests under way, which go on during a drain, ask the catalog instead."""
        if self.draining:
            raise _stopping()
        return self.models.catalog.find(name, version)

    def server_metadata(self) -> dict[str, Any]:
        extensions = _EXTENSIONS + (["system_shared_memory"] if self.shared_memory.allowed else [])
        return {"name": "repotool", "version": __version__, "extensions": extensions}

    def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        model = self.find(name, version)
        return {
            "name": model.name,
            "versions": [model.version] if version else [each.version for each in self.models.catalog.served(name)],
            "platform": model.config.platform or model.config.backend,
            "inputs": [_describe(spec) for spec in model.admission.inputs.values()],
            "outputs": [_describe(spec) for spec in model.admission.outputs.values()],
        }

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        """Of one version, of every version of one model, or with no name of all."""
        models = [model for model in self.models.catalog.served(name) if version in ("", model.version)]
        if name and not models:
            which = f"version {version} of '{name}'" if version else f"'{name}'"
            raise invalid(f"requested model {which} is not available")
        return {"model_stats": [{"name": m.name, "version": m.version, **m.statistics.describe()} for m in models]}

    async def load(self, name: str, config: str | None, files: dict[str, bytes]) -> None:
        if self.draining:
            raise _stopping()
        await self.models.load(name, config, files)


def _stopping() -> ServerError:
    return ServerError(ErrorStatus.UNAVAILABLE, "Server is stopping, and takes no new requests")


def _describe(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype.value, "shape": list(spec.shape)}

"""What the server asks of a backend, and what it offers in return. Backends know nothing of queues.

Each instance has a thread of its own, on which it is loaded, executed and closed, so it needs no lock and may keep a
CUDA device current. None of these calls is made on the event loop, unless the instance allows it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from prometheus_client import CollectorRegistry

from embedded_server.messages import Request, Response
from repotool.config import ModelConfig


@dataclass(frozen=True)
class ModelSource:
    config: ModelConfig  # Read it, never change it.
    folder: Path  # The model's folder, which holds the versions.
    version: int

    @property
    def version_folder(self) -> Path:
        return self.folder / str(self.version)


@dataclass(frozen=True)
class Placement:
    """Where one instance runs."""

    name: str  # As Triton names instances: GROUP_INDEX.
    kind: Literal["CPU", "GPU", "MODEL"]
    gpu: int = 0  # The CUDA ordinal, where the kind is GPU.
    profiles: tuple[str, ...] = ()  # The instance group's TensorRT profiles.


@dataclass(slots=True)
class BatchResult:
    """One response for each request, in order. It is None where a decoupled model answers through `Host.send`.

    The time of the call that is neither `input_ns` nor `output_ns` counts as inference.
    """

    responses: Sequence[Response | None]
    input_ns: int = 0
    output_ns: int = 0


class Host(Protocol):
    """The server, as a backend sees it. Every method may be called from any thread but the event loop's."""

    @property
    def metrics(self) -> CollectorRegistry:
        """Collectors registered here appear on the metrics port."""

    def send(self, request: Request, response: Response) -> None:
        """Deliver one response of a decoupled model, during or after `execute`. Each request needs a final one."""

    def submit(self, request: Request) -> None:
        """Send a request to any model, as a client would. Refusals, too, come through `request.respond`."""

    def cancel(self, request: Request) -> None:
        """Cancel a request that was given to `submit`."""

    def is_ready(self, name: str, version: str = "") -> bool: ...

    def load(self, name: str, config_json: str | None = None, files: dict[str, bytes] | None = None) -> None:
        """Block until the model is loaded. Raises ServerError."""

    def unload(self, name: str, *, dependents: bool = False) -> None: ...


class Instance(Protocol):
    # Whether any thread may call `execute`, one at a time, and a batch's rows alone decide how long that takes.
    may_run_on_loop: bool

    def execute(self, requests: Sequence[Request]) -> BatchResult:
        """Run one batch. An exception fails every request in it, and the instance stays in service.

        The requests have been checked against the config, and the scheduler has made sure that their shapes go
        together. Under the sequence batcher, `inputs` also holds controls and states, and `outputs` names the states,
        none of which need be among the config's inputs and outputs. A response may hold more outputs than were asked
        for: the server drops them. Its arrays must stay valid after the next call.
        """

    def close(self) -> None:
        """Release everything, GPU memory and processes included."""


class Backend(Protocol):
    def complete_config(self, source: ModelSource) -> ModelConfig:
        """The config with what only running the model's own code can add; most backends return `source.config`."""

    def load(self, source: ModelSource, placement: Placement, host: Host) -> Instance:
        """Raises RepotoolError, whose text becomes the reason why the model is unavailable."""

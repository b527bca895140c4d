"""What the HTTP and gRPC clients have in common."""

import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from repotool.errors import RepotoolError
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import Array

Json = dict[str, Any]
Parameters = Mapping[str, int | float | bool | str]
CONTROL_TIMEOUT_S = 60.0
ANSWER_TIMEOUT_S = 300.0
LOAD_TIMEOUT_S = 900.0
UNREACHABLE = "could not connect"  # How a sender's error begins when there is no server.
CREDENTIALS_HELP = "If it needs credentials, give them with --header 'Authorization: ...'."


class RefusedError(RepotoolError):
    """The server answered with an error."""


class NoRouteError(RefusedError):
    """The server lacks this route, or a proxy doesn't pass it on."""


class AccessError(RepotoolError):
    """A proxy wants credentials, or sends the client elsewhere. That says nothing about any model."""


class UnreachableError(RepotoolError):
    def __init__(self, address: str, protocol: str, reason: object) -> None:
        help = "Check that the server is running, and that the port is the one for this protocol."
        if re.search("certificate|peer name|hostname verification", str(reason), re.IGNORECASE):
            help = "Use the name that is in the server's certificate, and give a private authority with --tls-ca."
        super().__init__(f"No {protocol} answer from {address}: {reason}.", help)


class StuckModelError(UnreachableError):
    """The server answers other calls, so neither it nor the address is at fault."""

    def __init__(self, model: str, timeout: float) -> None:
        RepotoolError.__init__(
            self,
            f"{model!r} gave no answer in {timeout:g} s, though the server is live: the model is stuck or very slow.",
            "See what it is doing in the server's log. An earlier request may be holding its instances.",
        )


@dataclass(frozen=True)
class InferRequest:
    """`shared` holds the shared-memory parameters of each input or output that travels that way."""

    model: str
    inputs: Mapping[str, Array]
    version: str = ""
    parameters: Parameters = field(default_factory=dict)
    binary: bool = True  # False for an HTTP server that lacks the binary extension.
    outputs: tuple[str, ...] = ()
    shared: Mapping[str, Mapping[str, int | str]] = field(default_factory=dict)
    classes: int = 0  # Ask for the best classes of `outputs`, with their labels, in place of their values.


@dataclass(frozen=True)
class Answer:
    """`responses` has one entry, but for a decoupled model, which sends any number."""

    responses: Sequence[Mapping[str, Array]] = ()
    version: str = ""
    error: str | None = None


class Client(typing.Protocol):
    """Blocking calls, made outside the timed part of a run. Answers have the form of the HTTP protocol's JSON."""

    def server_metadata(self) -> Json:
        """Empty where a proxy passes only the models' routes."""

    def is_live(self) -> bool: ...
    def is_ready(self) -> bool: ...
    def is_model_ready(self, model: str, version: str = "") -> bool: ...
    def model_metadata(self, model: str, version: str = "") -> Json: ...
    def model_config(self, model: str, version: str = "") -> Json: ...
    def statistics(self, model: str = "") -> Json: ...
    def repository_index(self) -> list[Json]: ...
    def load(self, model: str, config: Json | None = None) -> None: ...
    def unload(self, model: str) -> None: ...
    def register_region(self, name: str, key: str, size: int) -> None: ...
    def unregister_region(self, name: str) -> None: ...
    def infer(self, request: InferRequest, timeout: float = CONTROL_TIMEOUT_S) -> None: ...
    def close(self) -> None: ...

    def exchange(self, requests: Sequence[InferRequest]) -> list[Answer]:
        """Send them all before reading any answer, so that they can share batches."""

    def exchange_streams(self, requests: Sequence[InferRequest], outputs: Sequence[TensorSpec]) -> list[Answer]:
        """The same for a decoupled model. `outputs` gives the types that HTTP's events leave out."""

    def encode(self, request: InferRequest) -> bytes:
        """All that this protocol's `Sender` needs to send the request."""

    def decode(self, kept: bytes) -> Answer:
        """The answer, to a request that succeeded, that a `Sender` kept."""


# Called with the request's number, and with the error's text if it failed.
OnAnswer = Callable[[int, str | None], None]
# Called with the request's number, and with each piece of its answer's body as that arrives.
OnData = Callable[[int, bytes], None]


class Sender(typing.Protocol):
    """Sends encoded requests from an event loop, as many at once as it is given."""

    async def connect(self, expected_in_flight: int) -> None: ...
    async def close(self) -> None: ...

    def send(self, number: int, payload: bytes, keep: bytearray | None = None) -> None:
        """The answer's bytes are added to `keep`, for `Client.decode`."""

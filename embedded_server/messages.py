"""A request and its responses, as frontends, schedulers and backends pass them on."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from embedded_server.errors import ServerError
from repotool.tensors.wire import Array

Parameters = dict[str, bool | int | float | str]


@dataclass(slots=True)
class Response:
    """Tensors in the shapes that the client sees: the config's `dims`, behind the batch axis if there is one."""

    outputs: dict[str, Array] = field(default_factory=dict)
    error: ServerError | None = None
    final: bool = True  # Only a decoupled model sends others. Its last may be empty: no outputs and no error.
    parameters: Parameters | None = None
    is_returned: bool = False  # An error that a Python model's `execute` returned, and did not raise.

    @property
    def is_empty(self) -> bool:
        return not self.outputs and self.error is None


def discard(response: Response) -> None:
    """The `respond` of a request that nobody waits for."""


@dataclass(slots=True, eq=False)
class Request:
    """`inputs` are read-only views of the received bytes, shaped as the client sent them, before any `reshape`.

    `respond` is called on the event loop with every response, the final one last and exactly once.
    """

    model_name: str
    inputs: dict[str, Array]
    respond: Callable[[Response], None]
    model_version: str = ""  # Empty for the latest. Admission fills in the version that answers.
    id: str = ""
    outputs: Sequence[str] = ()  # Empty for all. Admission fills in the names.
    parameters: Parameters = field(default_factory=dict)
    priority: int = 0
    timeout_us: int = 0
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    form: Hashable = None  # Shared only by requests whose tensors have the same names, shapes and sizes in bytes.

    # Set by the server.
    rows: int = 1  # The length of the batch axis; 1 for a model without one.
    shape_key: Hashable = None  # Equal for requests that can share a batch.
    size_bytes: int = 0
    queued_ns: int = 0
    compute_ns: tuple[int, int, int] = (0, 0, 0)  # Input, inference and output, of the batch that it ran in.
    cancelled: bool = False
    on_cancel: Callable[[], None] | None = None  # Set by whoever holds the request. Must not block.

    def cancel(self) -> None:
        """Ask for an early end. The request still gets its final response."""
        if not self.cancelled:
            self.cancelled = True
            notify = self.on_cancel
            if notify is not None:
                notify()

    def fail(self, error: ServerError) -> None:
        self.respond(Response(error=error))

"""The fixed limits on a request, under either protocol. `options.Limits` has those that flags set."""

from collections.abc import Mapping
from typing import Any

from embedded_server.errors import invalid

MAX_RANK = 32  # NumPy iterates over no more.
MAX_NESTING = 100
MAX_ENTRIES = 10_000  # Inputs, outputs and parameters together.
MAX_STRINGS = 1 << 20  # Each is a Python object, made on the event loop.
MAX_CONFIG_LENGTH = 1 << 20
# The most JSON or protobuf that the event loop reads itself, and so the most for a call that carries no tensors.
SMALL_BYTES = 256 * 1024
TOO_LARGE_FOR_CALL = f"this call takes a request of at most {SMALL_BYTES} bytes"


def check_entries(count: int) -> None:
    if count > MAX_ENTRIES:
        raise invalid(f"the request has more than {MAX_ENTRIES} inputs, outputs and parameters")


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise invalid(f"the shape of input '{name}' has {rank} dimensions, and the most is {MAX_RANK}")


def check_text(name: str, value: Any) -> None:
    """JSON can spell half of a surrogate pair, which no response can carry."""
    if type(value) is str and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(f"'{name}' is not valid UTF-8 text") from None


def read_load_parameters(parameters: Mapping[str, Any]) -> tuple[str | None, dict[str, bytes]]:
    """`config`, as JSON text, and a file's bytes under each `file:PATH`."""
    config = parameters.get("config")
    files = {key.removeprefix("file:"): value for key, value in parameters.items() if key.startswith("file:")}
    if not isinstance(config, str | None) or not all(isinstance(content, bytes) for content in files.values()):
        raise invalid("the load parameter 'config' must be a string, and each 'file:PATH' must be bytes")
    if config and len(config) > MAX_CONFIG_LENGTH:
        raise invalid(f"the load parameter 'config' is longer than {MAX_CONFIG_LENGTH} characters")
    return config, files

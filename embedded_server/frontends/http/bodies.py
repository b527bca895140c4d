"""Request and response bodies: compression, and JSON with the NaN and Infinity that Triton reads and writes."""

import json
import zlib
from typing import Any

import orjson

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.limits import check_text

_WINDOW_BITS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
_EITHER_FORMAT = zlib.MAX_WBITS | 32


def malformed(message: str) -> ServerError:
    """Triton answers JSON of the wrong form with a 500, and retry policies are written against that."""
    return ServerError(ErrorStatus.INTERNAL, message)


def inflate(data: bytes, encoding: bytes, limit: int) -> bytes | None:
    """None if it holds more than `limit` bytes."""
    if (encoding := encoding.strip().lower()) == b"identity":
        return data if len(data) <= limit else None
    if encoding not in _WINDOW_BITS:
        raise invalid(f"Unsupported Content-Encoding '{encoding.decode(errors='replace')}': use gzip or deflate")
    inflater = zlib.decompressobj(_EITHER_FORMAT)
    try:
        body = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise malformed(f"failed to decompress the request: {error}") from None
    if len(body) > limit:
        return None
    if not inflater.eof:
        raise malformed("failed to decompress the request: it is cut short")
    return body


def compress(body: bytes, accepted: bytes) -> tuple[bytes, bytes]:
    """The body in the encoding that `Accept-Encoding` weighs highest, and the header that says so."""
    best, best_weight = b"identity", 0.0
    for entry in accepted.lower().replace(b" ", b"").split(b","):
        encoding, _, quality = entry.partition(b";q=")
        weight = float(quality) if quality.replace(b".", b"", 1).isdigit() else 1.0
        if weight > best_weight and (encoding in _WINDOW_BITS or encoding == b"identity"):
            best, best_weight = encoding, weight
    if best == b"identity":
        return body, b""
    return zlib.compress(body, 1, _WINDOW_BITS[best]), b"Content-Encoding: %b\r\n" % best


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        content = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            content = json.loads(text.decode(errors="surrogateescape"))
        except (ValueError, RecursionError) as error:
            raise malformed(f"failed to parse the request JSON buffer: {error}") from None
    if type(content) is not dict:
        raise malformed("failed to parse the request JSON buffer: expected an object")
    return content


def member(parent: Any, name: str, kind: type, default: Any = None) -> Any:
    """A member of a JSON object. Without a default, it is required."""
    value = parent.get(name, default) if type(parent) is dict else None
    if type(value) is not kind:
        names = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}
        raise malformed(f"Unable to parse '{name}': expected {names[kind]}")
    if kind is str:
        check_text(name, value)
    return value

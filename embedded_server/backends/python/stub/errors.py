"""A model's errors. Where Triton's bindings refuse an argument, so do these: what runs here must run there."""

from embedded_server.errors import ErrorStatus


class TritonModelException(Exception):
    pass


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = ErrorStatus

    def __init__(self, message: str, code: ErrorStatus = ErrorStatus.INTERNAL) -> None:
        self._message = require_text(message, "TritonError's message")
        self._code = ErrorStatus(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorStatus:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def require_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return str(value)  # Not a subclass, which the server could not unpickle.
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    raise TypeError(f"{what} must be a str, not {type(value).__name__}")

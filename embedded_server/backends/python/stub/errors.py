"""A model's errors. Where Triton's bindings refuse an argument, so do these: what runs here must run there."""

from enum import IntEnum

from embedded_server.errors import ErrorStatus, ServerError


class TritonModelException(Exception):
    pass


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = ErrorCode

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        self._message = require_text(message, "TritonError's message")
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def to_server_error(error: TritonError) -> ServerError:
    return ServerError(ErrorStatus[error.code().name], error.message())


def from_server_error(error: ServerError) -> TritonError:
    return TritonError(error.cause, ErrorCode[error.status.name])


def require_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return str(value)  # Not a subclass, which the server could not unpickle.
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    raise TypeError(f"{what} must be a str, not {type(value).__name__}")

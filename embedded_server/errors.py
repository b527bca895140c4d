"""The errors that reach a client. Each frontend maps `ErrorStatus` to its own codes, in one place."""

from enum import IntEnum

from repotool.errors import RepotoolError


class ErrorStatus(IntEnum):
    """Triton's error classes, under the names and numbers that `TritonError` gives them in a Python model."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class ServerError(RepotoolError):
    def __init__(self, status: ErrorStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type["ServerError"], tuple[ErrorStatus, str]]:
        return ServerError, (self.status, self.cause)

    @classmethod
    def wrap(cls, error: BaseException) -> "ServerError":
        """Whatever a model or a runtime raised is the server's fault, as far as a client can tell."""
        if isinstance(error, ServerError):
            return error
        if isinstance(error, MemoryError):
            return out_of_memory()
        return cls(ErrorStatus.INTERNAL, str(error) or type(error).__name__)


def out_of_memory() -> ServerError:
    return ServerError(ErrorStatus.UNAVAILABLE, "the server has too little memory for this request")


def invalid(message: str) -> ServerError:
    return ServerError(ErrorStatus.INVALID_ARG, message)

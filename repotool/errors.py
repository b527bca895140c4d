"""The errors that libraries raise, and the exit statuses that commands choose."""

from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    COULD_NOT_RUN = 2
    INCONCLUSIVE = 3
    INTERRUPTED = 130


class RepotoolError(Exception):
    """Something that the user can fix. `cause` names the file and the fault; `help` says what to do."""

    def __init__(self, cause: str, help: str = "") -> None:
        super().__init__(cause, help)
        self.cause = cause
        self.help = help

    def __str__(self) -> str:
        return f"{self.cause} {self.help}".rstrip()


class MissingDependencyError(RepotoolError):
    """An optional package is needed and is not installed."""

"""The errors that libraries raise, and the exit statuses that commands choose."""

from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    COULD_NOT_RUN = 2
    INCONCLUSIVE = 3
    INTERRUPTED = 130


class RepotoolError(Exception):
    """Something that the user can mend. `cause` names the file and the fault; `mend` says what to do."""

    def __init__(self, cause: str, mend: str = "") -> None:
        super().__init__(cause, mend)
        self.cause = cause
        self.mend = mend

    def __str__(self) -> str:
        return f"{self.cause} {self.mend}".rstrip()


class MissingDependencyError(RepotoolError):
    """An optional package is needed and is not installed."""

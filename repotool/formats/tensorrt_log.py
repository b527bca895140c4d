"""The logger that a process gives TensorRT, and the errors that it has been told."""

import logging
import threading
from collections import deque
from functools import cache
from typing import Any

_log = logging.getLogger(__name__)
_errors = threading.local()


def take_errors() -> str:
    """What TensorRT has logged on this thread since it was last asked. It returns only False or None itself."""
    return " ".join(vars(_errors).pop("recent", ())) or "It gave no reason."


@cache
def shared_logger(trt: Any) -> Any:
    """One for the process, because TensorRT keeps the first that it is given."""

    class RuntimeLogger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                vars(_errors).setdefault("recent", deque(maxlen=3)).append(message)
            elif int(severity) == int(trt.ILogger.Severity.WARNING):
                _log.warning("TensorRT: %s", message)

    logger = RuntimeLogger()
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    return logger

"""What a model may ask of the server besides inference: logging, metrics and model control."""

import logging
from collections.abc import Mapping, Sequence
from enum import IntEnum

from embedded_server.backends.python.stub.errors import TritonModelException, require_text
from embedded_server.backends.python.stub.link import link


class LogLevel(IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: LogLevel = LogLevel.INFO) -> None:
        link().send("log", (int(level), require_text(message, "A log message")))

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, LogLevel.VERBOSE)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, LogLevel.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, LogLevel.ERROR)


setattr(Logger, "LogLevel", LogLevel)  # noqa: B010  # In the class's body it would hide the annotation.


class MetricKind(IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


class Metric:
    """The value lives in the server, where the instances of a model share it."""

    def __init__(self, handle: int, kind: MetricKind) -> None:
        self._handle = handle
        self._kind = kind

    def increment(self, value: float) -> None:
        self._allow("increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if value < 0 and self._kind is MetricKind.COUNTER:
            raise TritonModelException("A COUNTER can only be incremented by non-negative values.")
        link().send("metric", (self._handle, "increment", float(value)))

    def set(self, value: float) -> None:
        self._allow("set", MetricKind.GAUGE)
        link().send("metric", (self._handle, "set", float(value)))

    def observe(self, value: float) -> None:
        self._allow("observe", MetricKind.HISTOGRAM)
        link().send("metric", (self._handle, "observe", float(value)))

    def value(self) -> float:
        self._allow("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return float(link().call("metric_value", self._handle))

    def _allow(self, operation: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"A {self._kind.name} does not support {operation}().")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name = require_text(name, "A metric's name")
        self._description = require_text(description, "A metric's description")
        self._kind = MetricKind(kind)

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None) -> Metric:
        if (buckets is not None) != (self._kind is MetricKind.HISTOGRAM):
            raise TritonModelException("A HISTOGRAM needs buckets, and no other kind of metric takes them.")
        bounds = [float(bound) for bound in ([] if buckets is None else buckets)]
        if bounds != sorted(set(bounds)):
            raise TritonModelException("A HISTOGRAM's buckets must be strictly increasing.")
        pairs = {str(key): str(value) for key, value in (labels or {}).items()}
        handle = link().call("open_metric", self._name, self._description, self._kind.name.lower(), pairs, bounds)
        return Metric(handle, self._kind)


def get_model_dir() -> str:
    return link().model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(link().call("is_ready", str(model_name), str(model_version)))


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    link().call("load", str(model_name), config or None, dict(files) if files else None)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    link().call("unload", str(model_name), bool(unload_dependents))

"""The metrics that Python models define. A series is shared by all who open it, and goes when the last has ended."""

import bisect
import itertools
import math
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from embedded_server.errors import invalid

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")


@dataclass(eq=False)
class Series:
    name: str
    description: str
    kind: str
    labels: dict[str, str]
    bounds: list[float]
    users: int = 0
    value: float = 0.0  # For a histogram, the sum.
    counts: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.bounds = [*(bound for bound in self.bounds if bound != math.inf), math.inf]
        self.counts = [0] * len(self.bounds)

    def add_samples(self, family: Metric) -> None:
        if self.kind != "histogram":
            family.add_sample(self.name, self.labels, self.value)
            return
        for bound, count in zip(self.bounds, itertools.accumulate(self.counts), strict=True):
            limit = "+Inf" if bound == math.inf else f"{bound:.15g}"
            family.add_sample(f"{self.name}_bucket", {**self.labels, "le": limit}, count)
        family.add_sample(f"{self.name}_count", self.labels, sum(self.counts))
        family.add_sample(f"{self.name}_sum", self.labels, self.value)


class ModelMetrics(Collector):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._series: list[Series] = []

    def open(self, wanted: Series) -> Series:
        if bad := [name for name in (wanted.name, *wanted.labels) if not _NAME.fullmatch(name)]:
            raise invalid(f"{bad[0]!r} is not a valid name for a metric or a label")
        with self._lock:
            family = [series for series in self._series if series.name == wanted.name]
            if family and family[0].kind != wanted.kind:
                raise invalid(f"the metric '{wanted.name}' already exists, as a {family[0].kind}")
            series = next((series for series in family if series.labels == wanted.labels), wanted)
            if series is wanted:
                self._series.append(series)
            series.users += 1
            return series

    def update(self, series: Series, operation: str, value: float) -> None:
        with self._lock:
            series.value = value if operation == "set" else series.value + value
            if operation == "observe":
                series.counts[bisect.bisect_left(series.bounds, value)] += 1

    def release(self, series: Series) -> None:
        with self._lock:
            series.users -= 1
            if not series.users:
                self._series.remove(series)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        with self._lock:
            for series in self._series:
                if series.name not in families:
                    families[series.name] = _family(series)
                series.add_samples(families[series.name])
        yield from families.values()


def _family(series: Series) -> Metric:
    if series.kind != "counter":
        return Metric(series.name, series.description, series.kind)
    # prometheus_client adds _total to every counter's name, and Triton leaves names as the model gave them.
    name = series.name.removesuffix("_total")
    return Metric(name, series.description, "unknown" if name == series.name else "counter")


_collectors: WeakKeyDictionary[CollectorRegistry, ModelMetrics] = WeakKeyDictionary()
_registering = threading.Lock()


def model_metrics(registry: CollectorRegistry) -> ModelMetrics:
    with _registering:
        if registry not in _collectors:
            _collectors[registry] = ModelMetrics()
            registry.register(_collectors[registry])
        return _collectors[registry]

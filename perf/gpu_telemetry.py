"""GPU memory, use and power during a run: through NVML, or from the metrics of a remote server."""

import statistics
import threading
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, TypeVar

import psutil
import pynvml
from prometheus_client.parser import text_string_to_metric_families

from perf.endpoint import Endpoint
from perf.measurement import GpuUse
from repotool.errors import RepotoolError
from repotool.gpus import nvml_session, visible_gpus

_T = TypeVar("_T")
_INTERVAL_S = 0.2
_METRICS_TIMEOUT_S = 3.0
_MIB = 1 << 20


@dataclass(frozen=True)
class GpuSample:
    """Over all the GPUs: memory and power are sums, and utilization is a mean."""

    memory_bytes: float | None
    memory_source: str
    utilization: float | None
    power_watts: float | None


GpuProbe = Callable[[], GpuSample | None]


class NvmlProbe:
    """Make it before the server starts, so that it can note what the devices held when idle."""

    def __init__(self, server_pid: Callable[[], int | None] | None = None) -> None:
        self._gpus = visible_gpus()
        self._server_pid = server_pid
        with nvml_session():
            self._idle_bytes = _used_bytes(self._handles()) if server_pid else None

    def __call__(self) -> GpuSample | None:
        if not self._gpus:
            return None
        with nvml_session():
            handles = self._handles()
            utilization = _total(handles, lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
            milliwatts = _total(handles, pynvml.nvmlDeviceGetPowerUsage)
            return GpuSample(
                *self._memory(handles),
                utilization=utilization and utilization / 100 / len(handles),
                power_watts=milliwatts and milliwatts / 1000,
            )

    def _handles(self) -> list[Any]:
        return [pynvml.nvmlDeviceGetHandleByIndex(gpu.nvml_index) for gpu in self._gpus]

    def _memory(self, handles: Sequence[Any]) -> tuple[float | None, str]:
        family = _process_family(self._server_pid() if self._server_pid else None)
        own = [
            process.usedGpuMemory
            for handle in handles
            for process in _supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
            if process.pid in family
        ]
        if own and None not in own:
            return sum(own), "the server's processes"
        # In a container NVML gives the host's process ids, or none.
        used = _used_bytes(handles)
        if used is None or self._idle_bytes is None:
            return used, "the whole device"
        return max(0.0, used - self._idle_bytes), "the device's change from idle"


def _supported(query: Callable[[Any], _T], handle: Any) -> _T | None:
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None


def _total(handles: Sequence[Any], query: Callable[[Any], float]) -> float | None:
    values = [value for handle in handles if (value := _supported(query, handle)) is not None]
    return sum(values) if values else None


def _used_bytes(handles: Sequence[Any]) -> float | None:
    return _total(handles, lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used)


def _process_family(pid: int | None) -> set[int]:
    with suppress(psutil.Error):
        if pid is not None:
            return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    return set()


class MetricsProbe:
    """Reads Triton's `nv_gpu_*` metrics, with the headers and TLS settings of the server's endpoint."""

    def __init__(self, url: str, endpoint: Endpoint) -> None:
        url = url if "://" in url else f"{'https' if endpoint.tls else 'http'}://{url}"
        self._url = url if url.count("/") > 2 else f"{url}/metrics"
        self._endpoint = endpoint
        try:
            self._scrape()
        except (OSError, ValueError, HTTPException) as error:
            raise RepotoolError(f"No metrics at {self._url}: {error}.", "Triton serves them on port 8002.") from error

    def __call__(self) -> GpuSample | None:
        try:
            values = self._scrape()
        except (OSError, ValueError, HTTPException):
            return None
        memory, use, power = (values[f"nv_gpu_{name}"] for name in ("memory_used_bytes", "utilization", "power_usage"))
        if not (memory or use or power):
            return None
        return GpuSample(
            sum(memory) if memory else None,
            "the whole device, from the server's metrics",
            _mean(use),
            sum(power) if power else None,
        )

    def _scrape(self) -> dict[str, list[float]]:
        tls = self._endpoint.tls
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls.context() if tls else None)
        )
        request = urllib.request.Request(self._url, headers=dict(self._endpoint.headers))
        with direct.open(request, timeout=_METRICS_TIMEOUT_S) as response:
            text = response.read().decode()
        values = defaultdict(list)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                values[sample.name].append(sample.value)
        return values


def probe_for(endpoint: Endpoint, metrics_url: str | None) -> GpuProbe | None:
    """For a server that somebody else started. This machine's GPUs say nothing about a server on another."""
    if metrics_url:
        return MetricsProbe(metrics_url, endpoint)
    return NvmlProbe() if endpoint.host in ("localhost", "::1") or endpoint.host.startswith("127.") else None


@contextmanager
def sampling(probe: GpuProbe | None) -> Iterator[list[GpuSample]]:
    """Yield a list that fills with samples while the block runs."""
    samples: list[GpuSample] = []
    if probe is None:
        yield samples
        return
    stop = threading.Event()

    def sample_until_stopped() -> None:
        while True:
            stopping = stop.wait(_INTERVAL_S)  # One last sample, so that even the shortest run has one.
            if sample := probe():
                samples.append(sample)
            if stopping:
                return

    thread = threading.Thread(target=sample_until_stopped, daemon=True)
    with nvml_session():  # Held open, since each first start of NVML takes tens of milliseconds.
        thread.start()
        try:
            yield samples
        finally:
            stop.set()
            thread.join()


def gpu_use(samples: Sequence[GpuSample]) -> GpuUse | None:
    if not samples:
        return None
    peak = max(samples, key=lambda sample: sample.memory_bytes or 0)
    return GpuUse(
        memory_mib=None if peak.memory_bytes is None else peak.memory_bytes / _MIB,
        memory_source=None if peak.memory_bytes is None else peak.memory_source,
        utilization=_mean([sample.utilization for sample in samples]),
        power_watts=_mean([sample.power_watts for sample in samples]),
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None

"""GPU memory, use and power during a run: through NVML, or from the metrics of a remote server."""

import itertools
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

import psutil
import pynvml
from prometheus_client.parser import text_string_to_metric_families

from perf.clients.http_client import HttpClient
from perf.endpoint import Endpoint, Tls
from perf.measurement import GpuUse
from repotool.errors import RepotoolError
from repotool.gpus import Gpu, nvml_session, visible_gpus

_T = TypeVar("_T")
_INTERVAL_S = 0.2
_METRICS_TIMEOUT_S = 3.0
_MIB = 1 << 20
OWN_PROCESSES = "the server's processes"
# Reads the cards that the server uses: the memory of the fullest, their mean utilization, and their summed power.
GpuProbe = Callable[[], GpuUse | None]


@dataclass(frozen=True)
class _CardReading:
    """None stands for what the card doesn't report."""

    used_bytes: float | None
    utilization: float | None
    power_watts: float | None
    processes: dict[int, float | None]  # The bytes of each, by its id.


class NvmlProbe:
    """Make it before the server starts, so that it can note what the cards held when idle."""

    def __init__(self, server_pid: Callable[[], int | None] | None = None) -> None:
        self._gpus = visible_gpus()
        self._server_pid = server_pid
        self._idle = self._read() if server_pid else []

    def __call__(self) -> GpuUse | None:
        cards = self._read()
        if not cards:
            return None
        if self._server_pid is None:
            return _whole_device([card for card in cards if card.processes] or cards)
        family = _process_family(self._server_pid())
        own = [[size for pid, size in card.processes.items() if pid in family] for card in cards]
        used = [index for index, sizes in enumerate(own) if sizes]
        if used and not any(None in sizes for sizes in own):
            fullest = max(sum(filter(None, sizes)) for sizes in own)
            return _sample([cards[index] for index in used], fullest, OWN_PROCESSES)
        used = used or self._with_unknown_newcomers(cards)
        if not used and family and any(card.processes for card in cards):
            return _sample([], 0, OWN_PROCESSES)
        return self._change_from_idle(cards, used)

    def _read(self) -> list[_CardReading]:
        with nvml_session():
            return [_read_card(gpu) for gpu in self._gpus]

    def _with_unknown_newcomers(self, cards: Sequence[_CardReading]) -> list[int]:
        """In a container NVML gives the host's process ids, so a new one that doesn't exist here may be the server."""
        return [
            index
            for index, (card, idle) in enumerate(zip(cards, self._idle, strict=True))
            if not all(map(psutil.pid_exists, card.processes.keys() - idle.processes.keys()))
        ]

    def _change_from_idle(self, cards: Sequence[_CardReading], used: Sequence[int]) -> GpuUse:
        """Where NVML lists no process at all, the server's cards are taken to be those whose memory grew."""
        growth = {
            index: max(0.0, now - before)
            for index in used or range(len(cards))
            if (now := cards[index].used_bytes) is not None and (before := self._idle[index].used_bytes) is not None
        }
        if not growth:
            return _whole_device([cards[index] for index in used] or cards)
        own = [cards[index] for index in used or filter(growth.get, growth)]
        return _sample(own, max(growth.values()), "the device's change from idle")


def _read_card(gpu: Gpu) -> _CardReading:
    if (handle := _supported(Gpu.handle, gpu)) is None:  # The card is lost.
        return _CardReading(None, None, None, {})
    memory = _supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _supported(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _supported(pynvml.nvmlDeviceGetPowerUsage, handle)
    processes = _supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return _CardReading(
        None if memory is None else memory.used,
        None if rates is None else rates.gpu / 100,
        None if milliwatts is None else milliwatts / 1000,
        {process.pid: process.usedGpuMemory for process in processes},
    )


def _whole_device(cards: Sequence[_CardReading], source: str = "the whole device") -> GpuUse:
    fullest = max((card.used_bytes for card in cards if card.used_bytes is not None), default=None)
    return _sample(cards, fullest, source)


def _sample(cards: Sequence[_CardReading], memory_bytes: float | None, source: str) -> GpuUse:
    power = [card.power_watts for card in cards if card.power_watts is not None]
    mib, origin = (None, None) if memory_bytes is None else (memory_bytes / _MIB, source)
    return GpuUse(mib, origin, _mean([card.utilization for card in cards]), sum(power) if power else None)


def _supported(query: Callable[[Any], _T], handle: Any) -> _T | None:
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None


def _process_family(pid: int | None) -> set[int]:
    with suppress(psutil.Error):
        if pid is not None:
            return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    return set()


class MetricsProbe:
    """Reads Triton's `nv_gpu_*` metrics, with the headers and TLS settings of the server's endpoint."""

    def __init__(self, url: str, endpoint: Endpoint) -> None:
        url = url if "://" in url else f"{'https' if endpoint.tls else 'http'}://{url}"
        url = url if url.count("/") > 2 else f"{url}/metrics"
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("that is not an HTTP address")
            tls = (endpoint.tls or Tls()) if parts.scheme == "https" else None
            port = parts.port or (443 if tls else 80)
            self._client = HttpClient(Endpoint(parts.hostname, port, headers=endpoint.headers, tls=tls))
            self._path = f"{parts.path}?{parts.query}" if parts.query else parts.path
            self._scrape()
        except (RepotoolError, ValueError) as error:
            reason = (error.cause if isinstance(error, RepotoolError) else str(error)).rstrip(".")
            raise RepotoolError(f"No metrics at {url}: {reason}.", "Triton serves them on port 8002.") from error

    def __call__(self) -> GpuUse | None:
        try:
            values = self._scrape()
        except (RepotoolError, ValueError):
            return None
        memory, use, power = (values[f"nv_gpu_{name}"] for name in ("memory_used_bytes", "utilization", "power_usage"))
        cards = [_CardReading(used, busy, watts, {}) for used, busy, watts in itertools.zip_longest(memory, use, power)]
        return _whole_device(cards, "the whole device, from the server's metrics") if cards else None

    def _scrape(self) -> dict[str, list[float]]:
        text = self._client.fetch(self._path, _METRICS_TIMEOUT_S).decode()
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
def sampling(probe: GpuProbe | None) -> Iterator[list[GpuUse]]:
    """Yield a list that fills with samples while the block runs."""
    samples: list[GpuUse] = []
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


def gpu_use(samples: Sequence[GpuUse]) -> GpuUse | None:
    if not samples:
        return None
    return replace(
        max(samples, key=lambda sample: sample.memory_mib or 0),
        utilization=_mean([sample.utilization for sample in samples]),
        power_watts=_mean([sample.power_watts for sample in samples]),
    )


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None

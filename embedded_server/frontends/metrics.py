"""Triton's Prometheus metrics. They are written here, since prometheus_client would add `_total` to its counters."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import get_args

import psutil
import pynvml

from embedded_server.scheduling.model import ServedModel
from embedded_server.scheduling.statistics import FailureReason
from repotool.gpus import Gpu, nvml_session

CONTENT_TYPE = b"text/plain; charset=utf-8"
_Sample = tuple[Mapping[str, str], float]


def _micros(phase: str) -> Callable[[ServedModel], float]:
    return lambda model: model.statistics.phases[phase].ns // 1000


def _count(phase: str) -> Callable[[ServedModel], float]:
    return lambda model: model.statistics.phases[phase].count


_MODEL_METRICS: list[tuple[str, str, str, Callable[[ServedModel], float]]] = [
    ("nv_inference_request_success", "counter", "Requests that succeeded", _count("success")),
    ("nv_inference_count", "counter", "Rows inferred, cache hits excluded", lambda model: model.statistics.rows),
    ("nv_inference_exec_count", "counter", "Batches executed", lambda model: model.statistics.executions),
    ("nv_inference_request_duration_us", "counter", "Time from admission to response", _micros("success")),
    ("nv_inference_queue_duration_us", "counter", "Time waiting for an instance", _micros("queue")),
    ("nv_inference_compute_input_duration_us", "counter", "Time gathering inputs", _micros("compute_input")),
    ("nv_inference_compute_infer_duration_us", "counter", "Time in the model", _micros("compute_infer")),
    ("nv_inference_compute_output_duration_us", "counter", "Time scattering outputs", _micros("compute_output")),
    ("nv_inference_pending_request_count", "gauge", "Requests not yet executing", lambda m: m.scheduler.pending),
    ("nv_model_load_duration_secs", "gauge", "Time taken to load and warm up", lambda model: model.load_seconds),
]
_CACHE_METRICS = [
    ("nv_cache_num_hits_per_model", "Cache hits", _count("cache_hit")),
    ("nv_cache_hit_duration_per_model", "Microseconds spent on hits", _micros("cache_hit")),
    ("nv_cache_num_misses_per_model", "Cache misses", _count("cache_miss")),
    ("nv_cache_miss_duration_per_model", "Microseconds spent on misses", _micros("cache_miss")),
]
_GPU_METRICS: list[tuple[str, str, str, Callable[[object], float]]] = [
    ("nv_gpu_utilization", "gauge", "GPU use, 0 to 1", lambda h: pynvml.nvmlDeviceGetUtilizationRates(h).gpu / 100),
    ("nv_gpu_memory_total_bytes", "gauge", "GPU memory", lambda h: pynvml.nvmlDeviceGetMemoryInfo(h).total),
    ("nv_gpu_memory_used_bytes", "gauge", "GPU memory in use", lambda h: pynvml.nvmlDeviceGetMemoryInfo(h).used),
    ("nv_gpu_power_usage", "gauge", "Watts drawn", lambda h: pynvml.nvmlDeviceGetPowerUsage(h) / 1e3),
    ("nv_gpu_power_limit", "gauge", "Watts allowed", lambda h: pynvml.nvmlDeviceGetPowerManagementLimit(h) / 1e3),
    ("nv_energy_consumption", "counter", "Joules used", lambda h: pynvml.nvmlDeviceGetTotalEnergyConsumption(h) / 1e3),
]


def model_metrics(models: list[ServedModel]) -> Iterator[str]:
    """Call on the event loop."""
    labelled = [(_labels(model), model) for model in models]
    for name, kind, summary, read in _MODEL_METRICS:
        yield from _family(name, kind, summary, [(labels, read(model)) for labels, model in labelled])
    failures = [
        ({**labels, "reason": reason}, model.statistics.failures[reason])
        for labels, model in labelled
        for reason in get_args(FailureReason)
    ]
    yield from _family("nv_inference_request_failure", "counter", "Requests that failed", failures)
    for name, summary, read in _CACHE_METRICS:
        yield from _family(name, "counter", summary, [(labels, read(m)) for labels, m in labelled if m.cache])


def cpu_metrics() -> Iterator[str]:
    """Use is averaged since the same thread's last call."""
    memory = psutil.virtual_memory()
    yield from _family("nv_cpu_utilization", "gauge", "CPU use, 0 to 1", [({}, psutil.cpu_percent() / 100)])
    yield from _family("nv_cpu_memory_total_bytes", "gauge", "Memory", [({}, memory.total)])
    yield from _family("nv_cpu_memory_used_bytes", "gauge", "Memory in use", [({}, memory.total - memory.available)])


def gpu_metrics(gpus: list[Gpu]) -> list[str]:
    """Blocks on the driver, so call off the event loop. What a card doesn't report is left out."""
    lines: list[str] = []
    with nvml_session() as usable:
        for name, kind, summary, read in _GPU_METRICS if usable else []:
            samples: list[_Sample] = []
            for gpu in gpus:
                with suppress(pynvml.NVMLError):
                    samples.append(({"gpu_uuid": gpu.uuid}, read(gpu.handle())))
            lines += _family(name, kind, summary, samples)
    return lines


def _labels(model: ServedModel) -> dict[str, str]:
    tags = {f"_{key}": value for key, value in model.config.metric_tags.items() if f"_{key}".isidentifier()}
    return {**tags, "model": model.name, "version": model.version}


def _family(name: str, kind: str, summary: str, samples: Iterable[_Sample]) -> Iterator[str]:
    for index, (labels, value) in enumerate(samples):
        if not index:
            yield f"# HELP {name} {summary}\n# TYPE {name} {kind}\n"
        pairs = ",".join(f'{key}="{_escape(text)}"' for key, text in sorted(labels.items()))
        yield f"{name}{{{pairs}}} {value}\n" if pairs else f"{name} {value}\n"


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")

"""A stand-in for NVML, for machines without a GPU: one card, unless a test adds to `cards`.

It shows that our code handles NVML's answers, and nothing about a real driver: `pytest -m gpu` does that.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import psutil

MIB = 1 << 20


@dataclass
class Card:
    used: int = 500 * MIB
    processes: dict | None = None  # The bytes of each, by its id. Without it, every process holds 100 MiB.
    percent_busy: int = 40
    has_power: bool = True
    uuid: str = "GPU-stand-in"


cards = [Card()]


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(cards)


def nvmlDeviceGetHandleByIndex(index):
    return cards[index]


def nvmlDeviceGetName(handle):
    return "NVML stand-in"


def nvmlDeviceGetUUID(handle):
    return handle.uuid


def nvmlDeviceGetCudaComputeCapability(handle):
    return 9, 0


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=8192 * MIB, used=handle.used, free=8192 * MIB - handle.used)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=handle.percent_busy, memory=10)


def nvmlDeviceGetPowerUsage(handle):
    if not handle.has_power:
        raise NVMLError("Not Supported")
    return 120_000


def nvmlDeviceGetComputeRunningProcesses(handle):
    held = dict.fromkeys(psutil.pids(), 100 * MIB) if handle.processes is None else handle.processes
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in held.items()]


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)

    def unsupported(*arguments):
        raise NVMLError("Not Supported")

    return unsupported

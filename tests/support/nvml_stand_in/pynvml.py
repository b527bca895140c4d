"""A stand-in for NVML, for machines without a GPU: one card, unless a test adds to `cards`.
In another process, STAND_IN_CUDA gives the driver's CUDA version, and STAND_IN_SM the card's capability.

It shows that our code handles NVML's answers, and nothing about a real driver: `pytest -m gpu` does that.
"""

import os
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace

import psutil

MIB = 1 << 20
NVML_DEVICE_MIG_ENABLE = 1
_serials = count()


@dataclass
class Card:
    used: int = 500 * MIB
    processes: dict | None = None  # The bytes of each, by its id. Without it, every process holds 100 MiB.
    percent_busy: int = 40
    has_power: bool = True
    uuid: str = field(default_factory=lambda: f"GPU-{next(_serials):08}")
    slices: list | None = None  # With MIG on: a Card for each place, or None where it is empty.
    is_lost: bool = False


cards = [Card(uuid="GPU-stand-in")]


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(cards)


def nvmlSystemGetDriverVersion():
    return "1.0"


def nvmlSystemGetCudaDriverVersion():
    return int(os.environ.get("STAND_IN_CUDA", 13000))


def nvmlDeviceGetHandleByIndex(index):
    return _reachable(cards[index])


def nvmlDeviceGetHandleByUUID(uuid):
    devices = (each for card in cards for each in [card, *(card.slices or ())])
    return _reachable(next((each for each in devices if each and each.uuid == uuid), None))


def _reachable(card):
    if card is None or card.is_lost:
        raise NVMLError("GPU is lost" if card else "Not Found")
    return card


def nvmlDeviceGetMigMode(handle):
    if handle.slices is None:
        raise NVMLError("Not Supported")
    return [NVML_DEVICE_MIG_ENABLE] * 2


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return len(handle.slices)


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    return _reachable(handle.slices[index])


def nvmlDeviceGetName(handle):
    return "NVML stand-in"


def nvmlDeviceGetUUID(handle):
    return handle.uuid


def nvmlDeviceGetCudaComputeCapability(handle):
    return divmod(int(os.environ.get("STAND_IN_SM", 90)), 10)


def nvmlDeviceGetMemoryInfo(handle):
    if handle.slices is not None:
        raise NVMLError("Insufficient Permissions")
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

"""A stand-in for NVML, for machines without a GPU: one card, on which every process holds 100 MiB.

It shows that our code handles NVML's answers, and nothing about a real driver: `pytest -m gpu` does that.
"""

from types import SimpleNamespace

import psutil

MIB = 1 << 20
card = SimpleNamespace(used=500 * MIB, shows_processes=True, has_power=True)


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return 1


def nvmlDeviceGetHandleByIndex(index):
    return card


def nvmlDeviceGetName(handle):
    return "NVML stand-in"


def nvmlDeviceGetUUID(handle):
    return "GPU-stand-in"


def nvmlDeviceGetCudaComputeCapability(handle):
    return 9, 0


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=8192 * MIB, used=handle.used, free=8192 * MIB - handle.used)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=40, memory=10)


def nvmlDeviceGetPowerUsage(handle):
    if not handle.has_power:
        raise NVMLError("Not Supported")
    return 120_000


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid, usedGpuMemory=100 * MIB) for pid in psutil.pids() if handle.shows_processes]


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)

    def unsupported(*arguments):
        raise NVMLError("Not Supported")

    return unsupported

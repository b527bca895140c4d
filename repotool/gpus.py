"""The NVIDIA GPUs of this machine, through NVML, which loads no CUDA context and is safe without a driver."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

import pynvml


class Device(StrEnum):
    """The values of `--device`."""

    AUTO = "auto"
    CPU = "cpu"


@dataclass(frozen=True)
class Gpu:
    nvml_index: int
    name: str
    uuid: str
    memory_bytes: int
    compute_capability: int  # 89 for SM 8.9.


@contextmanager
def nvml_session() -> Iterator[bool]:
    """Yield whether NVML can be used inside the block."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        pynvml.nvmlShutdown()


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA will use, in the order of its ordinals. Empty without a driver."""
    with nvml_session() as usable:
        gpus = [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())] if usable else []
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None:
        return gpus
    chosen = []
    for entry in (entry.strip() for entry in selection.split(",")):
        matches = [gpu for gpu in gpus if entry == str(gpu.nvml_index) or (entry and gpu.uuid.startswith(entry))]
        if not matches:
            break  # CUDA, too, stops at the first entry that names no device.
        chosen.append(matches[0])
    return chosen


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError:  # Cards with unified memory report none.
        memory = 0
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return Gpu(index, name, uuid, memory, major * 10 + minor)

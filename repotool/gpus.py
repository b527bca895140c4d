"""The NVIDIA GPUs of this machine, through NVML, which loads no CUDA context and is safe without a driver."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import pynvml


class Device(StrEnum):
    """The values of `--device`."""

    AUTO = "auto"
    CPU = "cpu"


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one."""

    selector: str  # What CUDA_VISIBLE_DEVICES calls it.
    name: str
    uuid: str
    memory_bytes: int
    compute_capability: int  # 89 for SM 8.9.

    def handle(self) -> Any:
        """NVML's, inside a session."""
        return pynvml.nvmlDeviceGetHandleByUUID(self.uuid)


@dataclass(frozen=True)
class GpuDriver:
    version: str
    cuda: tuple[int, int]  # The newest that it runs.

    def __str__(self) -> str:
        return f"{self.version}, for CUDA {self.cuda[0]}.{self.cuda[1]}"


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


def installed_driver() -> GpuDriver | None:
    with nvml_session() as usable, suppress(pynvml.NVMLError):
        if usable:
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()
            return GpuDriver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))
    return None


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA will use. Its ordinals are in this order under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    cards: list[list[Gpu]] = []
    with nvml_session() as usable:
        for index in range(pynvml.nvmlDeviceGetCount() if usable else 0):
            with suppress(pynvml.NVMLError):  # The card is lost, or forbidden to us, and CUDA doesn't count it.
                cards.append(_devices_of(pynvml.nvmlDeviceGetHandleByIndex(index), len(cards)))
    gpus = [gpu for card in cards for gpu in card]
    if (selection := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = {str(number): card[0] for number, card in enumerate(cards) if card} | {gpu.uuid: gpu for gpu in gpus}
        gpus = list(_selected(selection, names))
    # A process that is offered slices can count only on the first, and on no whole card beside it.
    return [gpu for gpu in gpus if gpu.uuid.startswith("MIG-")][:1] or gpus


def _selected(selection: str, names: dict[str, Gpu]) -> Iterator[Gpu]:
    for entry in map(str.strip, selection.split(",")):
        is_uuid = entry.startswith(("GPU-", "MIG-"))  # Which may be cut short.
        gpu = next((gpu for name, gpu in names.items() if name == entry or (is_uuid and name.startswith(entry))), None)
        if gpu is None:
            return  # CUDA, too, stops at the first entry that names no device.
        yield gpu


def _devices_of(card: Any, number: int) -> list[Gpu]:
    """The card, or else its slices."""
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    try:
        is_split = pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError:  # Most cards have no MIG.
        is_split = False
    if not is_split:
        return [_describe(card, str(number), major * 10 + minor)]
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError):  # An empty place, or another container's slice.
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
            slices.append(_describe(handle, pynvml.nvmlDeviceGetUUID(handle), major * 10 + minor))
    return slices


def _describe(handle: Any, selector: str, compute_capability: int) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError:  # Cards with unified memory report none.
        memory = 0
    return Gpu(selector, pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle), memory, compute_capability)

"""A CUDA stream with its buffers, through the driver's API, which works beside any version of the CUDA runtime."""

import ctypes
import importlib
import re
from contextlib import suppress
from typing import Any

import numpy as np

from repotool.extras import require
from repotool.runtimes.base import ModelRunError
from repotool.runtimes.staging import Staging, grown_size
from repotool.tensors.wire import Array

# By cuda.h, a context is of no more use after one of these.
_LASTING = re.compile(
    "CUDA_ERROR_(ASSERT|CONTAINED|ECC_UNCORRECTABLE|HARDWARE_STACK_ERROR|ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION"
    "|INVALID_ADDRESS_SPACE|INVALID_PC|LAUNCH_FAILED|LAUNCH_TIMEOUT|MISALIGNED_ADDRESS|TENSOR_MEMORY_LEAK)"
)


def sleep_while_waiting(gpu: int) -> None:
    """For every library in the process. By default a wait spins, and so each busy instance takes a core."""
    with suppress(ImportError, RuntimeError):  # No bindings, or no driver for them: loading the model will say more.
        driver = importlib.import_module("cuda.bindings.driver")
        driver.cuInit(0)
        status, device = driver.cuDeviceGet(gpu)
        if status == driver.CUresult.CUDA_SUCCESS:
            driver.cuDevicePrimaryCtxSetFlags(device, driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC.value)


def lasting_fault() -> str | None:
    """The fault that has ruined this thread's CUDA context, if one has. Asking waits for nothing."""
    with suppress(ImportError, RuntimeError):
        driver = importlib.import_module("cuda.bindings.driver")
        (status,) = driver.cuStreamQuery(driver.CU_STREAM_PER_THREAD)
        return status.name if _LASTING.fullmatch(status.name) else None
    return None


class CudaStream:
    """Buffers have names, and grow on demand. They must not be in use when they do: call `wait` after each batch."""

    def __init__(self, gpu: int) -> None:
        self._driver = driver = require("cuda.bindings.driver", "gpu", "Running a TensorRT engine")
        self._device_buffers: dict[str, tuple[int, int]] = {}  # Address and size.
        self._host_buffers: dict[str, int] = {}
        self.staging = Staging(self._allocate_pinned)
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", gpu)
        # The primary context is the one that the CUDA runtime, and so TensorRT, uses for the device.
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self.make_current()
        self._stream = self._call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self.handle = int(self._stream)

    def make_current(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def device_buffer(self, name: str, size: int, *, exact: bool = False) -> int:
        """The address of at least `size` bytes. It is never null, which TensorRT refuses even for an empty tensor."""
        address, capacity = self._device_buffers.get(name, (0, -1))
        if capacity < size:
            if address:
                del self._device_buffers[name]
                self._call("cuMemFree", address)
            capacity = max(1, size) if exact else grown_size(size)
            address = int(self._call("cuMemAlloc", capacity))
            self._device_buffers[name] = (address, capacity)
        return address

    def reserve(self, name: str, size: int) -> None:
        """Both of the name's buffers, at just this size."""
        self.device_buffer(name, size, exact=True)
        self.staging.reserve(name, size)

    def upload(self, name: str, array: Array) -> int:
        """Queue a copy to the name's buffer on the device, and return its address."""
        pinned = self.staging.pinned(name, array)
        address = self.device_buffer(name, pinned.nbytes)
        if pinned.nbytes:
            self._call("cuMemcpyHtoDAsync", address, pinned.ctypes.data, pinned.nbytes, self._stream)
        return address

    def download(self, address: int, pinned: Array) -> None:
        if pinned.nbytes:
            self._call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, pinned.nbytes, self._stream)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        """Errors are passed over: after a fault on the device every call fails, and there is nothing more to do."""
        self.staging.clear()
        while self._device_buffers:
            self._driver.cuMemFree(self._device_buffers.popitem()[1][0])
        while self._host_buffers:
            self._driver.cuMemFreeHost(self._host_buffers.popitem()[1])
        self._driver.cuStreamDestroy(self._stream)
        self._driver.cuDevicePrimaryCtxRelease(self._device)

    def _allocate_pinned(self, name: str, size: int) -> Array:
        if name in self._host_buffers:
            self._call("cuMemFreeHost", self._host_buffers.pop(name))
        address = self._host_buffers[name] = int(self._call("cuMemHostAlloc", size, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise ModelRunError(f"CUDA's {function} failed with {status.name}.")
        return results[0] if results else None

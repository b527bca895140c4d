"""A CUDA stream with its buffers, through the driver's API, which works beside any version of the CUDA runtime."""

import ctypes
from typing import Any

import numpy as np

from repotool.extras import require
from repotool.runtimes.base import ModelRunError
from repotool.runtimes.staging import Staging, grown_size
from repotool.tensors.wire import Array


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

    def device_buffer(self, name: str, size: int) -> int:
        """The address of at least `size` bytes. It is never null, which TensorRT refuses even for an empty tensor."""
        address, capacity = self._device_buffers.get(name, (0, -1))
        if capacity < size:
            if address:
                del self._device_buffers[name]
                self._call("cuMemFree", address)
            address = int(self._call("cuMemAlloc", grown_size(size)))
            self._device_buffers[name] = (address, grown_size(size))
        return address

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

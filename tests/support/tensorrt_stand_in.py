"""Stand-ins for CUDA's driver and a TensorRT engine. They show our own logic, and nothing about a card.

They work on real addresses in host memory, and take their enums and base classes from the real libraries. As on a
card, queued work is done only when its stream is waited for, memory runs out, and a device fault lasts.
"""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import driver

FATAL = -666.0  # An input with this value is an illegal access on the device.
OK = driver.CUresult.CUDA_SUCCESS
PROFILES = [[(1,), (2,), (4,)], [(2,), (500,), (1000,)]]


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


class StandInDriver:
    CUresult, CUstream_flags, CUctx_flags = driver.CUresult, driver.CUstream_flags, driver.CUctx_flags
    CU_STREAM_PER_THREAD = driver.CU_STREAM_PER_THREAD

    def __init__(self):
        self.allocated, self.queued, self.status, self.capacity, self.flags = {}, [], OK, 1 << 20, 0

    def cuMemAlloc(self, size, flags=0):
        if size + sum(map(len, self.allocated.values())) > self.capacity:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        memory = np.zeros(size, np.uint8)
        self.allocated[memory.ctypes.data] = memory
        return self.status, memory.ctypes.data

    def cuMemFree(self, address):
        del self.allocated[address]
        return (self.status,)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.queued.append(lambda: np.copyto(self.allocated[target][:size], self.allocated[source][:size]))
        return (self.status,)

    cuMemHostAlloc, cuMemFreeHost, cuMemcpyDtoHAsync = cuMemAlloc, cuMemFree, cuMemcpyHtoDAsync

    def cuStreamSynchronize(self, stream):
        while self.queued:
            self.queued.pop(0)()
        return (self.status,)

    def cuDevicePrimaryCtxSetFlags(self, device, flags):
        self.flags = flags
        return (OK,)

    def _report(self, _):
        return (self.status,)

    def _give_handle(self, _):
        return self.status, 1

    cuInit = cuCtxSetCurrent = cuStreamQuery = cuStreamDestroy = cuDevicePrimaryCtxRelease = _report
    cuDeviceGet = cuDevicePrimaryCtxRetain = cuStreamCreate = _give_handle


class StandInContext:
    """doubled = 2 * x, and positive = x[x > 0], whose size depends on the data."""

    def __init__(self, rig):
        self.rig, self.profile, self.shape, self.addresses = rig, 0, (-1,), {}

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile
        return True

    def set_input_shape(self, name, shape):
        self.shape = shape
        return True

    def get_tensor_shape(self, name):
        return trt.Dims((-1,) if name == "positive" else self.shape)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self.allocator = allocator
        return True

    def execute_async_v3(self, stream):
        self.rig.runs.append(self.profile)
        self.rig.driver.queued.append(lambda: self._compute(stream))
        return True

    def _compute(self, stream):
        x = floats_at(self.addresses["x"], *self.shape)
        if FATAL in x:
            self.rig.driver.status = driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
            return
        floats_at(self.addresses["doubled"], len(x))[:] = 2 * x
        kept = x[x > 0]
        floats_at(self.allocator.reallocate_output_async("positive", 0, x.nbytes, 256, stream), len(kept))[:] = kept
        self.allocator.notify_shape("positive", trt.Dims(kept.shape))


def stand_in_engine(rig):
    return SimpleNamespace(
        num_io_tensors=3,
        num_optimization_profiles=len(PROFILES),
        get_tensor_name=["x", "doubled", "positive"].__getitem__,
        get_tensor_dtype=lambda name: trt.DataType.FLOAT,
        get_tensor_format=lambda name: trt.TensorFormat.LINEAR,
        get_tensor_location=lambda name: trt.TensorLocation.DEVICE,
        get_tensor_mode=lambda name: trt.TensorIOMode.INPUT if name == "x" else trt.TensorIOMode.OUTPUT,
        get_tensor_shape=lambda name: trt.Dims((-1,)),
        get_tensor_profile_shape=lambda name, index: [trt.Dims(shape) for shape in PROFILES[index]],
        create_execution_context=lambda: StandInContext(rig),
    )


def install(set_attribute=setattr, set_item=dict.__setitem__):
    """Put them in the libraries' place."""
    rig = SimpleNamespace(driver=StandInDriver(), runs=[])
    loader = SimpleNamespace(deserialize_cuda_engine=lambda _: stand_in_engine(rig))
    set_attribute(trt, "Runtime", lambda logger: loader)
    set_item(sys.modules, "cuda.bindings.driver", rig.driver)
    return rig

"""The TensorRT runtime's own logic, with stand-ins for the driver and the engine. This is no test of TensorRT.

The stand-ins work on real addresses in host memory, and take their enums and base classes from the real libraries.
"""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from repotool.errors import RepotoolError
from repotool.runtimes import tensorrt

trt = pytest.importorskip("tensorrt_rtx")
driver = pytest.importorskip("cuda.bindings.driver")
OK = driver.CUresult.CUDA_SUCCESS
PROFILES = [[(1,), (2,), (4,)], [(2,), (500,), (1000,)]]


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


class StandInDriver:
    CUresult, CUstream_flags = driver.CUresult, driver.CUstream_flags

    def __init__(self):
        self.allocated = {}

    def cuMemAlloc(self, size, flags=0):
        memory = np.zeros(size, np.uint8)
        self.allocated[memory.ctypes.data] = memory
        return OK, memory.ctypes.data

    def cuMemFree(self, address):
        del self.allocated[address]
        return (OK,)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.allocated[target][:size] = self.allocated[source][:size]
        return (OK,)

    cuMemHostAlloc, cuMemFreeHost, cuMemcpyDtoHAsync = cuMemAlloc, cuMemFree, cuMemcpyHtoDAsync

    def __getattr__(self, name):
        getattr(driver, name)
        return lambda *_: (OK, 1)


class StandInContext:
    """doubled = 2 * x, and positive = x[x > 0], whose size depends on the data."""

    def __init__(self, runs):
        self.runs, self.profile, self.shape, self.addresses = runs, 0, (-1,), {}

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
        self.runs.append(self.profile)
        x = floats_at(self.addresses["x"], *self.shape)
        floats_at(self.addresses["doubled"], len(x))[:] = 2 * x
        kept = x[x > 0]
        floats_at(self.allocator.reallocate_output_async("positive", 0, x.nbytes, 256, stream), len(kept))[:] = kept
        self.allocator.notify_shape("positive", trt.Dims(kept.shape))
        return True


def stand_in_engine(runs):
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
        create_execution_context=lambda: StandInContext(runs),
    )


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = SimpleNamespace(driver=StandInDriver(), runs=[], plan=tmp_path / "model.plan")
    rig.plan.write_bytes(b"vtrt")
    loader = SimpleNamespace(deserialize_cuda_engine=lambda _: stand_in_engine(rig.runs))
    monkeypatch.setattr(trt, "Runtime", lambda logger: loader)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", rig.driver)
    monkeypatch.setattr(tensorrt, "require_gpu", lambda *_: None)
    return rig


def test_the_stand_ins_use_only_names_that_tensorrt_has():
    assert set(vars(stand_in_engine([]))) <= set(dir(trt.ICudaEngine))
    assert {name for name in vars(StandInContext) if name[0] != "_"} <= set(dir(trt.IExecutionContext))


def test_buffers_grow_are_reused_and_are_all_freed(rig):
    with tensorrt.TensorRtRuntime(rig.plan, profiles=(0, 1)) as runtime:
        batches = [np.arange(size, dtype=np.float32) - 1 for size in (1, 3, 900, 4)]
        results = [runtime.run({"x": x}) for x in batches]
        buffers = set(rig.driver.allocated)
        staged = runtime.input_buffer("x", (2,), np.dtype(np.float32))
        staged[:] = [7, 8]
        assert runtime.run({"x": staged}, ["doubled"])["doubled"].tolist() == [14, 16]
        assert set(rig.driver.allocated) == buffers
    for x, result in zip(batches, results, strict=True):
        assert (result["doubled"].tolist(), result["positive"].tolist()) == ((2 * x).tolist(), x[x > 0].tolist())
    assert rig.runs == [0, 0, 1, 0, 0]
    assert not rig.driver.allocated


@pytest.mark.parametrize(
    ("x", "cause"),
    [(np.zeros(5, np.float32), r"shape \[5\], and the plan was built for \[1\] to \[4\]"), (np.zeros(2), "as float32")],
)
def test_an_input_that_the_plan_cannot_take_never_reaches_it(rig, x, cause):
    with tensorrt.TensorRtRuntime(rig.plan) as runtime, pytest.raises(RepotoolError, match=cause):
        runtime.run({"x": x})
    assert not rig.runs


def test_a_profile_that_the_plan_lacks_is_refused(rig):
    with pytest.raises(RepotoolError, match="no profile 2"):
        tensorrt.TensorRtRuntime(rig.plan, profiles=(2,))

"""The TensorRT runtime's own logic, and the server's, on stand-ins. This is no test of TensorRT."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from analyzer.targets.local import local_target
from embedded_server.backends import native
from embedded_server.backends.interface import ModelSource, Placement
from perf.clients.base import InferRequest
from perf.endpoint import Protocol
from repotool.config import parse_config
from repotool.errors import RepotoolError
from repotool.formats.reading import read_signature
from repotool.formats.tensorrt_log import shared_logger
from repotool.runtimes import tensorrt
from tests.support.cli import stand_in_gpu

trt = pytest.importorskip("tensorrt_rtx")
stand_in = pytest.importorskip("tests.support.tensorrt_stand_in")


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = stand_in.install(monkeypatch.setattr, monkeypatch.setitem)
    rig.plan = tmp_path / "model.plan"
    rig.plan.write_bytes(b"vtrt")
    monkeypatch.setattr(tensorrt, "require_gpu", lambda *_: None)
    return rig


def test_the_stand_ins_use_only_names_that_tensorrt_has():
    assert set(vars(stand_in.stand_in_engine(None))) <= set(dir(trt.ICudaEngine))
    assert {name for name in vars(stand_in.StandInContext) if name[0] != "_"} <= set(dir(trt.IExecutionContext))


def test_buffers_are_allocated_at_load_and_freed_if_memory_runs_out(rig):
    with tensorrt.TensorRtRuntime(rig.plan, profiles=(0, 1)):
        assert [len(each) for each in rig.driver.allocated.values()] == [4000] * 4
    rig.driver.capacity = 10_000
    with pytest.raises(RepotoolError, match="OUT_OF_MEMORY"):
        tensorrt.TensorRtRuntime(rig.plan, profiles=(1,))
    assert not rig.driver.allocated


@pytest.mark.parametrize("protocol", [Protocol.HTTP, pytest.param(Protocol.GRPC, marks=pytest.mark.integration)])
def test_a_lasting_fault_makes_the_server_not_live_and_it_is_restarted(tmp_path, monkeypatch, protocol):
    (version := tmp_path / "models" / "m" / "1").mkdir(parents=True)
    (version / "model.plan").write_bytes(b"vtrt")
    (tmp_path / "sitecustomize.py").write_text("from tests.support.tensorrt_stand_in import install\ninstall()\n")
    variables = stand_in_gpu()
    for name, value in (variables | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{variables['PYTHONPATH']}"}).items():
        monkeypatch.setenv(name, value)
    tensor = "data_type: TYPE_FP32 dims: -1"
    config = f'backend: "tensorrt" input {{ name: "x" {tensor} }} output {{ name: "doubled" {tensor} }}'
    config += f' output {{ name: "positive" {tensor} }}'

    def ask(*values):
        (answer,) = target.client.exchange([InferRequest("m", {"x": np.array(values, np.float32)})])
        return answer.error

    with local_target("embedded", tmp_path / "models", protocol, False, tmp_path / "log") as target:
        target.deploy({"m": parse_config(config)})
        assert "the plan was built for" in ask(*range(5))
        assert target.client.is_live()
        assert ask(stand_in.FATAL)
        assert (target.client.is_live(), target.client.is_ready()) == (False, False)
        assert "CUDA_ERROR_ILLEGAL_ADDRESS" in target.death_notice()
        target.deploy({"m": parse_config(config)})
        assert not ask(1)


def test_an_instance_on_a_gpu_sleeps_while_it_waits(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "visible_gpus", lambda: ["a stand-in"])
    backend = native.NativeBackend(lambda *_: tensorrt.TensorRtRuntime(rig.plan))
    backend.load(ModelSource(parse_config(""), tmp_path, 1), Placement("m_0", "GPU"), None).close()
    assert rig.driver.flags == rig.driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC.value


def test_reading_a_plan_uses_the_logger_that_lasts_and_gives_tensorrts_reason(rig, monkeypatch):
    def refusing(logger):
        assert logger is shared_logger(trt)
        logger.log(trt.ILogger.Severity.ERROR, "Built for another GPU.")
        return SimpleNamespace(deserialize_cuda_engine=lambda _: None)

    monkeypatch.setattr(trt, "Runtime", refusing)
    monkeypatch.setattr("repotool.gpus.visible_gpus", lambda: ["a stand-in"])
    with pytest.raises(RepotoolError, match="Built for another GPU"):
        read_signature(rig.plan)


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

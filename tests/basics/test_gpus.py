"""Finding the cards, and a first run on a machine that has only a driver. NVML is a stand-in."""

import json
import os
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import onnxruntime
import pytest

import repotool.gpus
from repotool.doctor import probe_worker
from repotool.doctor.probes import ProbeStatus, probe
from repotool.errors import RepotoolError
from repotool.gpus import visible_gpus
from repotool.runtimes import onnx
from tests.support import engine_models
from tests.support.cli import run_repotool, stand_in_gpu
from tests.support.nvml_stand_in import pynvml as stand_in
from tests.support.nvml_stand_in.pynvml import Card
from tests.support.server import running_server

A, B, LOST = Card(uuid="GPU-aa"), Card(uuid="GPU-bb"), Card(is_lost=True)
SPLIT = Card(slices=[None, Card(uuid="MIG-11"), Card(uuid="MIG-22")])


@pytest.mark.parametrize(
    ("cards", "selection", "expected"),
    [
        ([A, B], None, ["GPU-aa", "GPU-bb"]),
        ([A, B], "1,GPU-a", ["GPU-bb", "GPU-aa"]),
        ([A, B], "1,7,0", ["GPU-bb"]),
        ([A, B], "", []),
        ([LOST, B], None, ["GPU-bb"]),
        ([A, LOST], "0", ["GPU-aa"]),
        ([A, SPLIT], "MIG-22", ["MIG-22"]),
        ([A, SPLIT], "0", ["GPU-aa"]),
        ([A, SPLIT], "1", ["MIG-11"]),
        ([SPLIT], None, ["MIG-11"]),
        ([Card(slices=[None])], None, []),
    ],
)
def test_the_gpus_are_those_that_cuda_will_use(monkeypatch, cards, selection, expected):
    monkeypatch.setattr(repotool.gpus, "pynvml", stand_in)
    monkeypatch.setattr(stand_in, "cards", cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection or "")
    if selection is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [(gpu.uuid, gpu.memory_bytes) for gpu in visible_gpus()] == [(uuid, 8 << 30) for uuid in expected]


@pytest.mark.integration
def test_the_quickstart_runs_on_the_cpu_and_says_how_to_use_the_card(tmp_path):
    grid = "--max-batch-sizes 8 --instances 1 --threads 1 --queue-delays 0 --preferred-sizes none"
    flags = f"--slo-p95 500ms --rate 20 --budget 40s {grid} --out".split()
    environment = os.environ | stand_in_gpu(STAND_IN_CUDA="12040")
    run = run_repotool("analyze", engine_models.chain(tmp_path).model, *flags, tmp_path / "out", env=environment)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("'chain' runs on the CPU") == 1
    assert "[gpu-cu12]" in run.stderr
    assert json.loads((tmp_path / "out" / "result.json").read_text())["setup"]["device"] == "cpu"


def test_only_a_model_that_names_no_device_goes_to_the_cpu(tmp_path, monkeypatch):
    for name, config in {"open": "", "bound": "instance_group { kind: KIND_GPU }"}.items():
        (folder := tmp_path / "models" / name / "1").mkdir(parents=True)
        engine_models.chain(tmp_path).model.rename(folder / "model.onnx")
        (folder.parent / "config.pbtxt").write_text(f'backend: "onnxruntime" {config}')
    for name, value in stand_in_gpu(STAND_IN_CUDA="11080").items():
        monkeypatch.setenv(name, value)
    with running_server(tmp_path / "models", "--exit-on-error=false") as server:
        assert server.json("/v2/models/open/config")["instance_group"][0]["kind"] == "KIND_CPU"
        assert server.call("/v2/models/bound/ready")[0] == 400
        assert "'open' runs on the CPU" in server.log()
        assert "the driver is 1.0, for CUDA 11.8. Update the driver" in " ".join(server.log().split())


def test_onnx_runtimes_probe_names_a_driver_that_is_too_old(monkeypatch):
    for name, value in stand_in_gpu(STAND_IN_CUDA="11080").items():
        monkeypatch.setenv(name, value)
    outcome, detail = probe("onnx")
    assert outcome is ProbeStatus.FAILED
    assert "the driver is 1.0, for CUDA 11.8" in detail


@pytest.mark.integration
def test_doctor_names_what_a_card_lacks_and_passes_nothing_on_it():
    run = run_repotool("doctor", "--run", env=os.environ | stand_in_gpu(STAND_IN_CUDA="12040", STAND_IN_SM="80"))
    assert run.returncode == 1
    assert re.search(r"^ok +driver +1.0, for CUDA 12.4$", run.stdout, re.M)
    assert re.search(r"^failed +ONNX Runtime .*(is built for CUDA 13|could not start).*\[gpu-cu12\]", run.stdout, re.M)
    assert re.search(r"^skipped +TensorRT FP8 +FP8 needs SM 89", run.stdout, re.M)
    assert "passed" not in run.stdout


@pytest.mark.parametrize(("factor", "passes"), [(1.001, True), (1.1, False), (float("nan"), False)])
def test_a_probe_fails_where_the_gpu_disagrees_with_the_cpu(monkeypatch, factor, passes):
    def open_on(gpu):
        return nullcontext(SimpleNamespace(run=lambda inputs: {"y": inputs["x"] * (1 if gpu is None else factor)}))

    monkeypatch.setattr(probe_worker, "visible_gpus", lambda: ["a stand-in"])
    with nullcontext() if passes else pytest.raises(RepotoolError, match="which is over"):
        assert "on the GPU" in probe_worker.compare_with_cpu(open_on)


def test_a_provider_that_cannot_start_is_named_and_prints_nothing(tmp_path, monkeypatch, capsys):
    (tmp_path / "tensorrt.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    monkeypatch.setattr(onnx, "require_gpu", lambda *_: None)
    monkeypatch.setattr(onnx, "_preload_cuda", onnx._preload_cuda.__wrapped__)
    with pytest.raises(RepotoolError, match=r"\[gpu(-cu12)?\]"):
        onnx.OnnxRuntime(engine_models.chain(tmp_path).model, onnx.OnnxOptions(gpu=0, tensorrt={}))
    assert sys.modules.pop("tensorrt")  # Which loads the libraries that the provider needs.
    assert capsys.readouterr().out == ""


def test_an_onnx_batch_never_waits_for_the_whole_device(tmp_path, monkeypatch):
    case, open_session = engine_models.chain(tmp_path), onnx._open_session
    monkeypatch.setattr(onnx, "_open_session", lambda ort, model, _: open_session(ort, model, onnx.OnnxOptions()))
    for wait in ("synchronize_inputs", "synchronize_outputs"):
        monkeypatch.delattr(onnxruntime.IOBinding, wait)
    (result,) = onnx.OnnxRuntime(case.model, onnx.OnnxOptions(gpu=0)).run(case.samples()).values()
    assert result == pytest.approx(engine_models.run_onnx(case.model, case.samples()), abs=1e-5)

"""Finding the cards, and a first run on a machine that has only a driver. NVML is a stand-in."""

import json
import os

import pytest

import repotool.gpus
from repotool.gpus import visible_gpus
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
    assert run.returncode in (0, 3), run.stderr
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

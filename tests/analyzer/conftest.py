import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.cli import run_repotool
from tests.support.sleepy_models import write_sleepy

STAND_IN_GPU = {"PYTHONPATH": str(Path(__file__).parents[1] / "support" / "nvml_stand_in"), "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="session")
def analyze():
    def run(path, out, *flags, stand_in_gpu=False, status=0):
        environment = os.environ | (STAND_IN_GPU if stand_in_gpu else {})
        process = run_repotool("analyze", path, "--out", out, *flags, env=environment)
        assert process.returncode == status, process.stdout + process.stderr
        return SimpleNamespace(process=process, out=out, result=json.loads((out / "result.json").read_text()))

    return run


@pytest.fixture(scope="session")
def tuned(analyze, tmp_path_factory):
    """One whole analysis, on a stand-in GPU, of an unbatched model that gains much from batching."""
    folder = tmp_path_factory.mktemp("tuned")
    config = "instance_group [ { count: 1 kind: KIND_GPU } ]  # And me.\n"
    on_load = 'assert config["max_batch_size"] < 16, "out of memory"'
    model = write_sleepy(folder / "models", config=config, on_load=on_load)
    grid = "--max-batch-sizes 8,16 --instances 1 --queue-delays 0,5ms --preferred-sizes none"
    flags = f"--slo-p95 300ms --budget 2min --max-gpu-memory 1GiB --apply {grid}".split()
    analysis = analyze(folder / "models", folder / "out", *flags, stand_in_gpu=True)
    analysis.model = model
    return analysis

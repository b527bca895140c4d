"""The main job, from a plain install outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from sample_repos.dense import dense_network

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_analyze_runs_from_a_plain_install(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", requirement], check=True)
    doctor = subprocess.run([tmp_path / "env/bin/repotool", "doctor"], cwd=tmp_path, capture_output=True, text=True)
    origin = requirement.as_uri() if source == "wheel" else requirement
    assert f"pip install 'repotool[s3] @ {origin}" in " ".join(doctor.stdout.split())
    onnx.save(dense_network((16, 32, 16)), tmp_path / "model.onnx")
    command = [tmp_path / "env/bin/repotool", "analyze", "model.onnx", "--slo-p95", "50ms", "--budget", "60s"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    report = Path(run.stdout.splitlines()[-1].removeprefix("Report: "))
    assert json.loads(report.with_name("result.json").read_text())["best"]["max_rate_rps"] > 0

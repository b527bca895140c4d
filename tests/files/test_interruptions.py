"""Each command that writes is interrupted at each of its file operations."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from analyzer.reports.folder import write_folder
from analyzer.result import load_result
from tests.support.cli import run_repotool
from tests.support.model_files import write_dense, write_dense_with_external_data
from tests.support.server import running_server

ROOT = Path(__file__).parents[2]
ANALYSIS = ROOT / "tests/compatibility/released/tensor_analysis"
slow = pytest.mark.integration


def repository(*names, **options):
    for name in names:
        write_dense(Path(f"{name}.onnx"), **options)
        run_repotool("init", f"{name}.onnx", "--repo", "models", check=True)


def init_a_repository():
    write_dense_with_external_data(Path("a.onnx"))
    return "init a.onnx --repo models"


def init_over_a_model():
    repository("a")
    write_dense_with_external_data(Path("b.onnx"), widths=(5, 2))
    return "init b.onnx --repo models --name a --force"


def fix():
    for name in "ab":
        shutil.copytree(ANALYSIS / "models/sleepy", f"models/{name}")
        config = Path(f"models/{name}/config.pbtxt")
        config.write_text('name: "other"\n' + config.read_text())
        config.chmod(0o640)
    return "validate models --fix"


def export():
    shutil.copytree(ANALYSIS / "models", "models")
    return "export models --out deploy"


def analyze_over_an_analysis():
    shutil.copytree(ANALYSIS / "models", "models")
    earlier = load_result(ANALYSIS)
    write_folder(replace(earlier, model="earlier", variants=[earlier]), Path("out"))
    return "analyze models --out out"


def apply():
    shutil.copytree(ANALYSIS / "models", "models")
    return "analyze models --out ../out --apply"


def report():
    return f"report {ANALYSIS} -o new/report.md"


def quantize():
    write_dense(Path("a.onnx"), widths=(64, 64))
    Path("b.onnx").write_text("old")
    return "quantize a.onnx --fp16 -o b.onnx --force"


def record():
    repository("a", widths=(4, 600))
    run_repotool("golden", "record", "models", "--count", 4, check=True)
    assert Path("models/a/golden.npz").exists()
    return "golden record models --seed 5 --count 4 --force"


def check():
    repository("a")
    run_repotool("golden", "record", "models", "--count", 2, check=True)
    Path("reports").mkdir()
    for name in ("a.xml", "a.json"):
        Path("reports", name).write_text("an earlier pass")
    return "golden check models --junit reports/a.xml --json reports/a.json"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def interrupt_everywhere(folder, command, view=lambda files: files):
    driver = [sys.executable, "-m", "tests.support.interrupting", folder, *command.split()]
    environment = os.environ | {"STORED_RESULT": str(ANALYSIS)}
    process = subprocess.run(driver, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout)
    old, new = view(found["old"]), view(found["new"])
    unfinished = {name: "unfinished 100644" if name.startswith("reports/") else each for name, each in old.items()}
    assert old != new and len(found["runs"]) >= 6
    for run in found["runs"]:
        place, after = f"{run['way']} at operation {run['number']}: {run['output']}", view(run["after"])
        assert "Traceback" not in run["output"] and "unexpected" not in run["output"], place
        if run["way"] == "power cut":
            kept = {name: each for name, each in after.items() if ".repotool.tmp" not in name}
            assert old.keys() & new.keys() <= kept.keys(), place
            assert run["next"][0] == 0 and new.items() <= view(run["next"][2]).items(), (place, run["next"][1])
        else:
            assert after in ([new] if run["status"] == 0 else [old, new, unfinished]), place
            assert run["next"][0] == 0 and view(run["next"][2]) == new, (place, run["next"][1])


@pytest.mark.parametrize(
    "prepare",
    [
        *(init_over_a_model, fix, report),
        *(
            pytest.param(each, marks=slow)
            for each in (init_a_repository, export, analyze_over_an_analysis, apply, quantize, record, check)
        ),
    ],
)
def test_files_are_wholly_old_or_wholly_new_and_the_next_run_works(folder, prepare):
    interrupt_everywhere(folder, prepare())


@slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="tensorrt-rtx is not installed")
def test_an_engine_is_installed_whole(folder):
    write_dense(Path("a.onnx"))
    # No two builds give the same bytes.
    interrupt_everywhere(
        folder, "build-engine a.onnx --fp32 --repo models --runtime rtx --sm 89", lambda files: dict.fromkeys(files)
    )


@slow
def test_perf_writes_its_csv_whole(folder):
    repository("a")
    with running_server(shutil.copytree("models", "../served")) as server:
        command = f"perf a -u {server.http} --concurrency 1 --duration 1s --warmup 0.2s --csv a.csv"
        interrupt_everywhere(folder, command, lambda files: dict.fromkeys(files))

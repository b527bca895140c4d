"""What a write keeps, and what a command may not replace."""

import os
import resource
import shutil
import stat
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from analyzer.reports.folder import claim_folder, is_report, write_folder
from analyzer.result import LOG_HEADING, load_result
from repotool.errors import RepotoolError
from repotool.files import write_atomically, write_together
from tests.support.cli import REPOTOOL, run_repotool
from tests.support.model_files import write_dense
from tests.support.repositories import write_tree
from tests.support.sleepy_models import snapshot, write_sleepy

ANALYSIS = Path(__file__).parents[1] / "compatibility/released/tensor_analysis"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_link_a_mode_and_an_owner_are_kept():
    real, link = Path("real"), Path("link")
    real.write_text("old")
    real.chmod(0o640)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    link.symlink_to("real")
    write_atomically(link, "new")
    status = real.stat()
    assert link.is_symlink() and real.read_text() == "new"
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o640)


def test_a_pipe_is_written_into():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as reader:
        write_atomically(Path("pipe"), "through")
        assert reader.read(100) == b"through" and Path("pipe").is_fifo()


def test_redirected_output_is_added_to():
    Path("log").write_text("before\n")
    with Path("log").open("a") as log:
        subprocess.run([*REPOTOOL, "report", ANALYSIS, "--format=csv", "-o", "/dev/stdout"], stdout=log, check=True)
    assert Path("log").read_text().startswith("before\nanalysis,trial")


def test_one_file_that_cannot_be_written_stops_them_all():
    write_tree(Path(), {"a": "old", "b/c": ""})
    before = snapshot(Path())
    with pytest.raises(RepotoolError, match="b is a folder"):
        write_together({Path("a"): "new", Path("new/d"): "new", Path("b"): "new"})
    assert snapshot(Path()) == before


def claim():
    claim_folder(Path(), ["sleepy"], ["server.log"], of_tokens=False, has_study=True)


@pytest.mark.parametrize(
    "name", ["result.json", "report.md", "trials.csv", "best/config.pbtxt", "server.log", "study.db"]
)
@pytest.mark.parametrize("has_analysis", [False, True])
def test_an_analysis_replaces_no_file_of_the_users(name, has_analysis):
    if has_analysis:
        write_folder(load_result(ANALYSIS), Path())
        Path("server.log").write_text(LOG_HEADING)
        claim()
    write_tree(Path(), {name: "mine"})
    with pytest.raises(RepotoolError, match=name):
        claim()


def test_analyze_refuses_before_it_measures():
    write_sleepy(Path("models"))
    Path("report.md").write_text("mine")
    before = snapshot(Path())
    process = run_repotool("analyze", "models", "--out", ".")
    assert process.returncode == 2 and "report.md" in process.stderr and snapshot(Path()) == before


def test_an_earlier_winner_is_removed_and_nothing_else():
    result = load_result(ANALYSIS)
    write_folder(replace(result, variants=[result]), Path())
    shutil.copytree("best/sleepy", "best/kept")
    Path("best/model.json").write_text("mine")
    write_folder(replace(result, best=None), Path())
    assert {str(path) for path in Path("best").rglob("*.*")} == {"best/kept/config.pbtxt", "best/model.json"}


def test_a_file_edited_during_an_analysis_needs_force():
    result = load_result(ANALYSIS)
    write_folder(result, Path())
    Path("best/config.pbtxt").write_text("mine")
    with pytest.raises(RepotoolError, match="--force"):
        write_folder(result, Path())
    write_folder(result, Path(), force=True)
    assert Path("best/config.pbtxt").read_text() == result.best.configs["sleepy"].text


def test_the_first_releases_folder_is_known_for_an_analysis():
    shutil.copytree(ANALYSIS, ".", dirs_exist_ok=True)
    write_tree(Path(), {"best/config.pbtxt": load_result(ANALYSIS).best.configs["sleepy"].text, "server.log": "Ready."})
    claim()
    Path("report.md").write_text("mine")
    with pytest.raises(RepotoolError, match=r"report\.md"):
        claim()


def test_every_report_is_known_for_one():
    write_folder(load_result(ANALYSIS), Path())
    assert {path.name for path in Path().glob("*.*") if is_report(path)} == {"report.md", "report.html", "trials.csv"}


def test_report_replaces_only_a_report():
    name = "a.md"
    Path(name).write_text("mine")
    assert run_repotool("report", ANALYSIS, "-o", name).returncode == 2 and Path(name).read_text() == "mine"
    run_repotool("report", ANALYSIS, "-o", name, "--force", check=True)
    run_repotool("report", ANALYSIS, "-o", name, check=True)


@pytest.mark.parametrize(
    "command",
    [
        "golden check models --json models/sleepy/golden.json",
        "gate models --server-log models/sleepy/1/model.py",
        "perf sleepy -u 127.0.0.1:{port} --csv models/sleepy/config.pbtxt",
    ],
)
def test_no_report_replaces_a_part_of_a_model(command, closed_port):
    model = write_sleepy(Path("models"))
    (model / "golden.json").write_text('{"cases": [{"inputs": {"x": [1, 1, 1, 1]}, "outputs": {"y": [1, 1, 1, 1]}}]}')
    before = snapshot(Path())
    process = run_repotool(*command.format(port=closed_port).split())
    assert "part of a repository" in process.stderr and snapshot(Path()) == before


@pytest.mark.integration
def test_record_keeps_its_input():
    write_dense(Path("a.onnx"), widths=(600, 2))
    run_repotool("init", "a.onnx", "--repo", "models", check=True)
    np.savez("models/a/golden.npz", x=np.random.default_rng(0).random((20, 600), np.float32))
    before = snapshot(Path())
    process = run_repotool("golden", "record", "models", "--input-data", "models/a/golden.npz", "--force")
    assert "is an input" in process.stderr and snapshot(Path()) == before


def test_fix_leaves_a_config_that_another_model_shares():
    config = write_sleepy(Path("models")) / "config.pbtxt"
    config.write_text(text := 'name: "sleepy"\n' + config.read_text())
    Path("models/alias").symlink_to("sleepy")
    assert "Not fixed" in run_repotool("validate", "models", "--fix").stderr
    assert config.read_text() == text


def test_a_full_disk_is_named():
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100, 100))
    process = run_repotool(
        "report", ANALYSIS, "-o", "a.md", preexec_fn=limit, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert "a.md can't be written" in process.stderr and "Make room" in process.stderr and not snapshot(Path())

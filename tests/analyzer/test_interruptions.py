"""Ctrl-C, a kill and a second worker lose nothing, and leave nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.cli import REPOTOOL, free_port, run_repotool
from tests.support.server import running_server, wait_until
from tests.support.sleepy_models import snapshot, write_sleepy

FLAGS = ["--slo-p95", "300ms", "--instances", "1", "--max-batch-sizes", "8", "--budget", "25s"]


def interrupt_at(text, number, *arguments):
    """Signal the whole group, as a terminal does, once a line of progress holds `text`."""
    command = [*REPOTOOL, "analyze", *map(str, arguments), *FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any(text in line for line in process.stderr)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        assert "Traceback" not in process.stderr.read()
    assert family
    wait_until(lambda: not any(map(is_alive, family)), 30)
    return process.returncode


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_ctrl_c_leaves_no_process_and_no_change(tmp_path):
    model = write_sleepy(tmp_path / "models")
    before = snapshot(tmp_path / "models")
    status = interrupt_at("Simulating", signal.SIGINT, model, "--apply", "--out", tmp_path / "out")
    assert status == 130
    assert snapshot(tmp_path / "models") == before


def test_a_killed_run_resumes_unless_the_model_has_changed(analyze, tmp_path):
    model = write_sleepy(tmp_path / "models")
    interrupt_at("Sweeping", signal.SIGKILL, model, "--out", tmp_path / "out")
    write_sleepy(tmp_path / "models", batch_ms=21)
    interrupt_at("Timing batches", signal.SIGKILL, model, "--out", tmp_path / "out")
    write_sleepy(tmp_path / "models")
    resumed = analyze(model, tmp_path / "out", *FLAGS)
    assert resumed.result["resumed_trials"] >= 2
    assert "Timing batches" not in resumed.process.stderr and "Finding the limit" not in resumed.process.stderr


def test_a_running_server_gets_its_own_config_back_after_ctrl_c(tmp_path):
    model = write_sleepy(tmp_path / "models")
    with running_server(tmp_path / "models", "--model-control-mode=explicit", "--load-model=sleepy") as server:
        override = server.json("/v2/models/sleepy/config") | {"max_batch_size": 5}
        server.json("/v2/repository/models/sleepy/load", {"parameters": {"config": json.dumps(override)}})
        before = server.json("/v2/models/sleepy/config")
        status = interrupt_at("Simulating", signal.SIGINT, model, "--target", server.http, "--out", tmp_path / "out")
        assert status == 130
        assert server.json("/v2/models/sleepy/config") == before


def test_a_server_that_is_not_in_explicit_mode_is_refused(tmp_path):
    model = write_sleepy(tmp_path / "models")
    with running_server(tmp_path / "models") as server:
        run = run_repotool("analyze", model, "--target", server.http, "--out", tmp_path / "out", *FLAGS)
    assert run.returncode == 2
    assert "--model-control-mode=explicit" in run.stderr


@pytest.fixture
def postgresql():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    programs = Path(found or pytest.skip("PostgreSQL's initdb is not installed")).parent
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run([programs / program, "-D", f"{folder}/data", *arguments], user=user, cwd=folder, check=True)

        run("initdb", "--auth=trust", "--username=tester", "--no-sync")
        run("pg_ctl", "start", "-w", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql://tester@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.mark.integration
def test_two_workers_share_a_study_on_postgresql(postgresql, tmp_path):
    model = write_sleepy(tmp_path / "models")
    command = [*REPOTOOL, "analyze", model, "--storage", postgresql, *FLAGS, "--budget", "45s"]
    workers = [
        subprocess.Popen([*command, "--out", tmp_path / name], stderr=subprocess.PIPE, text=True) for name in "ab"
    ]
    logs = [worker.communicate()[1] for worker in workers]
    assert {worker.returncode for worker in workers} == {0}, logs
    a, b = (json.loads((tmp_path / name / "result.json").read_text())["trials"] for name in "ab")
    measured = [
        {line.partition("] ")[2].partition(":")[0] for line in log.splitlines() if ": p95" in line} for log in logs
    ]
    assert all(measured)
    assert a[0]["runs"][0] in b[0]["runs"]
    assert len({json.dumps(trial["settings"]) for trial in a}) == len(a)
    assert max(len(a), len(b)) > max(map(len, measured))

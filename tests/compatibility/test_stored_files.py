"""What users stored with the release still opens."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.compatibility.outputs import json_of, stored
from tests.compatibility.surface import RELEASED
from tests.support.cli import run_repotool

ANALYSES = ["tensor_analysis", "llm_analysis"]


def restore_study(dump, folder):
    """`dump` is "interrupted" or "finished"."""
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(folder / "study.db")) as database:
        database.executescript((RELEASED / f"tensor_analysis/{dump}.sql").read_text())


def best_of(analysis):
    return json.loads((RELEASED / analysis / "result.json").read_text())["best"]


def shows_rate(text, rate):
    return any(f"{rate:,.{digits}f}" in text for digits in range(3))


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("output_format", ["text", "html", "markdown"])
def test_a_result_is_reported(analysis, output_format):
    report = run_repotool("report", RELEASED / analysis, "--format", output_format, check=True).stdout
    assert shows_rate(report, best_of(analysis)["max_rate_rps"])


@pytest.mark.parametrize("analysis", ANALYSES)
def test_a_result_keeps_its_csv_columns_and_its_trials(analysis):
    header, *rows = run_repotool("report", RELEASED / analysis, "--format=csv", check=True).stdout.splitlines()
    released_header, *released_rows = (RELEASED / analysis / "trials.csv").read_text().splitlines()
    assert set(released_header.split(",")) <= set(header.split(","))
    assert len(rows) == len(released_rows)


@pytest.mark.parametrize("analysis", ANALYSES)
@pytest.mark.parametrize("output_format", ["text", "markdown"])
def test_results_are_compared(analysis, output_format):
    folder = RELEASED / analysis
    comparison = run_repotool("compare", folder, folder, "--format", output_format, check=True).stdout
    assert shows_rate(comparison, best_of(analysis)["max_rate_rps"])


@pytest.mark.parametrize("analysis", ANALYSES)
def test_a_result_sizes_an_export(tmp_path, analysis):
    models, best = stored(analysis, tmp_path), best_of(analysis)
    for name, change in best["configs"].items():
        for file, text in {"config.pbtxt": change["text"], **change.get("files", {})}.items():
            (models / name / file).write_text(text)
    # vLLM needs a GPU, and the analysis ran on a CPU.
    replicas, device = [], "--force" if analysis == "llm_analysis" else "--device=cpu"
    for rate in (best["max_rate_rps"] / 2, best["max_rate_rps"] * 10):
        flags = ["--analysis", RELEASED / analysis, "--rate", rate, "--format=kubernetes", device]
        process = run_repotool("export", models, *flags, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        replicas.append(int(re.search(r"(?:minReplicas|replicas): (\d+)", process.stdout)[1]))
    assert replicas[0] <= 2 and replicas[1] >= 10


@pytest.mark.parametrize("dump", ["interrupted", "finished"])
def test_an_analysis_runs_beside_a_stored_study_and_loses_none_of_it(tmp_path, dump):
    def trials():
        with closing(sqlite3.connect(out / "study.db")) as database:
            return set(database.execute("SELECT trial_id, value_json FROM trial_user_attributes WHERE key = 'trial'"))

    out = tmp_path / "out"
    restore_study(dump, out)
    before = trials()
    flags = ["--slo-p95=300ms", "--instances=1", "--max-batch-sizes=8", "--budget=25s", "--out", out]
    process = run_repotool("analyze", stored("tensor_analysis", tmp_path), *flags)
    assert process.returncode == 0, process.stderr
    assert before and before <= trials()


def test_goldens_pass_and_notice_a_change(tmp_path):
    models = stored("goldens", tmp_path)
    (models / "scorer/labels.txt").write_text("other\n" * 4)
    checks = json_of("golden", "check", models)["checks"]
    assert {each["model"] for each in checks if (each["name"], each["status"]) == ("goldens alone", "passed")} == {
        folder.name for folder in models.iterdir()
    }
    assert {each["name"] for each in checks if each["status"] == "failed"} == {"contract"}


def test_a_sidecar_gives_its_plans_signature():
    plan = json_of("inspect", RELEASED / "engine/models/tiny_int8/1/model.plan")
    assert [(each["name"], each["shape"]) for each in plan["inputs"]] == [("x", [-1, 16])]
    assert json_of("validate", RELEASED / "engine/models")["passed"]


def test_settings_with_every_key_are_read(tmp_path):
    models = stored("tensor_analysis", tmp_path)
    shutil.copy(RELEASED / "settings/repotool.toml", models)
    np.savez(tmp_path / "samples.npz", x=np.ones((2, 4), np.float32))
    (models / "scratch").mkdir()
    assert json_of("validate", models)["diagnostics"] == []
    gate = run_repotool("gate", models)
    assert gate.returncode == 0, gate.stdout + gate.stderr
    # The table is read whole, and then one of two keys stops the analysis.
    analyze = run_repotool("analyze", models, "--model=sleepy", "--out", tmp_path / "out")
    assert analyze.returncode == 2 and ("missing.npz" in analyze.stderr or "GPU" in analyze.stderr)

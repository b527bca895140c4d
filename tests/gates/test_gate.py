import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from analyzer.checks.selection import select_models
from analyzer.gate.baseline import open_baseline
from analyzer.gate.options import GateCheck, make_gate_options
from analyzer.golden.reading import find_golden_file
from analyzer.targets.choice import TargetChoice
from repotool.errors import RepotoolError
from repotool.settings import read_settings
from tests.support.cli import run_repotool
from tests.support.gated_models import FAULTS, copy_of, having, replace_in, run_for_json, write_python, write_scorer
from tests.support.server import running_server

SLEEPER_CONFIG = 'input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "y" data_type: TYPE_FP32 dims: 1 }'
SLEEPER = """
def execute(self, requests):
    time.sleep(0.01)
    return [pb.InferenceResponse([pb.Tensor("y", each.inputs()[0].as_numpy())]) for each in requests]
"""


class GpuMetricsStandIn(BaseHTTPRequestHandler):
    """Stands in for the metrics of a server whose GPU holds 2 GiB."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'nv_gpu_memory_used_bytes{gpu_uuid="GPU-0"} %d\n' % (2 << 30))


def commit(folder):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Add the models"]):
        subprocess.run(["git", *command], cwd=folder, check=True)


def settings_of(repository, text, **flags):
    (repository / "repotool.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return make_gate_options(select_models(repository, []), read_settings(repository, "gate", **flags))


def test_an_unchanged_repository_passes_and_is_left_as_it_was(recorded):
    before = sorted(recorded.rglob("*"))
    status, checks = run_for_json("gate", recorded, "--rate", 50, "--slo-p50", "20s", "--duration", "0.5s")
    assert not having("failed", checks) and status == 0
    assert {("", "validate"), ("topic", "contract"), ("topic", "goldens in batches")} <= having("passed", checks)
    assert checks["topic", "slo"]["figures"]["runs"][0]["errors"] == 0
    assert sorted(recorded.rglob("*")) == before


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_each_seeded_fault_is_caught(recorded, tmp_path, fault):
    fault(repository := copy_of(recorded, tmp_path))
    status, checks = run_for_json("gate", repository, "--model", FAULTS[fault][0])
    assert (status, having("failed", checks)) == (1, {FAULTS[fault]})


def test_an_invalid_repository_fails_and_nothing_passes_for_its_model(recorded, tmp_path):
    replace_in(copy_of(recorded, tmp_path) / "scorer/config.pbtxt", "dims: 32", "dims: 31")
    status, checks = run_for_json("gate", tmp_path / "models/scorer")
    assert (status, having("failed", checks), having("passed", checks)) == (
        1,
        {("", "validate"), ("scorer", "ready")},
        set(),
    )


def test_a_cap_that_could_not_be_measured_is_no_pass(recorded):
    status, checks = run_for_json("gate", recorded / "scorer", "--device", "cpu", "--max-gpu-memory", "1GiB")
    assert (status, having("inconclusive", checks)) == (3, {("", "gpu-memory")})


def test_gpu_memory_above_the_cap_fails(recorded):
    with HTTPServer(("127.0.0.1", 0), GpuMetricsStandIn) as metrics, running_server(recorded / "scorer") as server:
        threading.Thread(target=metrics.serve_forever, daemon=True).start()
        flags = ("--target", server.http, "--metrics-url", f"127.0.0.1:{metrics.server_port}", "--skip", "goldens")
        runs = [run_for_json("gate", recorded / "scorer", *flags, "--max-gpu-memory", cap) for cap in ("1GiB", "3GiB")]
        metrics.shutdown()
    assert [(status, checks["", "gpu-memory"]["status"]) for status, checks in runs] == [(1, "failed"), (0, "passed")]


@pytest.mark.integration
def test_a_slower_model_fails_against_its_git_revision_and_misses_its_slo(tmp_path):
    write_python(tmp_path / "models", "sleeper", SLEEPER_CONFIG, SLEEPER)
    (tmp_path / "models/repotool.toml").write_text(
        '[gate]\nbaseline = "HEAD"\nskip = ["goldens"]\nbudget = "5min"\n'
        '[gate.models.sleeper]\nrate = 30\nslo_p50 = "20ms"\nduration = "0.5s"\n'
    )
    commit(tmp_path)
    replace_in(tmp_path / "models/sleeper/1/model.py", "0.01", "0.04")
    status, checks = run_for_json("gate", tmp_path / "models")
    assert (status, having("failed", checks)) == (1, {("sleeper", "slo"), ("sleeper", "regression")})
    assert checks["sleeper", "regression"]["figures"]["votes"][:2] == [1, 1]  # One pair of processes is not enough.


def test_a_revision_is_checked_out_without_touching_the_users_checkout(tmp_path):
    scorer = write_scorer(tmp_path / "work/a [b]")
    (tmp_path / "work/.gitattributes").write_text("*.onnx export-ignore\n")
    commit(tmp_path / "work")
    index, weights = (tmp_path / "work/.git/index").read_bytes(), (scorer / "1/model.onnx").read_bytes()
    write_scorer(scorer.parent, (8,))
    shutil.copytree(scorer.parent, tmp_path / "work/new")
    with open_baseline("HEAD", select_models(scorer, []), TargetChoice(), tmp_path / "one") as baseline:
        assert (baseline.selection.root / "scorer/1/model.onnx").read_bytes() == weights
    with open_baseline("HEAD", select_models(tmp_path / "work/new", []), TargetChoice(), tmp_path / "two") as baseline:
        assert baseline.selection is None
    assert (tmp_path / "work/.git/index").read_bytes() == index


def test_a_run_that_breaks_off_replaces_an_earlier_report(recorded, tmp_path):
    (tmp_path / "gate.md").write_text("## gate passed")
    process = run_repotool("gate", recorded, "--baseline", "no-such-branch", "--markdown", tmp_path / "gate.md")
    assert process.returncode == 2 and "neither a folder nor a git revision" in process.stderr
    assert (tmp_path / "gate.md").read_text().startswith("## gate inconclusive")


def test_flags_come_before_a_models_table_and_that_before_the_general_one(tmp_path):
    write_scorer(tmp_path)
    text = '[gate]\r\nrate = 1\r\nslo_p95 = "9 MS"\r\nskip = ["GPU_memory"]\r\n\r\n[gate.models.scorer]\r\nrate = 2\r\n'
    settings = settings_of(tmp_path, text.encode("utf-8-sig"), rate=None)
    assert (settings.models["scorer"].rate, settings.models["scorer"].objectives[0].limit_ms) == (2, 9)
    assert settings.skip == {GateCheck.GPU_MEMORY}
    assert settings_of(tmp_path, text, rate=3).models["scorer"].rate == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('slo_p59 = "5ms"', "unknown key 'slo_p59'"),
        ("[gate.models.scorer]\nRate = 5", "Did you mean 'rate'"),
        ("[gate.models.scrorer]\nrate = 5", "Did you mean 'scorer'"),
        ('skip = ["golden"]', "Did you mean 'goldens'"),
        ('slo_p95 = "5ms"', "has no rate"),
        ("rate = 5", "no SLO"),
        ('rate = 5\nslo_p95 = "50"', "ambiguous"),
        ('max_slowdown = "0.1"', "such as 15%"),
        ('input_data = "gone.npz"', "gone.npz does not exist"),
    ],
)
def test_a_mistake_in_the_settings_is_an_error(tmp_path, text, message):
    write_scorer(tmp_path)
    with pytest.raises(RepotoolError, match=message):
        settings_of(tmp_path, f"[gate]\n{text}")


@pytest.mark.parametrize("name", ["Repotool.toml", ".repotool.toml", "repo-tool.toml", "repotool.toml.txt"])
def test_settings_under_a_name_that_is_not_read_are_an_error(tmp_path, name):
    (tmp_path / name).write_text("[gate]\n")
    with pytest.raises(RepotoolError, match=f"{name} is not read"):
        read_settings(tmp_path, "gate")


@pytest.mark.parametrize("flag", [{"max_slowdown": "5%"}, {"duration": "9s"}, {"shapes": ["x:32"]}, {"removed": ["a"]}])
def test_a_flag_that_would_do_nothing_is_an_error(tmp_path, flag):
    write_scorer(tmp_path)
    with pytest.raises(RepotoolError, match="does nothing without"):
        settings_of(tmp_path, "", **flag)


@pytest.mark.parametrize("place", ["repotool.toml", "models/scorer/repotool.toml"])
def test_settings_in_a_place_that_is_not_read_are_an_error(tmp_path, place):
    write_scorer(models := tmp_path / "models")
    (tmp_path / place).write_text("[gate]\n")
    with pytest.raises(RepotoolError, match="is not read"):
        make_gate_options(select_models(models, []), read_settings(models, "gate"))


@pytest.mark.parametrize("place", ["Golden.json", "goldens.json", "1/golden.json"])
def test_goldens_that_are_not_read_are_an_error(tmp_path, place):
    (write_scorer(tmp_path) / place).write_text('{"cases": []}')
    with pytest.raises(RepotoolError, match="is not read"):
        find_golden_file(select_models(tmp_path, []).models[0])

import pytest

from tests.support.cli import program_or_skip, run_repotool
from tests.support.gated_models import copy_of, having, replace_in, run_for_json, write_scorer


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def figures(checks):
    return {step: check["figures"] for (_, step), check in checks.items()}


def test_the_embedded_server_loses_no_request_outside_the_restart(tmp_path):
    write_scorer(tmp_path)
    before = snapshot(tmp_path)
    status, checks = run_for_json("drill", tmp_path)
    steps = figures(checks)
    restart = steps.pop("restart")
    assert status == 0 and restart["lost"] > 0 and restart["recovery_s"] > 0
    assert all(step["requests"] > 0 and step["lost"] == 0 for step in steps.values())
    assert steps["corrupt version"]["server_readiness"][-1] == "not ready"
    assert steps["corrupt version withdrawn"]["server_readiness"][-1] == "ready"
    assert snapshot(tmp_path) == before


@pytest.mark.integration
def test_an_ensemble_that_pins_a_version_fails_the_rollout(recorded, tmp_path):
    repository = copy_of(recorded, tmp_path)
    replace_in(repository / "topic/config.pbtxt", '"scorer" model_version: -1', '"scorer" model_version: 1')
    status, checks = run_for_json("drill", repository, "--model-control-mode", "explicit", "--timeout", "1s")
    assert status == 1 and ("topic", "good version") in having("failed", checks)
    assert figures(checks)["good version"]["lost"] > 0


def test_a_running_server_is_never_drilled(recorded):
    process = run_repotool("drill", recorded, "--target", "127.0.0.1:1")
    assert process.returncode == 2 and "only on one that it starts" in process.stderr


@pytest.mark.integration
@pytest.mark.parametrize("mode", ["poll", "explicit"])
def test_triton_keeps_the_old_version_serving_and_turns_unready(tmp_path, mode):
    program_or_skip("tritonserver")
    write_scorer(tmp_path, wrapped=True)
    status, checks = run_for_json("drill", tmp_path, "--target", "triton", "--model-control-mode", mode)
    bad_config, corrupt = (figures(checks)[step] for step in ("bad config", "corrupt version"))
    assert status == 0, checks
    assert (bad_config["lost"], bad_config["server_readiness"]) == (0, ["ready"])
    assert (corrupt["lost"], corrupt["server_readiness"][-1], corrupt["model_readiness"]) == (0, "not ready", ["ready"])

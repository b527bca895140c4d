import json
import shutil

import numpy as np
import pytest

from tests.support.cli import program_or_skip, run_repotool
from tests.support.gated_models import (
    change_a_column,
    copy_of,
    having,
    replace_in,
    run_for_json,
    write_accumulator,
    write_formula,
    write_python,
    write_scorer,
    write_speller,
    write_topic,
)
from tests.support.served_models import write_onnx
from tests.support.server import running_server

CENTRED = """(float[n, m] x) => (float[n, m] y) {
    mean = ReduceMean<axes = [0]>(x) gap = Sub(x, mean) y = Add(x, gap) }"""
VARIABLE_CONFIG = """max_batch_size: 8 dynamic_batching { } instance_group { kind: KIND_CPU count: 1 }
    input { name: "x" data_type: TYPE_FP32 dims: -1 } output { name: "y" data_type: TYPE_FP32 dims: -1 }"""


def by_hand(folder, *cases, **more):
    (folder / "golden.json").write_text(json.dumps({"cases": cases, **more}))


def test_recording_again_shows_what_changed_and_needs_force(recorded, tmp_path):
    scorer = copy_of(recorded, tmp_path) / "scorer"
    replace_in(scorer / "golden.json", '"rtol": 0.0001', '"rtol": 0.0002')
    before = (scorer / "golden.json").read_text()
    assert run_repotool("golden", "record", scorer, check=True).stdout == "scorer: unchanged.\n"
    change_a_column(scorer.parent)
    refused = run_repotool("golden", "record", scorer)
    assert refused.returncode == 2 and "scores[0, " in refused.stdout and "--force" in refused.stderr
    assert (scorer / "golden.json").read_text() == before
    run_repotool("golden", "record", scorer, "--force", check=True)
    after = (scorer / "golden.json").read_text()
    assert after != before and '"rtol": 0.0002' in after


def test_goldens_are_no_fault_to_the_repository(recorded):
    assert run_repotool("validate", recorded, "--strict").returncode == 0


def test_no_goldens_or_none_that_ran_is_no_pass(tmp_path):
    scorer = write_scorer(tmp_path)
    assert run_repotool("golden", "check", tmp_path).returncode == 3
    by_hand(scorer, {"inputs": {"x": [0] * 32}})
    assert run_repotool("golden", "check", tmp_path).returncode == 3


def test_a_leak_shows_even_where_no_two_cases_share_a_shape(tmp_path):
    write_onnx(tmp_path / "models", "centred", CENTRED, VARIABLE_CONFIG)
    (tmp_path / "data.jsonl").write_text("[1, 2]\n[1, 5, 9]\n")
    process = run_repotool("golden", "record", tmp_path / "models", "--input-data", tmp_path / "data.jsonl")
    assert process.returncode == 1 and "2 of 2 cases went wrong beside other requests" in process.stdout


def test_nan_is_not_recorded_but_inputs_that_avoid_it_are_found(tmp_path):
    write_onnx(tmp_path, "root", "(float[n, m] x) => (float[n, m] y) { y = Sqrt(x) }", VARIABLE_CONFIG)
    np.savez(tmp_path / "data.npz", x=-np.ones((2, 3), np.float32))
    refused = run_repotool("golden", "record", tmp_path, "--input-data", tmp_path / "data.npz")
    assert refused.returncode == 2 and "with NaN in 'y'" in refused.stderr
    assert not (tmp_path / "root/golden.json").exists()
    run_repotool("golden", "record", tmp_path, check=True)
    assert "NaN" not in (tmp_path / "root/golden.json").read_text()


def test_a_variant_is_held_to_looser_comparisons(recorded, tmp_path):
    repository = copy_of(recorded, tmp_path)
    write_scorer(repository, (64, 32), name="another")
    change_a_column(repository)
    shutil.copytree(repository / "scorer", repository / "near")
    check = ("golden", "check", repository, "--model", "scorer", "--variant")
    assert run_repotool(*check, "near").returncode == 0
    status, checks = run_for_json(*check, "another")
    assert status == 1 and "the cosine of scores" in checks["another", "goldens alone"]["details"][0]


def test_sequences_and_streams_on_a_running_server_that_takes_no_configs(tmp_path):
    write_accumulator(tmp_path)
    write_speller(tmp_path)
    words = [{"word": "a", "position": 0}, {"word": "b", "position": 1}]
    by_hand(tmp_path / "speller", {"inputs": {"text": "a b c", "limit": 2}, "responses": words})
    with running_server(tmp_path) as server:
        run_repotool("golden", "record", tmp_path / "accumulator", "--target", server.http, check=True)
        for url in (server.http, f"grpc://{server.grpc}"):
            _, checks = run_for_json("golden", "check", tmp_path, "--target", url)
            assert not having("failed", checks)
            assert {(name, "goldens alone") for name in ("accumulator", "speller")} <= having("passed", checks)
        by_hand(tmp_path / "speller", {"inputs": {"text": "a b c"}, "responses": words})
        status, checks = run_for_json("golden", "check", tmp_path / "speller", "--target", server.http)
    assert status == 1 and "word came in 3 responses, expected 2" in checks["speller", "goldens alone"]["details"][0]


def test_state_shared_between_sequences_is_caught(tmp_path):
    write_accumulator(tmp_path, key="0")
    process = run_repotool("golden", "record", tmp_path)
    assert process.returncode == 1 and "beside other requests, and not alone" in process.stdout


def test_without_a_batch_in_the_statistics_a_running_server_is_inconclusive(tmp_path):
    write_formula(tmp_path, "2 * xs[0]", config="dynamic_batching { preferred_batch_size: 1 }")
    by_hand(tmp_path / "m", {"inputs": {"x": [1, 2]}, "outputs": {"y": [2, 4]}})
    with running_server(tmp_path) as server:
        status, checks = run_for_json("golden", "check", tmp_path, "--target", server.http)
    assert (status, having("inconclusive", checks)) == (3, {("m", "goldens in batches")})
    # A server of our own is made to batch.
    status, checks = run_for_json("golden", "check", tmp_path)
    assert (status, having("failed", checks)) == (1, {("m", "goldens in batches")})


def test_a_model_that_does_not_load_fails(tmp_path):
    write_python(tmp_path, "broken", VARIABLE_CONFIG, "def execute(self, requests): ...", head="import no_such_module")
    by_hand(tmp_path / "broken", {"inputs": {"x": [1]}, "outputs": {"y": [1]}})
    status, checks = run_for_json("golden", "check", tmp_path)
    assert status == 1 and "no_such_module" in checks["broken", "ready"]["summary"]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("recorder", "protocol", "checker"), [("embedded", "http", "triton"), ("triton", "grpc", "embedded")]
)
def test_goldens_carry_over_between_servers_and_protocols(tmp_path, recorder, protocol, checker):
    program_or_skip("tritonserver")
    write_topic(tmp_path, wrapped=True)
    write_accumulator(tmp_path)
    write_speller(tmp_path)
    run_repotool("golden", "record", tmp_path, "--target", recorder, "--protocol", protocol, check=True)
    for over in ("http", "grpc"):
        status, checks = run_for_json("golden", "check", tmp_path, "--target", checker, "--protocol", over)
        assert (status, len(having("passed", checks))) == (0, 5 * 4), checks

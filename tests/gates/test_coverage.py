"""A check passes only on what it saw. Each repository holds many models, so that one server shows many faults."""

import json
import shutil

import numpy as np
import pytest

from tests.support.cli import run_repotool
from tests.support.gated_models import having, replace_in, run_for_json, write_formula, write_python
from tests.support.served_models import write_ensemble, write_onnx
from tests.support.server import running_server

ALONE, BATCHED, LOADED = "goldens alone", "goldens in batches", "goldens under load"
BATCHER, EVERY_VERSION = "dynamic_batching { }", "version_policy { all { } }"
SECOND_OUTPUT = 'output { name: "z" data_type: TYPE_FP32 dims: 2 }'
UNBATCHED = """input { name: "x" data_type: TYPE_FP32 dims: [-1, 2] }
    output { name: "y" data_type: TYPE_FP32 dims: [-1, 2] }"""
DOUBLED = [{"inputs": {"x": [n, 1]}, "outputs": {"y": [2 * n, 2]}} for n in (1, 3)]


def write_goldens(folder, cases=DOUBLED, **more):
    (folder / "golden.json").write_text(json.dumps({"cases": cases, **more}))


def said(check):
    return " ".join([check["summary"], *check["details"]])


# The formula, the config, the check, and its status and words.
ANSWERS = {
    "right": ("2 * x", BATCHER, BATCHED, "passed", "requests of 2 to 8 rows"),
    "retyped": ("2 * x.astype(float)", "", ALONE, "failed", "came as FP64, and the config says FP32"),
    "flat": ("2 * x[0]", "", ALONE, "failed", "has shape [2], and the config asks for [1, 2]"),
    "lacking": ("2 * x", SECOND_OUTPUT, ALONE, "failed", "z is in the config and not in the answer"),
    "unlisted_nan": ("dict(y=2 * x, z=x * np.nan)", SECOND_OUTPUT, ALONE, "failed", "z holds NaN"),
    "unlisted": ("dict(y=2 * x, z=x)", SECOND_OUTPUT, ALONE, "passed", "Not compared: the values of z"),
    "first_row_only": ("2 * x[:1]", "", BATCHED, "failed", "the request had"),
    "five_rows": ("2 * x + (len(x) == 5)", "", BATCHED, "failed", "in requests of 5 rows"),
    "full_batch": ("2 * x + (len(xs) == 8)", BATCHER, BATCHED, "failed", "beside other requests"),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    repository = tmp_path_factory.mktemp("answers")
    for name, (formula, config, *_) in ANSWERS.items():
        write_formula(repository, formula, name, config=config)
        write_goldens(repository / name)
    strings = {"x": "STRING dims: 1", "y": "STRING dims: 1"}
    write_formula(repository, "xs[0] if len(x) == 1 else x", "one_word", config=BATCHER, **strings)
    write_goldens(repository / "one_word", [{"inputs": {"x": "hello"}, "outputs": {"y": "hello"}}])
    write_formula(repository, "0 * x + 2", "constant")
    write_goldens(repository / "constant", DOUBLED[:1])
    write_formula(repository, "2 * x", "lax")
    write_goldens(repository / "lax", compare={"y": {"top_k": 2}})
    lengths = "np.array([np.pad(np.ones(int(v)), (int(x.max() - v), 0)) for v in x[:, 0]], np.float32)"
    write_formula(repository, lengths, "padded", x="FP32 dims: 1", y="FP32 dims: -1")
    write_goldens(repository / "padded", [{"inputs": {"x": [n]}, "outputs": {"y": [[1] * n]}} for n in (1, 3)])
    write_formula(repository, "2 * x  # InferenceRequest('never_called')\n        'never_called'", "caller")
    write_goldens(repository / "caller")
    write_formula(repository, "x", "never_called")
    return run_for_json("golden", "check", repository)[1]


@pytest.mark.parametrize("name", ANSWERS)
def test_every_answer_is_held_to_the_config_at_every_size(answers, name):
    check, status, words = ANSWERS[name][2:]
    assert answers[name, check]["status"] == status and words in said(answers[name, check])


@pytest.mark.parametrize(
    ("name", "check", "status"),
    [
        ("one_word", BATCHED, "failed"),
        ("constant", BATCHED, "inconclusive"),
        ("lax", ALONE, "inconclusive"),
        ("never_called", ALONE, "inconclusive"),
        ("padded", BATCHED, "passed"),
    ],
)
def test_what_could_not_have_failed_is_no_pass(answers, name, check, status):
    assert answers[name, check]["status"] == status


def test_answers_that_contradict_the_config_are_not_recorded(tmp_path):
    write_formula(tmp_path, "x", config=SECOND_OUTPUT)
    refused = run_repotool("golden", "record", tmp_path)
    assert refused.returncode == 2 and "z:optional" in refused.stderr and not (tmp_path / "m/golden.json").exists()


def scaling(factor):
    return f"(float[n, 2] x) => (float[n, 2] y) {{ k = Constant<value_float = {factor}>() y = Mul(x, k) }}"


def write_versions(repository, name, *graphs, config=f"max_batch_size: 8 {EVERY_VERSION}"):
    """Version 1 is replaced, and any other is kept."""
    shutil.rmtree(repository / name / "1", ignore_errors=True)
    for version, graph in enumerate(graphs, 1):
        if not (repository / name / str(version)).exists():
            write_onnx(repository, name, graph, config, version=version)


def test_every_served_version_is_recorded_and_checked(tmp_path):
    for name in ("kept", "changed", "dropped"):
        write_versions(tmp_path, name, scaling(1.0), scaling(2.0))
    write_versions(tmp_path, "twin", scaling(2.0), scaling(2.0))
    write_versions(tmp_path, "unbatched", scaling(2.0), config=UNBATCHED)
    run_repotool("golden", "record", tmp_path, check=True)
    assert "(version 1)" not in (tmp_path / "twin/golden.json").read_text()
    for name in ("changed", "twin", "unrecorded"):
        write_versions(tmp_path, name, scaling(1.5), scaling(2.0))
    write_goldens(tmp_path / "unrecorded")
    shutil.rmtree(tmp_path / "dropped/1")
    mixing = "(float[n, 2] x) => (float[n, 2] y) { mean = ReduceMean<axes = [0]>(x) y = Add(x, mean) }"
    write_versions(tmp_path, "unbatched", mixing, config=UNBATCHED)
    _, checks = run_for_json("golden", "check", tmp_path)
    failed = {("changed", ALONE), ("twin", ALONE), ("unbatched", ALONE), ("dropped", "contract")}
    assert (having("failed", checks), having("inconclusive", checks)) == (failed, {("unrecorded", ALONE)})
    assert "on versions 1, 2" in said(checks["kept", ALONE])


@pytest.mark.parametrize("usual", ["x", "x + 0 * (1 // int(x.min() > 5000))"], ids=["any-input", "only-its-callers"])
def test_an_older_version_of_a_member_is_tried_on_what_its_ensemble_would_send(tmp_path, usual):
    models, types = tmp_path / "models", {"x": "INT32 dims: -1", "y": "INT32 dims: -1"}
    write_formula(models, "x + 7000", "first", **types)
    write_formula(models, usual, "last", config=EVERY_VERSION, **types)
    shutil.copytree(models / "last/1", models / "last/2")
    write_ensemble(models, "inner", [("last", "x", "y")])
    write_ensemble(models, "outer", [("inner", "middle", "y"), ("first", "x", "middle")])
    np.save(tmp_path / "data.npy", np.arange(8, dtype=np.int32).reshape(4, 2))
    run_repotool("golden", "record", models, "--input-data", tmp_path / "data.npy", check=True)
    replace_in(models / "last/1/model.py", f"y = {usual}", f"y = {usual} + (x == 7005).astype(x.dtype)")
    status, checks = run_for_json("golden", "check", models)
    assert (status, having("failed", checks)) == (1, {("last", ALONE)})
    assert "outer: data 3 (version 1)" in said(checks["last", ALONE])


def test_a_running_server_with_an_older_version_says_nothing_of_the_repository(tmp_path):
    write_versions(tmp_path, "m", scaling(2.0), config="max_batch_size: 8")
    write_goldens(tmp_path / "m")
    with running_server(tmp_path) as server:
        shutil.copytree(tmp_path / "m/1", tmp_path / "m/2")
        status, checks = run_for_json("gate", tmp_path, "--target", server.http)
    assert status == 3 and "has version 2 of 'm', and the server runs 1" in said(checks["m", "ready"])


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_answers_under_load_are_compared(tmp_path, protocol):
    write_formula(tmp_path, "2 * x + (n > 100 and n % 20 == 0)")
    write_goldens(tmp_path / "m")
    slo = ("--rate", 300, "--slo-p50", "20s", "--duration", "0.5s")
    status, checks = run_for_json("gate", tmp_path, *slo, "--protocol", protocol)
    assert (status, having("failed", checks)) == (1, {("m", LOADED)})


def test_a_model_that_the_baseline_has_may_go_only_if_that_is_asked_for(tmp_path):
    for repository, name in (("before", "a"), ("before", "b"), ("now", "c")):
        write_versions(tmp_path / repository, name, scaling(2.0))
        write_goldens(tmp_path / repository / name)
    status, checks = run_for_json("gate", tmp_path / "now", "--baseline", tmp_path / "before", "--removed", "a")
    assert (status, having("failed", checks)) == (1, {("b", "contract")})


def test_goldens_from_a_file_hold_its_extremes(tmp_path):
    config = 'input { name: "text" data_type: TYPE_STRING dims: 1 } output { name: "y" data_type: TYPE_INT64 dims: 1 }'
    methods = """
    def execute(self, requests):
        texts = [request.inputs()[0].as_numpy()[0] for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", np.array([len(text)]))]) for text in texts]
    """
    write_python(tmp_path / "models", "m", config, methods)
    texts = [" ".join(["word"] * count) for count in np.random.default_rng(0).integers(5, 20, 500)]
    texts[301:304] = unusual = ["long " * 300 + "end", "no", "word 東京 word word word word"]
    (tmp_path / "data.txt").write_text("\n".join(texts))
    run_repotool("golden", "record", tmp_path / "models", "--input-data", tmp_path / "data.txt", check=True)
    cases = json.loads((tmp_path / "models/m/golden.json").read_text())["cases"]
    assert len({case["name"] for case in cases}) == len(cases) == 16
    assert set(unusual) <= {case["inputs"]["text"][0] for case in cases if case.get("in_load") is False}
    assert sum("in_load" not in case for case in cases) >= 6

"""`--variant auto`, and raw data that reaches a model inside a pipeline."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from analyzer.builds import making
from analyzer.builds.making import Layout, Maker
from analyzer.builds.original import open_original
from analyzer.builds.repository import subject_with
from analyzer.builds.runner import BuildRunner
from analyzer.builds.shortlist import Shortlist
from analyzer.subject import open_subject
from analyzer.targets.choice import TargetChoice
from perf.workload import InputChoice
from repotool.engine.toolchain import choose_toolchain
from repotool.formats.sidecar import PlanRuntime
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.runtimes.onnx import OnnxRuntime
from repotool.tensors.compare import cosines
from tests.support.cli import run_repotool
from tests.support.encoders import sentences, tokens, write_encoder, write_pipeline
from tests.support.served_models import Client
from tests.support.server import running_server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model is wide enough for INT8 to gain more than the noise."""
    folder = tmp_path_factory.mktemp("builds")
    write_pipeline(folder / "models", folder, width=768)
    (folder / "texts.txt").write_text("\n".join(sentences(150)))
    return folder


def builds_of(path, data, scratch, on_gpu=False):
    subject = open_subject(path, [], scratch)
    original = open_original(subject, InputChoice(data), TargetChoice(), scratch, Progress())
    shortlist = Shortlist(original, on_gpu, 100, scratch, Progress(), lambda: True)
    return {build.name.split(",")[0]: build for build in shortlist.make_all()}


def test_the_winner_is_installed_beside_the_original(folder, tmp_path):
    models = shutil.copytree(folder / "models", tmp_path / "models")
    before = (models / "text_model/1/model.onnx").read_bytes()
    flags = (
        "--input-data",
        folder / "texts.txt",
        "--variant=auto",
        "--apply",
        "--budget=50s",
        "--instances=1",
        "--threads=1",
    )
    process = run_repotool("analyze", models, *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "It takes up to 50 s" in process.stderr
    result = json.loads((tmp_path / "repotool-results/text/result.json").read_text())
    builds = {each["name"]: each for each in result["builds"]}
    assert {name.split(",")[0] for name in builds} == {
        "original",
        "no-padding",
        "buckets",
        "int8-dynamic",
        "int8-static",
        "openvino",
    }
    assert all(each["max_rate_rps"] or each["dropped"] for each in builds.values())
    assert result["best"]["max_rate_rps"] == builds[result["build"]]["max_rate_rps"]
    assert result["variants"]
    assert result["cost_tables"]
    assert (models / "text_model/1/model.onnx").read_bytes() == before
    assert (models / "text_model/2").exists() == (result["build"] != "original")
    for flags in ((), ("--model-config-name=version-1",)):
        assert run_repotool("validate", models, "--strict", *flags).returncode == 0
    [text] = sentences(1, seed=5)
    with running_server(models, "--device=cpu") as server:
        answer = Client(server, "http").infer("text", {"text": np.array([[text]], object)}).as_numpy("embedding")
    assert cosines(OnnxRuntime(folder / "plain.onnx").run(tokens(text))["embedding"], answer) > 0.99


def test_builds_of_a_pipeline_keep_their_accuracy(tmp_path):
    write_pipeline(tmp_path / "models", tmp_path, "logits")
    (tmp_path / "texts.txt").write_text("\n".join(sentences(300)))
    builds = builds_of(tmp_path / "models", tmp_path / "texts.txt", tmp_path)
    for name in ("no-padding", "buckets", "openvino"):
        assert (builds[name].dropped, builds[name].task.agreement.value) == (None, 1)
    dynamic = builds["int8-dynamic"]
    assert (dynamic.dropped, dynamic.precision, dynamic.task.verdict) == (None, "int8", "passed")
    assert 0.99 < dynamic.cosine < 1 - 1e-6


@pytest.mark.parametrize(("output", "had_goldens"), [("logits", False), ("embedding", False), ("embedding", True)])
def test_the_goldens_of_a_dynamic_build_allow_for_its_batches(tmp_path, output, had_goldens):
    models, data = tmp_path / "models", tmp_path / "texts.txt"
    write_pipeline(models, tmp_path, output)
    data.write_text("\n".join(sentences(100)))
    original = open_original(
        open_subject(models, [], tmp_path), InputChoice(data), TargetChoice(), tmp_path, Progress()
    )
    (tmp_path / "build").mkdir()
    made = Maker(original, tmp_path / "build", Progress()).dynamic_int8(Layout.UNPADDED)
    flags = ["--input-data", data, "--count=6"]
    if had_goldens:
        assert run_repotool("golden", "record", models, "--model=text", *flags).returncode == 0
        flags = ["--force"]
    shutil.copy(made.files["model.onnx"], models / "text_model/1")
    process = run_repotool("golden", "record", models, "--model=text", *flags)
    assert process.returncode == 0, process.stdout
    assert "as the model is quantized" in process.stdout + process.stderr
    assert not json.loads((models / "text/golden.json").read_text())["compare"][output].get("ignore")


def test_the_builds_for_a_gpu_make_models_that_load(tmp_path, monkeypatch):
    """TensorRT-RTX builds on the CPU, in TensorRT's place. No engine runs."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(
        making, "choose_toolchain", lambda _, __, precisions: choose_toolchain(PlanRuntime.RTX, ["89"], precisions)
    )
    write_pipeline(tmp_path / "models", tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(sentences(100)))
    subject = open_subject(tmp_path / "models", [], tmp_path)
    original = open_original(subject, InputChoice(tmp_path / "texts.txt"), TargetChoice(), tmp_path, Progress())
    makers = [Maker(original, Path(tempfile.mkdtemp(dir=tmp_path)), Progress()) for _ in range(2)]
    half = subject_with(makers[0].fp16(Layout.UNPADDED), subject, original.model, tmp_path / "half")
    assert 0.999 < BuildRunner(original, half, on_gpu=False).accuracy().outputs[0].cosine < 1
    made = makers[1].tensorrt(Layout.BUCKETS, Precision.FP8)
    assert "input_ids: 1x1 to 32x64" in made.note
    models = {each.name: each for each in subject_with(made, subject, original.model, tmp_path / "engine").models}
    assert (models["text_model"].backend, models["text_model"].versions[-1].number) == ("tensorrt", 2)
    assert models["text_preprocess"].config.parameters["pad_to_multiple_of"].string_value == "16"
    assert run_repotool("validate", tmp_path / "engine").returncode == 0


def test_no_padding_is_added_where_a_mask_does_not_hide_it(tmp_path):
    lines = (json.dumps({name: array[0].tolist() for name, array in tokens(text).items()}) for text in sentences(30))
    (tmp_path / "ids.jsonl").write_text("\n".join(lines))
    builds = builds_of(write_encoder(tmp_path / "leaky.onnx", masks=False), tmp_path / "ids.jsonl", tmp_path)
    assert [build.name for build in builds.values()] == ["int8-dynamic", "int8-static", "openvino"]
    assert builds["int8-dynamic"].dropped.startswith("Inconclusive: only 12 samples")
    assert builds["openvino"].dropped is None


def test_a_build_that_loses_accuracy_is_dropped_and_a_reshape_is_no_loss(tmp_path):
    """One channel is a thousand times the rest and counts for nothing, so one scale for all ruins the score."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[n, 4] x, float[n] s) => (float[n] score) '
        "<float[4, 1] w = {0, 1, -1, 1}, int64[1] last = {1}> "
        "{ p = MatMul(x, w) q = Squeeze(p, last) score = Mul(q, s) }"
    )
    onnx.save(model, tmp_path / "scorer.onnx")
    x = np.random.default_rng(0).normal(size=(200, 4)) * [1000, 1, 1, 1]
    np.savez(tmp_path / "rows.npz", x=np.float32(x), s=np.ones(200, np.float32))
    builds = builds_of(tmp_path / "scorer.onnx", tmp_path / "rows.npz", tmp_path)
    assert builds["int8-static"].dropped.startswith("It loses accuracy: score has a cosine")
    assert builds["openvino"].dropped is None


def test_made_up_inputs_prove_no_lossy_build(tmp_path):
    write_pipeline(tmp_path / "models", tmp_path)
    assert "made-up inputs" in builds_of(tmp_path / "models", None, tmp_path)["int8-dynamic"].dropped


def test_raw_text_reaches_a_member(folder, tmp_path):
    models, data = tmp_path / "models", folder / "texts.txt"
    write_pipeline(models, tmp_path, width=128)
    with running_server(models, "--device=cpu") as server:
        flags = "--url", server.http, "--input-data", data, "--concurrency=16", "--duration=1s"
        process = run_repotool("perf", "text_model", *flags)
        assert process.returncode == 0, process.stderr
        assert max(each["batch_size"] for each in server.statistics("text_model")["batch_stats"]) >= 4
    process = run_repotool("golden", "record", models, "--model=text_model", "--input-data", data, "--count=4")
    assert process.returncode == 0, process.stderr
    assert "input_ids" in (models / "text_model/golden.json").read_text()


@pytest.mark.parametrize(
    ("model", "old", "new"),
    [("text_model", "dynamic_batching", "version_policy { all { } } dynamic_batching"), ("text", ": -1", ": 1")],
)
def test_a_model_that_must_serve_its_old_version_is_refused_at_once(folder, tmp_path, model, old, new):
    models = shutil.copytree(folder / "models", tmp_path / "models")
    config = models / model / "config.pbtxt"
    config.write_text(config.read_text().replace(old, new))
    process = run_repotool("analyze", models, "--variant=auto", "--model=text_model", cwd=tmp_path)
    assert process.returncode == 2
    assert "does not serve just its newest" in process.stderr

import importlib.util
import json
import signal
import subprocess
import warnings
from contextlib import nullcontext

import numpy as np
import onnx
import psutil
import pytest

from repotool.config import parse_config
from repotool.doctor.probe_worker import check_build
from repotool.engine.toolchain import Toolchain
from repotool.errors import RepotoolError
from repotool.formats.reading import read_signature
from repotool.formats.sidecar import PlanRuntime, SidecarError, read_sidecar, sidecar_path
from repotool.formats.signature import ShapeRange
from repotool.gpus import Gpu
from repotool.graphs.files import load_graph
from repotool.precision import Precision
from repotool.quantize.widen import Widener
from tests.support import engine_models as models
from tests.support.cli import REPOTOOL

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="tensorrt-rtx is not installed"),
    pytest.mark.usefixtures("own_cache"),
]
RTX = ["--runtime", "rtx", "--sm", "89"]


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def build(repotool, repository):
    return lambda *arguments, expect=0: repotool("build-engine", *arguments, "--repo", repository, *RTX, expect=expect)


@pytest.fixture
def diagnostics(repotool, repository):
    return lambda: repotool("validate", repository, "--format", "json").json["diagnostics"]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def config_of(folder):
    return parse_config((folder / "config.pbtxt").read_text())


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "fp8", "int8", "int4", "fp8 --fp16"])
def test_every_precision_builds_with_a_dynamic_profile(build, diagnostics, repository, tmp_path, precision):
    case, flags = models.encoder(tmp_path), f"--{precision}".split()
    printed = build(*case.arguments, *flags, "--max-shapes", "input_ids:16x40").stdout
    folder = repository / f"encoder_{precision.split()[0]}"
    plan = folder / "1" / "model.plan"
    assert plan.read_bytes().startswith(b"vtrt")
    expected = ShapeRange((1, 1), (16, 12), (16, 40))
    assert read_signature(plan).profiles == ({"input_ids": expected, "attention_mask": expected},)
    config = config_of(folder)
    assert (config.platform, config.max_batch_size, config.output[0].dims) == ("tensorrt_plan", 16, [-1, 64])
    assert [each for each in diagnostics() if each["severity"] == "error"] == []
    sidecar = read_sidecar(plan)
    assert precision == "fp32" or sidecar.quantization["outputs"]["hidden"]["cosine"] > 0.95
    assert ("has not run" in printed) == (sidecar.engine_check is None)


@pytest.mark.parametrize("flags", ["--fp8", "--int8 --fp16", "--bf16"])
def test_convolutions_build(build, repository, tmp_path, flags):
    build(*models.convolutional(tmp_path).arguments, *flags.split(), "--name", "cnn")
    assert config_of(repository / "cnn").input[0].dims == [3, 12, 12]


def test_a_rebuild_adds_a_version_and_keeps_the_users_tuning(build, diagnostics, repository, tmp_path):
    case, folder = models.chain(tmp_path), repository / "chain_fp32"
    build(case.model)
    config = folder / "config.pbtxt"
    tuned = config.read_text().replace(
        "dynamic_batching {", "# Mine.\ndynamic_batching { preferred_batch_size: [4, 32]"
    )
    config.write_text(tuned)
    before = snapshot(repository)
    assert "unchanged" in build(case.model).stdout
    assert snapshot(repository) == before
    models.chain(tmp_path, layers=2)
    assert any("chain.onnx" in each["message"] and each["severity"] == "warning" for each in diagnostics())
    build(case.model, "--max-batch-size", 8, "--workspace", "1GiB", "--timing-cache", tmp_path / "timings")
    assert (folder / "2" / "model.plan").exists()
    assert (tmp_path / "timings").exists()
    assert "# Mine." in config.read_text()
    assert (config_of(folder).max_batch_size, config_of(folder).dynamic_batching.preferred_batch_size) == (8, [4])
    assert not any("chain.onnx" in each["message"] for each in diagnostics())


def test_the_sources_config_gives_the_profile_and_the_labels(build, repository, tmp_path):
    home = repository / "text"
    (home / "1").mkdir(parents=True)
    models.encoder(tmp_path).model.rename(home / "1" / "model.onnx")
    (home / "labels.txt").write_text("a\n")
    (home / "config.pbtxt").write_text(
        'max_batch_size: 5 input { name: "input_ids" data_type: TYPE_INT64 dims: 24 }'
        'output { name: "hidden" data_type: TYPE_FP32 dims: [24, 64] label_filename: "labels.txt" }'
    )
    build(home / "1" / "model.onnx")
    config = config_of(repository / "text_fp32")
    assert (config.max_batch_size, config.input[1].dims, config.output[0].dims) == (5, [24], [24, 64])
    assert (repository / "text_fp32" / config.output[0].label_filename).read_text() == "a\n"


def test_a_sidecar_is_bound_to_its_plan_and_its_format(build, repository, tmp_path):
    build(models.chain(tmp_path, batch=1).model)
    plan = repository / "chain_fp32" / "1" / "model.plan"
    assert config_of(plan.parent.parent).max_batch_size == 0
    plan.write_bytes(plan.read_bytes() + b"\0")
    with pytest.raises(SidecarError, match="another plan"):
        read_sidecar(plan)
    sidecar_path(plan).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(SidecarError, match="format_version 2"):
        read_sidecar(plan)


@pytest.mark.parametrize("kind", ["traced", "scripted", "exported"])
def test_pytorch_models_go_through_onnx(build, diagnostics, repository, tmp_path, kind):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)).eval()
    path, example = tmp_path / ("net.pt2" if kind == "exported" else "net.pt"), (torch.zeros(2, 64),)
    with warnings.catch_warnings(action="ignore"):
        if kind == "exported":
            batch = torch.export.Dim("batch", max=12)
            torch.export.save(torch.export.export(module, example, dynamic_shapes=({0: batch},)), path)
        else:
            (torch.jit.trace(module, example) if kind == "traced" else torch.jit.script(module)).save(path)
    np.savez(tmp_path / "data.npz", input=models.features()["x"])
    build(path, "--int8", "--calibration", tmp_path / "data.npz")
    config = config_of(repository / "net_int8")
    assert (config.max_batch_size, config.input[0].dims) == (12 if kind == "exported" else 32, [64])
    assert [each for each in diagnostics() if each["severity"] == "error"] == []


def test_a_refused_or_failed_build_leaves_everything_as_it_was(build, tmp_path):
    build(models.chain(tmp_path).model, "--name", "served")
    ruined = models.chain(tmp_path, "ruined", fragile=range(4))
    graph = "(float[n, 4, 4] x) => (float[n] y) { volume = Det(x) y = Relu(volume) }"
    unsupported = models.write_case(tmp_path, "determinant", graph, {}, {})
    before = snapshot(tmp_path)
    assert "nothing was installed" in build(*ruined.arguments, "--fp8", "--name", "served", expect=1).stderr
    assert "node 'volume' (Det)" in build(unsupported.model, "--name", "served", expect=2).stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("victim", "number"), [("command", signal.SIGINT), ("builder", signal.SIGSEGV)])
def test_an_interruption_or_a_crash_leaves_everything_as_it_was(tmp_path, monkeypatch, victim, number):
    case = models.encoder(tmp_path)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    before = snapshot(tmp_path)
    arguments = [*REPOTOOL, "build-engine", *case.arguments, "--repo", tmp_path / "models", *RTX]
    with psutil.Popen(arguments, stderr=subprocess.PIPE, text=True) as command:
        builder = wait_for_builder(command)
        builder.suspend()  # So that it can't finish first.
        (command if victim == "command" else builder).send_signal(number)
        if victim == "builder":
            builder.resume()
        error = command.communicate()[1]
    assert command.returncode == (130 if victim == "command" else 2), error
    assert victim == "command" or "Segmentation fault" in error
    assert not builder.is_running()
    assert snapshot(tmp_path) == before


def wait_for_builder(command):
    while command.poll() is None:
        for child in command.children():
            if "repotool.engine.build_worker" in child.cmdline():
                return child
    raise AssertionError(command.stderr.read())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp8 --synthetic --runtime rtx --sm 8.0", "FP8 needs SM 89"),
        ("--bf16 --runtime rtx --sm 75", "BF16 needs SM 80"),
        ("--runtime rtx --sm 90", "can't build for SM 90"),
        ("--runtime rtx --sm 89 --version-compatible", "is for --runtime tensorrt"),
        ("--runtime rtx --sm 89 --triton-release 25.12", "Triton 25.12 has no runtime"),
        ("--fp8 --int8", "exclude each other"),
        ("--runtime rtx --sm 89", "--max-shapes input_ids:32x128"),
        ("--runtime rtx --sm 89 --max-shapes input_id:4x8", "input_ids"),
        ("--runtime rtx --sm 89 --max-shapes input_ids:8", "the batch axis too"),
        ("--runtime rtx --sm 89 --min-shapes *:8x8 --max-shapes *:4x8", "out of order"),
        ("--runtime rtx --sm 89 --maxShapes input_ids:4x8,'attention_mask':4x9", "sizes [8, 9] to an axis"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(repotool, repository, tmp_path, flags, message):
    model = models.encoder(tmp_path).model
    assert message in repotool("build-engine", model, "--repo", repository, *flags.split(), expect=2).stderr
    assert not repository.exists()


def test_without_a_driver_tensorrt_says_so(repotool, repository, tmp_path):
    error = repotool("build-engine", models.chain(tmp_path).model, "--repo", repository, expect=2).stderr
    assert "no NVIDIA GPU and driver were found" in error


def test_another_kind_of_model_is_never_overwritten(build, repository, tmp_path):
    (repository / "taken").mkdir(parents=True)
    (repository / "taken" / "config.pbtxt").write_text('backend: "onnxruntime"')
    assert "no TensorRT engine" in build(models.chain(tmp_path).model, "--name", "taken", expect=2).stderr


@pytest.mark.parametrize(("precision", "quantized"), [("fp8", "first second"), ("int8", "stem first second features")])
def test_quantizers_go_where_tensorrt_has_kernels_and_on_the_skip(quantize, build, tmp_path, precision, quantized):
    quantize(*models.residual(tmp_path).arguments, f"--{precision}", "--fp16")
    nodes = onnx.load(tmp_path / "out.onnx").graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert [n.name for n in nodes if n.op_type == "Conv" and n.input[0] in dequantized] == quantized.split()
    assert [n.input[1] in dequantized for n in nodes if n.op_type == "Add"] == [True]
    build(tmp_path / "out.onnx")
    [plan] = tmp_path.glob("models/*/1/model.plan")
    assert (plan.parent.parent.name, read_sidecar(plan).precision) == (f"out_{precision}", precision)


def test_profiles_for_several_batch_sizes_are_named_in_the_config(build, diagnostics, repository, tmp_path, own_cache):
    model, folder = models.chain(tmp_path).model, repository / "chain_fp32"
    build(model, "--tune-batch", 8, "--tune-batch", 1, "--optimization-level", 0)
    sidecar = read_sidecar(folder / "1" / "model.plan")
    assert [(each["x"].optimum[0], each["x"].maximum[0]) for each in sidecar.profiles] == [(32, 32), (1, 1), (8, 8)]
    assert (config_of(folder).max_batch_size, config_of(folder).instance_group[0].profile) == (32, ["0", "1", "2"])
    (timings,) = (own_cache / "repotool" / "timings").iterdir()
    timings.write_bytes(b"damaged")
    build(model)
    assert config_of(folder).instance_group[0].profile == ["0"]
    assert [each for each in diagnostics() if each["severity"] == "error"] == []
    assert "batches of 1 to 32" in build(model, "--tune-batch", 33, expect=2).stderr
    assert "--plugin can't be loaded" in build(model, "--plugin", model, expect=2).stderr


@pytest.mark.parametrize(
    ("version", "release", "compatible", "message"),
    [
        ("10.14.1.48", "25.12", False, "which loads"),
        ("10.9.0.34", "25.12", True, "which loads"),
        ("10.14.1.48", "26.05", False, "is not known"),
        ("10.9.0.34", "25.12", False, "'tensorrt-cu13==10.14.*'"),
        ("10.14.1.48", "25.03", True, "'tensorrt-cu12==10.9.*'"),
        ("10.14.1.48", "24.01", True, "24.05 or later"),
    ],
)
def test_the_release_is_checked_against_the_toolchain(version, release, compatible, message):
    try:
        said = Toolchain(PlanRuntime.TENSORRT, "tensorrt", version, (89,), None).check_release(release, compatible)
    except RepotoolError as error:
        said = error.help
    assert message in said


@pytest.fixture
def build_on_a_card(build, monkeypatch, tmp_path):
    """The plan is real. What runs in its place is the graph, rounded as a GPU rounds it, and held to the profile."""
    monkeypatch.setattr("repotool.engine.toolchain.visible_gpus", lambda: [Gpu("0", "stand-in", "GPU-0", 1 << 33, 89)])

    def run(model, *flags, least=1):
        def open_engine(*_, **__):
            engine = Widener().widen(load_graph(model, tmp_path), rounding=True).open()
            compute = engine.run
            engine.run = lambda inputs, *_: compute(inputs) if min(map(len, inputs.values())) >= least else {}
            return engine

        monkeypatch.setattr("repotool.engine.build.TensorRtRuntime", open_engine)
        return build(model, *flags, "--format", "json").json

    return run


@pytest.mark.parametrize(("flags", "least"), [("--int8 --fp16", 0.99), ("--bf16", 0.995), ("--int4", 0.95)])
def test_a_graph_that_is_built_as_it_is_has_its_own_thresholds(quantize, build_on_a_card, tmp_path, flags, least):
    case = models.encoder(tmp_path)
    quantize(*case.arguments, *flags.split())
    check = build_on_a_card(tmp_path / "out.onnx", "--calibration", case.data)["engine_check"]
    assert (check["passed"], check["thresholds"]["cosine"]) == (True, least)


def test_an_engine_is_checked_above_the_gates_batch_and_timed_at_its_own(build_on_a_card, tmp_path):
    shapes = ["--min-shapes", "x:100x64", "--opt-shapes", "x:120x64", "--max-shapes", "x:128x64"]
    check = build_on_a_card(*models.chain(tmp_path).arguments, *shapes, least=100)["engine_check"]
    assert (check["passed"], check["samples"], check["timed_batch_size"]) == (True, 124, 120)


def test_a_graph_with_tensorrts_own_operators_is_installed_unchecked(build_on_a_card, tmp_path):
    graph = """(float[n, 64] x) => (float[n, 64] y) {
        q = trt.TRT_FP8QuantizeLinear(x, scale) d = trt.TRT_FP8DequantizeLinear(q, scale) y = Relu(d) }"""
    model = onnx.load(path := models.write_case(tmp_path, "own", graph, {"scale": 0.5}, {}).model)
    model.opset_import.add(domain="trt", version=1)
    onnx.save(model, path)
    outcome = build_on_a_card(path)
    assert (outcome["status"], outcome["engine_ran"]) == ("installed", False)
    assert "ONNX Runtime can't load" in outcome["unchecked"]


@pytest.mark.parametrize("factor", [1, -1])
def test_doctors_build_passes_only_an_engine_that_agrees_with_the_cpu(build_on_a_card, monkeypatch, tmp_path, factor):
    def open_engine(*_, **__):
        engine = load_graph(tmp_path / "probe.onnx", tmp_path / "engine").open()
        compute = engine.run
        engine.run = lambda inputs, *_: {"y": factor * compute(inputs)["y"]}
        return engine

    (tmp_path / "engine").mkdir()
    monkeypatch.setattr("repotool.engine.build.TensorRtRuntime", open_engine)
    monkeypatch.setattr("repotool.engine.engine_check._SECONDS", 0)
    with nullcontext() if factor == 1 else pytest.raises(RepotoolError, match="cosine of -1"):
        assert "cosine of 1.0" in check_build(
            PlanRuntime.RTX, Precision.FP8 if factor == 1 else Precision.FP16, tmp_path
        )

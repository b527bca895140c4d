import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from repotool.authoring.drafting import draft_model
from repotool.authoring.layout import install, link_model
from repotool.formats.reading import read_signature
from repotool.gpus import visible_gpus
from tests.support.cli import program_or_skip, run_repotool
from tests.support.model_files import (
    config_of,
    node,
    snapshot,
    strict_faults,
    value,
    write_dense,
    write_dense_with_external_data,
    write_onnx,
)
from tests.support.served_models import Client
from tests.support.server import running_server

TORCH_INPUTS = ["--input", "ids:int64:-1", "--input", "x:FP32:4"]
TORCH_OUTPUTS = ["--output", "scores:TYPE_FP32:3", "--output", "best:INT64:"]


def tensors(config):
    return [(each.name, list(each.dims)) for each in (*config.input, *config.output)]


@pytest.mark.parametrize(
    ("name", "flags", "placed"),
    [
        ("by_tracing.onnx", [], ["model.onnx"]),
        ("by_dynamo.onnx", [], ["by_dynamo.onnx.data", "model.onnx"]),
        ("scripted.pt", TORCH_INPUTS + TORCH_OUTPUTS, ["model.pt"]),
        ("traced.pt", TORCH_OUTPUTS, ["model.pt"]),
        ("network.xml", [], ["model.bin", "model.xml"]),
        ("classifier.json", [], ["xgboost.json"]),
        ("classifier.ubj", [], ["xgboost.ubj"]),
        ("regressor.json", [], ["xgboost.json"]),
        ("binary.txt", [], ["model.txt"]),
    ],
)
def test_each_format_validates_clean(init, repository, files, name, flags, placed):
    init(files / name, "--name", "m", *flags)
    assert sorted(path.name for path in (repository / "m" / "1").iterdir()) == placed
    assert config_of(repository / "m").HasField("dynamic_batching")
    assert strict_faults(repository) == []


def test_the_command_then_validate_strict(tmp_path):
    write_dense(tmp_path / "my ranker.v2.onnx")
    assert run_repotool("init", "my ranker.v2.onnx", "--max-batch-size", 16, cwd=tmp_path).returncode == 0
    assert config_of(tmp_path / "model_repository" / "my_ranker_v2").max_batch_size == 16
    assert run_repotool("validate", "--strict", tmp_path / "model_repository").returncode == 0


@pytest.mark.parametrize(
    ("content", "words"), [(None, "does not exist"), (40, "truncated"), (b"name,age\n", "not an ONNX model")]
)
def test_a_bad_file_gets_one_message_and_status_2(tmp_path, content, words):
    path = tmp_path / "model.onnx"
    if content:
        path.write_bytes(write_dense(path).read_bytes()[:content] if isinstance(content, int) else content)
    process = run_repotool("init", path, "--repo", tmp_path / "models")
    assert process.returncode == 2 and process.stderr.count("error:") == 1
    assert str(path) in process.stderr and words in process.stderr
    assert not (tmp_path / "models").exists()


def test_external_data_travels_with_the_model(init, repository, tmp_path):
    (tmp_path / "net.onnx" / "data").mkdir(parents=True)
    write_dense_with_external_data(tmp_path / "net.onnx" / "model.onnx", "data/w.bin")
    init(tmp_path / "net.onnx")
    linked = link_model(draft_model(tmp_path / "net.onnx"), tmp_path / "scratch")
    for folder in (repository / "net", linked):
        session = onnxruntime.InferenceSession(folder / "1" / "model.onnx", providers=["CPUExecutionProvider"])
        assert session.run(None, {"x": np.ones((1, 4), np.float32)})[0].tolist() == [[4, 4, 4]]
    assert (linked / "1" / "data" / "w.bin").is_symlink()
    (tmp_path / "net.onnx" / "data" / "w.bin").unlink()
    assert "'data/w.bin', which is missing" in init(tmp_path / "net.onnx", status=2)


def test_nothing_different_is_overwritten_without_force(init, repository, tmp_path):
    first, second = write_dense(tmp_path / "a" / "m.onnx"), write_dense(tmp_path / "b" / "m.onnx", scale=2)
    init(first)
    before = snapshot(repository)
    assert "wrote" not in init(first)
    assert "--force" in init(second, status=2)
    assert "config.pbtxt already exists" in init(first, "--max-batch-size", 2, status=2)
    assert snapshot(repository) == before
    init(second, "--force")
    assert (repository / "m" / "1" / "model.onnx").read_bytes() == second.read_bytes()


def test_force_replaces_a_link_and_spares_what_it_points_to(init, repository, tmp_path):
    first, second = write_dense(tmp_path / "a" / "m.onnx"), write_dense(tmp_path / "b" / "m.onnx", scale=2)
    link_model(draft_model(first), repository)
    original = first.read_bytes()
    init(second, "--force")
    assert first.read_bytes() == original != (repository / "m" / "1" / "model.onnx").read_bytes()


def test_a_failed_copy_leaves_nothing_behind(tmp_path):
    (tmp_path / "old").write_text("old")
    before = snapshot(tmp_path)
    contents = {
        tmp_path / "old": "new",
        tmp_path / "m" / "config": "text",
        tmp_path / "m" / "1" / "f": tmp_path / "gone",
    }
    with pytest.raises(FileNotFoundError):
        install(contents, force=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["../out", "a/b", ".hidden", "", "two\nlines"])
def test_a_name_must_be_one_folder(init, files, name):
    assert "can't be a model's name" in init(files / "dense.onnx", "--name", name, status=2)


def test_a_new_version_keeps_the_config(init, repository, tmp_path):
    init(write_dense(tmp_path / "m.onnx"))
    config = repository / "m" / "config.pbtxt"
    tuned = config.read_text() + '# Tuned.\ndefault_model_filename: "net.onnx"\n'
    config.write_text(tuned)
    retrained = write_dense(tmp_path / "retrained.onnx", scale=2)
    init(retrained, "--name", "m", "--new-version")
    assert "wrote" not in init(retrained, "--name", "m", "--new-version")
    init(retrained, "--name", "m", "--model-version", 10)
    assert "does not select version 5" in init(retrained, "--name", "m", "--model-version", 5)
    assert sorted(path.parent.name for path in repository.glob("m/*/net.onnx")) == ["10", "2", "5"]
    assert config.read_text() == tuned


@pytest.mark.parametrize("other", ["by_tracing.onnx", "traced.pt"])
def test_a_version_that_does_not_fit_the_config_is_refused(init, repository, files, other):
    init(files / "dense.onnx")
    before = snapshot(repository)
    assert "does not fit" in init(files / other, "--name", "dense", "--new-version", status=2)
    assert snapshot(repository) == before


def test_what_torchscript_lacks_is_asked_for_by_flag(init, files):
    printed = init(files / "scripted.pt", status=2)
    assert "--input ids:TYPE:DIMS" in printed and "--output OUTPUT__1:TYPE:DIMS" in printed and "--example" in printed
    assert "--input" not in init(files / "traced.pt", status=2)
    assert "Did you mean 'ids'" in init(files / "scripted.pt", "--input", "idz:INT64:5", status=2)
    assert "has INT64" in init(files / "traced.pt", "--input", "ids:FP32:5", status=2)


def test_outputs_keep_the_users_names_and_are_bound_by_index(init, repository, files):
    init(files / "scripted.pt", *TORCH_INPUTS, *TORCH_OUTPUTS)
    expected = [("ids", [-1]), ("x", [4]), ("scores__0", [3]), ("best__1", [1])]
    assert tensors(config_of(repository / "scripted")) == expected


@pytest.mark.parametrize(("flags", "ids", "scores"), [([], [5], [3]), (["--max-batch-size", 0], [2, 5], [2, 3])])
def test_tensors_from_an_example(init, repository, files, tmp_path, flags, ids, scores):
    inputs = {"x": np.zeros((2, 4), np.float32), "ids": np.zeros((2, 5), np.int64)}
    np.savez(tmp_path / "e.npz", **inputs, OUTPUT__0=np.zeros((2, 3), np.float32), OUTPUT__1=np.zeros(2, np.int64))
    init(files / "scripted.pt", "--example", tmp_path / "e.npz", *flags)
    assert tensors(config_of(repository / "scripted"))[::2] == [("ids", ids), ("OUTPUT__0", scores)]
    assert strict_faults(repository) == []


def test_outputs_from_a_trial_run(init, repository, files):
    init(files / "scripted.pt", *TORCH_INPUTS, "--trial-run")
    assert tensors(config_of(repository / "scripted"))[2:] == [("OUTPUT__0", [3]), ("OUTPUT__1", [1])]
    assert "failed in the trial run" in init(
        files / "scripted.pt", *TORCH_INPUTS[:3], "x:FP32:9", "--trial-run", status=2
    )


def test_a_plain_export_must_be_compiled(init, files):
    assert "--compile" in init(files / "exported.pt2", status=2)


@pytest.mark.integration
def test_a_compiled_export_validates_clean_and_has_the_same_signature(init, repository, files):
    if not shutil.which("g++"):
        pytest.skip("g++ is not on PATH")
    init(files / "exported.pt2", "--compile")
    assert strict_faults(repository) == [] and config_of(repository / "exported").max_batch_size == 64
    package = repository / "exported" / "1" / "model.pt2"
    compiled, plain = read_signature(package), read_signature(files / "exported.pt2")
    for one, other in zip(compiled.inputs + compiled.outputs, plain.inputs + plain.outputs, strict=True):
        assert (one.name, one.datatype, one.shape) == (other.name, other.datatype, other.shape)
    assert [each.name for each in config_of(repository / "exported").input] == ["KWARGS[ids]", "KWARGS[x]"]
    assert "wrote" not in init(package)


@pytest.mark.integration
def test_an_export_of_a_fixed_batch_is_filled_and_keeps_its_names(init, repository, tmp_path):
    torch = pytest.importorskip("torch")
    program_or_skip("g++")

    class Scorer(torch.nn.Module):
        def forward(self, features, scale):
            return {"scores": features * scale}

    torch.export.save(torch.export.export(Scorer(), (torch.ones(4, 3), torch.ones(4, 1))), tmp_path / "fixed.pt2")
    init(tmp_path / "fixed.pt2", "--compile", "--pad-batch")
    assert strict_faults(repository) == [] and config_of(repository / "fixed").max_batch_size == 4
    with running_server(repository, "--device=cpu") as server:
        for rows in range(1, 5):
            features, scale = np.float32(np.arange(3 * rows).reshape(rows, 3)), np.float32(np.arange(rows)[:, None])
            answer = Client(server, "http").infer("fixed", {"KWARGS[features]": features, "KWARGS[scale]": scale})
            np.testing.assert_array_equal(answer.as_numpy("RESULT[scores]"), features * scale)


def test_a_plan_brings_its_sidecar_and_its_profile(init, repository, files, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    flags = ["--runtime", "rtx", "--sm", 89, "--synthetic", "--max-batch-size", 12, "--name", "built"]
    assert run_repotool("build-engine", files / "dense.onnx", "--repo", tmp_path, *flags).returncode == 0
    plan = tmp_path / "built" / "1" / "model.plan"
    init(plan)
    assert config_of(repository / "built").max_batch_size == 12
    (only_fault,) = strict_faults(repository)  # The one kind of plan that can be built without a GPU.
    assert "TensorRT-RTX" in only_fault
    if not visible_gpus():
        alone = shutil.copy(plan, tmp_path / "alone.engine")
        assert "--max-batch-size N" in init(alone, status=2)
        init(alone, "--max-batch-size", 12, "--input", "x:FP32:4", "--output", "y:FP32:3")
        assert tensors(config_of(repository / "alone")) == tensors(config_of(repository / "built"))
        init(alone, "--name", "built", "--model-version", 2)


@pytest.mark.parametrize(("shape", "words"), [(None, "no declared rank"), (["n", 0], "no axis of size 0")])
def test_shapes_that_no_config_can_describe(init, tmp_path, shape, words):
    path = write_onnx(tmp_path / "m.onnx", [node("Relu", ["x"], ["y"])], [value("x", shape)], [value("y", shape)])
    assert words in init(path, status=2)


def test_a_classifier_with_a_zipmap_is_told_how_to_export(init, tmp_path):
    rows = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    output = helper.make_value_info("y", helper.make_sequence_type_proto(rows))
    nodes = [node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])]
    path = write_onnx(tmp_path / "m.onnx", nodes, [value("x", [None, 2])], [output], domains=["ai.onnx.ml"])
    onnx.checker.check_model(path)
    assert "'zipmap': False" in init(path, status=2)


def test_tensorflow_is_told_how_to_convert(init, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "saved_model.pb").write_bytes(b"\x08\x01\x12\x00")
    printed = init(tmp_path / "saved", status=2)
    assert "25.03" in printed and "tf2onnx" in printed


def test_a_python_model_needs_flags_unless_it_describes_itself(init, repository, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("class TritonPythonModel:\n    def execute(self, requests): ...\n")
    assert "--input NAME:TYPE:DIMS" in init(script, status=2)
    init(script, "--input", "in:0:string:1", "--output", "out:FP16:2,-1")
    assert tensors(config_of(repository / "script")) == [("in:0", [1]), ("out", [2, -1])]
    script.write_text(
        script.read_text() + "    @staticmethod\n    def auto_complete_config(config): return fill(config)\n"
    )
    init(script, "--name", "completing")
    assert strict_faults(repository) == []

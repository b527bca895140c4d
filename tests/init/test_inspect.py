import json

from tests.support.cli import run_repotool
from tests.support.model_files import write_dense, write_dense_with_external_data


def inspected(*arguments):
    process = run_repotool("inspect", *arguments)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout) if "json" in arguments else " ".join(process.stdout.split())


def test_a_file(tmp_path):
    path = write_dense_with_external_data(tmp_path / "m.onnx", names=("x\x1b[2J", "y"))
    (tmp_path / "weights.bin").unlink()
    text = inspected(path)
    assert "output y FP32 [batch, 3]" in text and "'weights.bin', which is missing" in text and "\x1b" not in text
    described = inspected(path, "--format", "json")
    assert (described["format"], described["weights_bytes"], described["inputs"][0]["shape"]) == ("onnx", 48, [-1, 4])


def test_what_a_file_does_not_hold_is_null(files):
    first = inspected(files / "scripted.pt", "--format", "json")["inputs"][0]
    assert (first["name"], first["datatype"], first["shape"]) == ("ids", None, None)


def test_a_repository_as_triton_sees_it(init, repository, tmp_path):
    for version in ("1", "2", "10"):
        write_dense(repository / "bare" / version / "model.onnx")
    init(write_dense(tmp_path / "head.onnx", widths=(3, 2), names=("y", "z")))
    init("--scaffold", "ensemble", "--name", "all", "--step", "bare", "--step", "head")
    (repository / "broken").mkdir()
    (repository / "broken" / "config.pbtxt").write_text("max_batch_size: many")

    models = {model["name"]: model for model in inspected(repository, "--format", "json")["models"]}
    bare = models["bare"]
    assert [(each["version"], each["weights_bytes"]) for each in bare["versions"]] == [(10, 48)]
    assert (bare["unserved_versions"], bare["config"]["max_batch_size"], bare["errors"]) == ([1, 2], 4, [])
    assert models["broken"]["errors"]
    text = inspected(repository)
    assert "step 2 bare.y -> head.y" in text and "will not load" in text
    assert "preferred_batch_size: [ 4 ]" in inspected(repository / "bare")


def test_a_missing_path_is_status_2(tmp_path):
    assert run_repotool("inspect", tmp_path / "absent").returncode == 2

import shutil

from tests.support.model_files import config_of, snapshot, strict_faults, write_dense, write_dense_with_external_data


def test_missing_configs_are_written_and_others_are_left(init, repository, files):
    write_dense(repository / "plain" / "1" / "model.onnx")
    write_dense(repository / "plain" / "10" / "model.onnx", widths=(6, 2))
    write_dense(repository / "fixed" / "1" / "resnet.onnx", batch=1)
    write_dense_with_external_data(repository / "folder" / "1" / "model.onnx" / "model.onnx")
    write_dense(repository / "tuned" / "1" / "model.onnx")
    (repository / "tuned" / "config.pbtxt").write_text("max_batch_size: 2\n")
    (repository / "forest" / "1").mkdir(parents=True)
    shutil.copy(files / "classifier.json", repository / "forest" / "1" / "model.json")

    init(repository, "--max-batch-size", 16, "--force", with_repo=False)

    assert (config_of(repository / "plain").input[0].dims, config_of(repository / "plain").max_batch_size) == ([6], 16)
    fixed = config_of(repository / "fixed")
    assert (fixed.default_model_filename, fixed.max_batch_size) == ("resnet.onnx", 0)
    assert config_of(repository / "folder").default_model_filename == ""
    assert (repository / "tuned" / "config.pbtxt").read_text() == "max_batch_size: 2\n"
    assert strict_faults(repository) == []
    before = snapshot(repository)
    assert "nothing was changed" in init(repository, with_repo=False)
    assert snapshot(repository) == before


def test_one_bad_model_does_not_stop_the_rest(init, repository):
    write_dense(repository / "a_broken" / "1" / "model.onnx").write_bytes(b"")
    write_dense(repository / "b_flat" / "model.onnx")
    write_dense(repository / "c_misnamed" / "1" / "model.onnx")
    (repository / "c_misnamed" / "config.pdtxt").write_text("")
    write_dense(repository / "d_sound" / "1" / "model.onnx")
    (repository / ".git").mkdir()
    printed = init(repository, with_repo=False, status=2)
    assert printed.count("error:") == 3
    assert "is empty" in printed and "no version folder" in printed and "config.pdtxt looks like" in printed
    assert [path.parent.name for path in repository.glob("*/config.pbtxt")] == ["d_sound"]


def test_one_models_folder_takes_flags(init, repository, files, monkeypatch):
    (repository / "scorer" / "1").mkdir(parents=True)
    shutil.copy(files / "traced.pt", repository / "scorer" / "1" / "model.pt")
    monkeypatch.chdir(repository / "scorer")
    init(".", "--output", "OUTPUT__0:FP32:3", "--output", "OUTPUT__1:INT64:", with_repo=False)
    assert config_of(repository / "scorer").name == "scorer"
    assert strict_faults(repository) == []


def test_a_folder_of_loose_files_is_told_what_to_run(init, repository):
    assert f"repotool init {write_dense(repository / 'net.onnx')} --repo" in init(repository, with_repo=False, status=2)

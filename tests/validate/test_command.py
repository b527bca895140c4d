import json
import os
from pathlib import Path

import pytest

from tests.support.cli import run_repotool
from tests.support.model_files import snapshot
from tests.support.repositories import PYTHON, SCRIPT, X, Y, ensemble, python_model, step, write_tree
from tests.validate.file_cases import ONNX, onnx_model

WITH_BATCH_AXIS = onnx_model(f"{ONNX}dynamic_batching {{ }}\n{X.replace('[ 4', '[ -1, 4').strip()}  # Ours.\n{Y}")


def validate(root, *flags):
    return run_repotool("validate", "models", *flags, cwd=root)


def test_text_shows_the_line_a_caret_and_the_help(tmp_path):
    write_tree(tmp_path / "models", WITH_BATCH_AXIS)
    run = validate(tmp_path)
    assert run.returncode == 1
    assert run.stdout == (
        "models/m/config.pbtxt:4:46: error[batch-axis-in-dims]: The dims of 'x' include the batch axis. "
        "max_batch_size is 8, so they mean [-1, -1, 4], and 1/model.onnx has [-1, 4].\n"
        '   4 | input { name: "x" data_type: TYPE_FP32 dims: [ -1, 4 ] }  # Ours.\n'
        "     |                                              ^^^^^^^^^\n"
        "  help: Write dims: [ 4 ].\n\n"
        "1 model checked: 1 error. --fix repairs 1; --diff shows how.\n"
    )


def test_diff_changes_nothing_and_fix_does_what_it_showed(tmp_path):
    before = snapshot(write_tree(tmp_path / "models", WITH_BATCH_AXIS))
    line = 'input { name: "x" data_type: TYPE_FP32 dims: [ 4 ] }  # Ours.\n'
    preview = validate(tmp_path, "--diff")
    assert (preview.returncode, f"\n+{line}" in preview.stdout) == (1, True)
    assert snapshot(tmp_path / "models") == before
    assert json.loads(validate(tmp_path, "--fix", "--format", "json").stdout)["passed"]
    assert line in (tmp_path / "models/m/config.pbtxt").read_text()


def test_programs_get_every_fault_with_both_ends(tmp_path):
    files = python_model(PYTHON.replace("FP32", "FP16", 1)) | ensemble(step()) | python_model("input {", "a b,c")
    write_tree(tmp_path / "models", files)
    errors = json.loads(validate(tmp_path, "--format", "json").stdout)["diagnostics"][:2]
    assert [(each["code"], each["severity"], each["model"], each["line"]) for each in errors] == [
        ("syntax-error", "error", "a b,c", 1),
        ("step-mismatch", "error", "e", 6),
    ]
    ends = [(end["file"], end["line"]) for end in errors[1]["related"]]
    assert ends == [("models/e/config.pbtxt", 3), ("models/m/config.pbtxt", 3)]

    (run,) = json.loads(validate(tmp_path, "--format", "sarif").stdout)["runs"]
    location = run["results"][0]["locations"][0]["physicalLocation"]
    assert location["artifactLocation"]["uri"] == "models/a%20b%2Cc/config.pbtxt"
    assert location["region"] == {"startLine": 1, "startColumn": 7, "endColumn": 8}
    assert {each["ruleId"] for each in run["results"]} <= {rule["id"] for rule in run["tool"]["driver"]["rules"]}

    annotations = validate(tmp_path, "--format", "github").stdout.splitlines()
    assert annotations[0].startswith("::error file=models/a b%2Cc/config.pbtxt,line=1,col=7,title=syntax-error::This")
    assert len(annotations) == len(run["results"]) + 1


def test_warnings_fail_only_when_strict_and_hints_never(tmp_path):
    write_tree(tmp_path / "models", python_model(PYTHON + X))
    flags = ([], ["--strict"], ["--strict", "--ignore", "duplicate-tensor"])
    assert [validate(tmp_path, *each).returncode for each in flags] == [0, 1, 0]


def test_a_repeated_hint_is_said_once_to_people_and_each_time_to_programs(tmp_path):
    write_tree(tmp_path / "models", python_model(name="a") | python_model(name="b") | python_model(name="c"))
    text = validate(tmp_path).stdout
    assert (text.count("hint[no-dynamic-batching]"), "In 3 models: a, b, c" in text) == (1, True)
    assert len(json.loads(validate(tmp_path, "--format", "json").stdout)["diagnostics"]) == 3


def test_no_code_from_the_repository_runs(tmp_path):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')\n{SCRIPT}    def auto_complete_config(c):\n        return c\n"
    write_tree(tmp_path / "models", python_model(script=script))
    assert validate(tmp_path).returncode == 0
    assert not (tmp_path / "ran").exists()


def test_files_without_end_are_refused(tmp_path):
    files = python_model("#" * (2 << 20), "large") | python_model("a { " * 50_000, "deep")
    files |= {"loop": Path("loop"), "pipe/config.pbtxt": os.mkfifo, "pipe/1/model.py": SCRIPT}
    files |= python_model(name="inner") | {"inner/1/up": Path("..")}
    write_tree(tmp_path / "models", files)
    report = json.loads(validate(tmp_path, "--format", "json").stdout)
    assert {each["model"]: each["code"] for each in report["diagnostics"] if each["severity"] == "error"} == {
        "large": "limit-exceeded",
        "deep": "limit-exceeded",
        "loop": "unreadable-path",
        "pipe": "unreadable-path",
    }


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["validate", "nowhere"], "does not exist"),
        (["validate", "empty"], "holds no models"),
        (["validate", "models", "--model", "mm"], "Did you mean 'm'?"),
        (["validate", "models", "--triton-release", "2.51"], "such as 25.01"),
        (["validate", "models", "--ignore", "no-versions"], "Did you mean 'no-version'?"),
        (["explain", "lfs"], "lfs-pointer"),
    ],
)
def test_what_cannot_be_checked_exits_2(arguments, says, tmp_path):
    write_tree(tmp_path / "models", python_model())
    (tmp_path / "empty").mkdir()
    run = run_repotool(*arguments, cwd=tmp_path)
    assert (run.returncode, says in run.stderr) == (2, True), run.stderr


def test_explain_shows_the_fault_and_the_help():
    text = run_repotool("explain", "member-version").stdout
    assert "means 0" in text
    assert "Help: Write `model_version: -1`" in text

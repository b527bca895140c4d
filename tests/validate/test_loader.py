from pathlib import Path

import pytest

from repotool.config import parse_config
from repotool.errors import RepotoolError
from repotool.repository import LoadOptions
from repotool.validate import check_ensemble, load_model, load_repository
from repotool.validate.review import Scope, review, with_settings
from tests.support.model_files import write_dense
from tests.support.repositories import PYTHON, SCRIPT, X, Y, ensemble, faults, findings, python_model, step, write_tree
from tests.validate.config_cases import DECOUPLED
from tests.validate.file_cases import ONNX, onnx_model, plan


def codes(diagnostics):
    return [each.code for each in diagnostics]


def test_an_onnx_model_is_completed_as_triton_would(tmp_path):
    model = load_model(write_tree(tmp_path, onnx_model(None)) / "m")
    assert (model.backend, model.config.max_batch_size) == ("onnxruntime", 4)
    assert model.config.dynamic_batching.preferred_batch_size == [4]
    assert model.config.input == parse_config(X).input
    assert model.written == parse_config("")


def test_a_whole_onnx_config_gets_no_batcher_and_a_whole_plans_does(tmp_path):
    models = [
        load_model(write_tree(tmp_path / name, files) / "m") for name, files in (("a", onnx_model()), ("b", plan()))
    ]
    assert [model.config.HasField("dynamic_batching") for model in models] == [False, True]


@pytest.mark.parametrize(
    ("policy", "served"),
    [("", [10]), ("all { }", [0, 2, 10]), ("latest { num_versions: 2 }", [2, 10]), ("specific { versions: 2 }", [2])],
)
def test_the_policy_chooses_versions_by_number(policy, served, tmp_path):
    config = ONNX + f"version_policy {{ {policy} }}" * bool(policy)
    write_tree(
        tmp_path, {"m/config.pbtxt": config} | {f"m/{name}/model.onnx": write_dense for name in (0, 2, 10, "011")}
    )
    assert [version.number for version in load_model(tmp_path / "m").versions] == served


def test_an_override_and_a_named_config_replace_the_file(tmp_path):
    write_tree(tmp_path, python_model("broken {") | {"m/configs/big.pbtxt": PYTHON.replace("8", "64")})
    assert load_model(tmp_path / "m", LoadOptions("big")).config.max_batch_size == 64
    assert codes(load_model(tmp_path / "m", LoadOptions("small")).errors) == ["syntax-error"]
    assert load_model(tmp_path / "m", override=parse_config(PYTHON)).errors == []
    with pytest.raises(RepotoolError, match="max_batch_size is -1"):
        load_model(tmp_path / "m", override=parse_config(PYTHON.replace("8", "-1"))).require_loadable()


def test_an_ensemble_is_checked_against_the_members_given(tmp_path):
    write_tree(tmp_path, python_model() | ensemble(step()))
    outer, smaller = load_model(tmp_path / "e"), parse_config(PYTHON.replace("8", "2"))
    assert check_ensemble(outer, {"m": load_model(tmp_path / "m")}) == []
    assert codes(check_ensemble(outer, {"m": load_model(tmp_path / "m", override=smaller)})) == ["member-batch-size"]


def test_a_decoupled_member_makes_every_ensemble_around_it_decoupled(tmp_path):
    files = python_model(PYTHON + DECOUPLED) | ensemble(step()) | ensemble(step("e", "in=in", "out=out"), name="a")
    assert load_repository(write_tree(tmp_path, files)).models["a"].config.model_transaction_policy.decoupled


def test_a_lone_ensemble_brings_its_members_faults_and_no_others(tmp_path, monkeypatch):
    write_tree(tmp_path, python_model("input {") | python_model("output {", "other") | ensemble(step()))
    monkeypatch.chdir(tmp_path / "e")
    for path in (tmp_path / "e", tmp_path / "e/config.pbtxt", Path()):
        repository = load_repository(path)
        assert [member.name for member in repository.members(repository.choose(None))] == ["m"]
        assert [(each.model, each.code) for each in faults(path)] == [("m", "syntax-error")]


def test_the_model_may_be_left_out_where_there_is_one(tmp_path):
    assert load_repository(write_tree(tmp_path, python_model() | {".git/HEAD": ""})).choose(None).name == "m"
    with pytest.raises(RepotoolError, match=r"2 models: m, n\. Choose one with --model"):
        load_repository(write_tree(tmp_path, python_model(name="n"))).choose(None)


def test_a_misspelled_field_hides_no_other_fault(tmp_path):
    write_tree(
        tmp_path,
        onnx_model(f"{ONNX}colour: 1\n{X.replace('dims', 'dim').replace('4', '5')}{Y.replace('FP32', 'BOOL')}"),
    )
    assert codes(faults(tmp_path)) == ["unknown-field", "unknown-field", "shape-mismatch", "type-mismatch"]


def test_every_placeholder_is_reported_and_nothing_else(tmp_path):
    config = 'backend: "${backend}"\nmax_batch_size: ${size}\ndynamic_batching { preferred_batch_size: [ ${a}, 4 ] }\n'
    found = findings(write_tree(tmp_path, python_model(config)))
    assert [(each.line, each.severity) for each in found] == [(1, "warning"), (2, "error"), (3, "error")]


@pytest.mark.parametrize(
    ("lines", "left"),
    [
        ('name: "a"  # repotool: ignore[name-mismatch, no-version]', []),
        ('# repotool: ignore[name-mismatch]\nname: "a"', []),
        ('name: "a"\n\n# repotool: ignore-file[name-mismatch]', []),
        ('name: "a"\n# repotool: ignore[name-mismatch]', ["name-mismatch"]),
        ('name: "# repotool: ignore[name-mismatch]"', ["name-mismatch"]),
    ],
)
def test_a_comment_turns_a_rule_off(lines, left, tmp_path):
    assert codes(faults(write_tree(tmp_path, python_model(PYTHON + lines)))) == left


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_apply_to_the_whole_repository(encoding, tmp_path):
    settings = '[validate]\r\nexclude = [".*"]\r\nbackends = ["own"]\r\nignore = ["no-dynamic-batching"]\r\n'
    files = {".git/HEAD": "", "n/config.pbtxt": 'backend: "own"', "n/1/model.py": SCRIPT} | python_model()
    assert not review(Scope(write_tree(tmp_path, files))).passed
    write_tree(tmp_path, {"repotool.toml": settings.encode(encoding)})
    assert codes(review(with_settings(Scope(tmp_path))).diagnostics) == ["unchecked-backend"]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ("[validate]\nignored = []", "Did you mean 'ignore'"),
        ("[validat]", "Did you mean 'validate'"),
        ('[validate]\nignore = ["no-versions"]', "Did you mean 'no-version'"),
        ("[validate]\ntriton_release = 25.10", "in quotes"),
        ("format_version = 2\nnew = 1", "Upgrade"),
        ("[validate", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_settings_is_an_error(settings, says, tmp_path):
    write_tree(tmp_path, python_model() | {"repotool.toml": settings})
    with pytest.raises(RepotoolError, match=says):
        with_settings(Scope(tmp_path))

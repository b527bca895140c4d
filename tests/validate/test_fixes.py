import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.mutants import make_mutant
from repotool.validate import reports
from repotool.validate.review import Scope, plan_fixes, review
from tests.config.strategies import any_config, joined, randoms, tokens_of
from tests.support.model_files import snapshot, write_dense
from tests.support.repositories import PYTHON, X, Y, ensemble, faults, python_model, step, write_tree
from tests.validate.config_cases import CONFIG_CASES
from tests.validate.file_cases import FILE_CASES, ONNX, onnx_model, plan

SLIPS = [
    *[('"x"', "\u201cx\u201d"), (": ", ":\u00a0"), (": ", " = "), (": ", " "), ("#", "//"), (" ]", ", ]")],
    *[("TYPE_FP32", "FLOAT32"), ("data_type", "dataType"), ("dims", "dim"), ("input", "inputs"), ("8", '"8"')],
    *[("[ 4", "[ -1, 4"), ("[ 3", "[ \u22121, 3"), ('"onnxruntime"', "onnxruntime"), ('"m"', '"other"')],
]


def fix(root):
    """Returns whether anything was changed."""
    repairs = plan_fixes(Scope(root), review(Scope(root)))
    repairs.apply()
    return bool(repairs.after or repairs.new_files)


@given(st.lists(st.sampled_from(SLIPS), unique=True, min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_mix_of_slips_is_fixed_in_one_pass(tmp_path_factory, slips, encoding):
    text = f'name: "m"  # Ours.\r\n{ONNX}{X}{Y}'
    for old, new in slips:
        text = text.replace(old, new, 1)
    root = write_tree(tmp_path_factory.mktemp("slips"), onnx_model(text.encode(encoding)))
    assert faults(root)
    assert fix(root)
    assert faults(root) == []
    assert b"# Ours.\r\n" in (root / "m/config.pbtxt").read_bytes()
    assert not fix(root)


def test_fixes_settle_and_fix_what_they_promise(tmp_path):
    trees = [case.files for case in CONFIG_CASES + FILE_CASES] + [make_mutant(seed).files for seed in range(200)]
    for index, files in enumerate(trees):
        root = write_tree(tmp_path / str(index), files)
        before = faults(root)
        if fix(root) and all(each.fix for each in before) and len(before) == 1:
            assert before[0] not in faults(root)
        assert not fix(root)


def test_an_ensemble_is_fixed(tmp_path):
    files = ensemble(step(reads="in=x", version="", mark="# First."))
    root = write_tree(tmp_path, python_model() | {"e/config.pbtxt": files["e/config.pbtxt"]})
    assert {each.code for each in faults(root)} == {"no-version", "swapped-map", "member-version"}
    fix(root)
    assert faults(root) == []
    assert (root / "e/1/.gitkeep").is_file()
    assert "# First." in (root / "e/config.pbtxt").read_text()


@pytest.mark.parametrize(
    "line",
    ["dynamic_batching { max_queue_delay_milliseconds: 5 }", 'name: "other"  # repotool: ignore[name-mismatch]'],
)
def test_what_is_doubtful_or_turned_off_is_left_alone(line, tmp_path):
    assert not fix(write_tree(tmp_path, python_model(PYTHON + line)))


def test_a_config_that_two_models_share_is_not_renamed(tmp_path):
    files = python_model(f'name: "m"\n{PYTHON}') | python_model(tmp_path / "m/config.pbtxt", "n")
    before = snapshot(write_tree(tmp_path, files))
    fix(tmp_path)
    assert snapshot(tmp_path) == before


def survives(root):
    result = review(Scope(root))
    plan_fixes(Scope(root), result)
    texts = [reports.as_text(result.diagnostics, lambda text, _: text), reports.as_github(result.diagnostics)]
    texts += [reports.as_sarif(result.diagnostics), reports.as_json(result.diagnostics, result.models, result.passed)]
    return all(b"\x1b" not in text.encode() for text in texts)


@settings(max_examples=200)
@given(st.binary(max_size=8), st.integers(0, 400), st.integers(0, 9), st.sampled_from(range(4)))
def test_no_bytes_give_a_traceback(tmp_path_factory, noise, at, length, target):
    root = write_tree(tmp_path_factory.mktemp("noise"), python_model() | ensemble(step()))
    write_dense(root / "o/1/model.onnx")
    path = root / ["m/config.pbtxt", "m/1/model.py", "e/config.pbtxt", "o/1/model.onnx"][target]
    data = path.read_bytes()
    at %= len(data)
    path.write_bytes(data[:at] + noise + data[at + length :])
    assert survives(root)


@settings(max_examples=300)
@given(randoms, st.sampled_from(["python", "onnxruntime", "tensorrt", "pytorch", "fil", "openvino", ""]))
def test_no_config_gives_a_traceback(tmp_path_factory, chance, backend):
    config = any_config(chance)
    config.backend = backend
    for field in ("platform", "default_model_filename", "version_policy", "runtime"):
        config.ClearField(field)
    for tensor in (*config.input, *config.output):
        tensor.name = chance.choice("xy")
    text = joined(tokens_of(config, chance), chance)
    assert survives(
        write_tree(
            tmp_path_factory.mktemp("any"),
            plan() | onnx_model() | python_model(text) | ensemble(step()) | python_model(name="a"),
        )
    )

"""Advice is tested by following it."""

import shutil

import pytest

from repotool.repository import Severity
from repotool.validate.catalog import RULES
from tests.support.cli import REPOTOOL, program_or_skip
from tests.support.model_files import shared_files
from tests.support.repositories import findings, write_tree
from tests.support.server import running_server
from tests.validate.advice import ADVICE
from tests.validate.config_cases import CONFIG_CASES
from tests.validate.file_cases import FILE_CASES, made_cases
from tests.validate.llm_cases import LLM_CASES

FIRST_CASES = {case.code: case for case in reversed(CONFIG_CASES + FILE_CASES + LLM_CASES)}
# These name an environment that the tests don't pack, warm up a script that answers nothing, or need Triton 24.11.
NEVER_STARTED = {"missing-environment", "ignored-parameter", "invalid-warmup", "idle-warmup", "invalid-metrics"}


def follow_advice(case, root):
    words, *edits = ADVICE[case.code]
    before = findings(write_tree(root, case.files), case.gpu, **case.options)
    assert words in next(each.help for each in before if each.code == case.code)
    for edit in edits:
        edit(root)
    return findings(root, case.gpu, **case.options)


def test_every_rule_that_reports_a_fault_has_its_advice_followed():
    assert set(ADVICE) == {code for code, rule in RULES.items() if rule.severity is not Severity.NOTE}


@pytest.mark.parametrize("code", ADVICE)
def test_following_the_advice_leaves_no_fault(code, tmp_path, tmp_path_factory):
    case = FIRST_CASES.get(code) or next(
        each for each in made_cases(shared_files(tmp_path_factory)) if each.code == code
    )
    left = follow_advice(case, tmp_path)
    assert [str(each) for each in left if each.code == code or each.severity in ("error", "warning")] == []


@pytest.mark.integration
@pytest.mark.parametrize(
    ("server_name", "files"), [("tritonserver", {"model.py"}), ("serve", {"model.py", "model.onnx"})]
)
def test_a_server_then_loads_the_repository(server_name, files, tmp_path):
    command = [*REPOTOOL, "serve", "--exit-with-stdin"] if server_name == "serve" else [program_or_skip(server_name)]
    root, refusals, loaded = tmp_path / "models", {}, 0
    root.mkdir()
    with running_server(root, "--model-control-mode=explicit", "--exit-timeout-secs=1", command=command) as server:
        for code in sorted(ADVICE.keys() & FIRST_CASES.keys() - NEVER_STARTED):
            follow_advice(FIRST_CASES[code], root)
            folders = sorted(root.iterdir())
            for folder in folders if any(path.name in files for path in root.glob("m/*/*")) else ():
                status, body = server.call(f"/v2/repository/models/{folder.name}/load", b"")
                refusals |= {} if status == 200 else {code: body}
                loaded += 1
            for folder in folders:
                server.call(f"/v2/repository/models/{folder.name}/unload", b"")
                shutil.rmtree(folder)
    assert refusals == {}
    assert loaded > 60

from pathlib import Path

import pytest

from repotool.repository import Severity
from repotool.validate.catalog import RULES, reference
from tests.support.model_files import shared_files
from tests.support.repositories import faults, findings, write_tree
from tests.validate.config_cases import CONFIG_CASES, SOUND
from tests.validate.file_cases import FILE_CASES, SOUND_FILES, made_cases, plan
from tests.validate.llm_cases import LLM_CASES, SOUND_LLMS


@pytest.mark.parametrize("case", CONFIG_CASES + FILE_CASES + LLM_CASES, ids=lambda case: case.code)
def test_one_cause_gives_one_diagnostic_at_its_line(case, tmp_path):
    case.check(tmp_path)


def test_files_from_other_libraries(tmp_path, tmp_path_factory):
    for index, case in enumerate(made_cases(shared_files(tmp_path_factory))):
        case.check(tmp_path / str(index))


@pytest.mark.parametrize("name", SOUND | SOUND_FILES | SOUND_LLMS)
def test_what_triton_loads_raises_no_alarm(name, tmp_path):
    assert faults(write_tree(tmp_path, (SOUND | SOUND_FILES | SOUND_LLMS)[name])) == []


def test_a_batch_outside_the_profile_is_reported_for_every_served_version(tmp_path):
    files = plan(most=4)
    files["m/config.pbtxt"] += "version_policy { all { } }"
    found = findings(write_tree(tmp_path, files | {"m/2/model.plan": files["m/1/model.plan"]}))
    messages = [each.message for each in found if each.severity is Severity.ERROR]
    assert len(messages) == 2
    assert "1/model.plan" in messages[0]
    assert "2/model.plan" in messages[1]


def test_every_rule_has_a_case(tmp_path_factory):
    cases = CONFIG_CASES + FILE_CASES + LLM_CASES + made_cases(shared_files(tmp_path_factory))
    assert {case.code for case in cases} == set(RULES)


def test_the_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert page.read_text() == reference(), "Run: repotool explain --markdown > docs/rules.md"

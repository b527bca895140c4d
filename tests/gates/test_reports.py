import json

import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt

from analyzer.checks.reports import as_json, as_junit, as_markdown, check_lines
from analyzer.checks.result import Check, CheckReport, CheckStatus

NAME = '=a|b <i>"c"</i> & *d* [e](f) `g` ]]>'
REPORT = CheckReport(
    "gate", NAME, NAME, [Check(NAME, status, status, NAME, [f"{NAME}\x1b[2J\x00\udc80"]) for status in CheckStatus]
)


def test_junit_marks_what_is_no_pass():
    (suite,) = JUnitXml.fromstring(as_junit(REPORT).encode())
    assert (suite.name, suite.tests, suite.failures, suite.errors, suite.skipped) == (NAME, 4, 1, 1, 1)
    results = {case.name: [(type(each), each.message) for each in case.result] for case in suite}
    assert results == {
        "passed": [],
        "failed": [(Failure, NAME)],
        "inconclusive": [(Error, NAME)],
        "skipped": [(Skipped, NAME)],
    }


def test_names_stay_text_in_markdown():
    tokens = MarkdownIt("commonmark").enable("table").parse(as_markdown(REPORT))
    spans = [span for token in tokens for span in token.children or ()]
    assert {span.type for span in spans} == {"text"}
    assert sum(span.content == NAME for span in spans) == len(CheckStatus)


def test_names_stay_text_in_json_and_on_a_terminal():
    assert json.loads(as_json(REPORT).encode())["checks"][0]["model"] == NAME
    shown = check_lines(REPORT.checks[0]).plain
    assert NAME in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("statuses", "overall"),
    [
        ("passed skipped", "passed"),
        ("passed inconclusive", "inconclusive"),
        ("inconclusive failed", "failed"),
        ("skipped", "inconclusive"),
    ],
)
def test_the_worst_check_decides(statuses, overall):
    assert (
        CheckReport("gate", "", "", [Check("", "", CheckStatus(each), "") for each in statuses.split()]).status
        == overall
    )

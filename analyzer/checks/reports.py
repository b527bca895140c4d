"""A report for a terminal, a CI system, a script and a pull request. Users' text stays text in each."""

import json
from dataclasses import asdict
from xml.etree import ElementTree

from rich.text import Text

from analyzer.checks.result import Check, CheckReport, CheckStatus
from analyzer.reports.content import TextTable
from analyzer.reports.markdown import escape, table
from perf.hardware import describe_hardware
from repotool import __version__
from repotool.validate.reports import printable

JSON_FORMAT_VERSION = 1
_COLORS = {
    CheckStatus.PASSED: "green",
    CheckStatus.FAILED: "bold red",
    CheckStatus.INCONCLUSIVE: "yellow",
    CheckStatus.SKIPPED: "dim",
}
# JUnit has no "inconclusive", and CI systems show a skipped test as harmless.
_JUNIT_ELEMENTS = {CheckStatus.FAILED: "failure", CheckStatus.INCONCLUSIVE: "error", CheckStatus.SKIPPED: "skipped"}
# GitHub refuses a comment of more than 65,536 characters.
_MARKDOWN_DETAILS = 60


def headline(report: CheckReport) -> str:
    counts = ", ".join(f"{report.count(status)} {status}" for status in CheckStatus if report.count(status))
    return f"{report.command} {report.status}: {counts or 'nothing was checked'}"


def check_lines(check: Check) -> Text:
    text = Text.assemble((f"{check.status:<12}", _COLORS[check.status]), " ", (_line(_title(check)), "bold"))
    text.append(f": {_line(check.summary)}")
    for detail in check.details:
        text.append(f"\n{'':<15}{_line(detail)}")
    return text


def closing_line(report: CheckReport) -> Text:
    return Text.assemble((headline(report), _COLORS[report.status]), f", on {_line(report.target)}.")


def as_json(report: CheckReport) -> str:
    head = {"format_version": JSON_FORMAT_VERSION, "repotool_version": __version__, "status": report.status}
    return json.dumps({**head, "hardware": asdict(describe_hardware()), **asdict(report)}, indent=2) + "\n"


def as_markdown(report: CheckReport) -> str:
    rows = [[check.status, _line(_title(check)), _line(check.summary)] for check in report.checks]
    blocks = [
        f"## {headline(report)}",
        escape(_line(f"Checked {report.repository} on {report.target}.")),
        table(TextTable(["result", "check", "what was seen"], rows, range(0))),
    ]
    room = _MARKDOWN_DETAILS
    for check in sorted(report.checks, key=lambda check: check.status is not CheckStatus.FAILED):
        if shown := check.details[:room]:
            room -= len(shown)
            blocks.append(f"### {escape(_line(_title(check)))}")
            blocks.append("\n".join(f"- {escape(_line(detail))}" for detail in shown))
    if left_out := sum(len(check.details) for check in report.checks) - (_MARKDOWN_DETAILS - room):
        blocks.append(f"The job's log has {left_out} more lines.")
    return "\n\n".join(blocks) + "\n"


def as_junit(report: CheckReport) -> str:
    """A suite for each model, and a test for each check."""
    name = f"repotool {report.command}"
    root = ElementTree.Element("testsuites", {"name": name, **_totals(list(report.checks))})
    for model in dict.fromkeys(check.model for check in report.checks):
        checks = [check for check in report.checks if check.model == model]
        owner = _line(model) or "repository"
        skipped = str(sum(check.status is CheckStatus.SKIPPED for check in checks))
        suite = ElementTree.SubElement(root, "testsuite", {"name": owner, **_totals(checks), "skipped": skipped})
        for check in checks:
            case = ElementTree.SubElement(suite, "testcase", classname=owner, name=check.name)
            case.set("time", f"{check.seconds:.3f}")
            if check.status is CheckStatus.PASSED:
                outcome = ElementTree.SubElement(case, "system-out")
            else:
                attributes = {"type": str(check.status), "message": _line(check.summary)}
                outcome = ElementTree.SubElement(case, _JUNIT_ELEMENTS[check.status], attributes)
            outcome.text = "\n".join(map(_line, [check.summary, *check.details]))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _totals(checks: list[Check]) -> dict[str, str]:
    statuses = [check.status for check in checks]
    return {
        "tests": str(len(checks)),
        "failures": str(statuses.count(CheckStatus.FAILED)),
        "errors": str(statuses.count(CheckStatus.INCONCLUSIVE)),
        "time": f"{sum(check.seconds for check in checks):.3f}",
    }


def _title(check: Check) -> str:
    return f"{check.model} / {check.name}" if check.model else check.name


def _line(text: str) -> str:
    """Control characters would steer a terminal, and XML can't hold them."""
    return printable(" ".join(text.split()))

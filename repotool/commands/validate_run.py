"""What `validate` does with its options: check, fix and report."""

import difflib
import os
import re
import sys
from dataclasses import replace

import typer

from repotool.cloud import local_repository, refuse_url
from repotool.config import encode_config_text
from repotool.errors import ExitStatus
from repotool.output.formats import Format
from repotool.units import counted
from repotool.validate import reports
from repotool.validate.review import Fixes, Review, Scope, plan_fixes, review, with_settings


def run(repo: str, scope: Scope, report_format: Format, *, fix: bool, diff: bool) -> None:
    """`repo` may be a URL, and `scope` is then given the path of its copy."""
    if fix:
        refuse_url(repo, "--fix")
    with local_repository(repo, lazy=True) as path:
        scope = with_settings(replace(scope, path=path))
        result = review(scope)
        if diff:
            _show_diff(plan_fixes(scope, result))
        else:
            result = _repair(scope, result) if fix else result
            typer.echo(_report(result, report_format), nl=False)
    raise typer.Exit(ExitStatus.OK if result.passed else ExitStatus.FAILED)


def _repair(scope: Scope, result: Review) -> Review:
    fixes = plan_fixes(scope, result)
    fixes.apply()
    for verb, paths in (("Fixed", fixes.after), ("Created", fixes.new_files)):
        for path in sorted(paths):
            typer.echo(reports.printable(f"{verb} {path}"), err=True)
    for path, other in sorted(fixes.shared.items()):
        note = f"Not fixed: {path} is the same file as {other}, which the fix would change too. Give it a copy."
        typer.echo(reports.printable(note), err=True)
    return review(scope) if fixes.after or fixes.new_files else result


def _show_diff(fixes: Fixes) -> None:
    for path, text in sorted(fixes.after.items()):
        before, after = (re.findall(r"[^\n]*\n|[^\n]+", each) for each in (fixes.before[path], text))
        for line in difflib.unified_diff(before, after, str(path), str(path)):
            if sys.stdout.isatty():
                typer.echo(reports.printable(line.rstrip("\r\n")))
            else:  # Exact, for `patch -p0`.
                ending = "" if line.endswith("\n") else "\n\\ No newline at end of file\n"
                typer.echo(encode_config_text(line + ending), nl=False)
    for path in sorted(fixes.new_files):
        typer.echo(reports.printable(f"New file: {path}"))
    typer.echo(f"--fix would change {counted(len(fixes.after) + len(fixes.new_files), 'file')}.", err=True)


def _report(result: Review, report_format: Format) -> str:
    if report_format is Format.JSON:
        return reports.as_json(result.diagnostics, result.models, result.passed)
    if report_format is Format.SARIF:
        return reports.as_sarif(result.diagnostics)
    is_text = report_format is Format.TEXT
    body = reports.as_text(result.diagnostics, _paint) if is_text else reports.as_github(result.diagnostics)
    return f"{body}{reports.summary(result.diagnostics, len(result.models))}\n"


def _paint(text: str, color: str) -> str:
    """Not through rich, whose import would take as long as the whole check. `echo` drops colors off a terminal."""
    return text if os.environ.get("NO_COLOR") else typer.style(text, fg=color, bold=True)

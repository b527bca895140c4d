"""`repotool validate`."""

import difflib
import os
import re
import sys
from typing import Annotated, Literal

import typer

from repotool.cloud import local_repository, refuse_url
from repotool.config import encode_config_text
from repotool.errors import ExitStatus, RepotoolError
from repotool.output.formats import FORMAT_OPTION, Format
from repotool.repository import LoadOptions
from repotool.units import counted
from repotool.validate import reports
from repotool.validate.catalog import find_rule
from repotool.validate.review import Fixes, Review, Scope, plan_fixes, review, with_settings


def validate(
    repo: Annotated[str, typer.Argument(metavar="REPO", help="A repository or one model's folder, by path or URL.")],
    model: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Check only this model. Repeatable.")] = None,
    report_format: Annotated[
        Literal[Format.TEXT, Format.JSON, Format.SARIF, Format.GITHUB], FORMAT_OPTION
    ] = Format.TEXT,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    fix: Annotated[bool, typer.Option("--fix", help="Apply the safe fixes, keeping comments and layout.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show what --fix would change, and change nothing.")] = False,
    ignore: Annotated[list[str] | None, typer.Option(metavar="CODE", help="Turn a rule off. Repeatable.")] = None,
    triton_release: Annotated[
        str | None, typer.Option(metavar="YY.MM", help="Also check what depends on this release, such as 25.01.")
    ] = None,
    model_config_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="As Triton's flag: use configs/NAME.pbtxt where there is one.")
    ] = None,
    disable_auto_complete_config: Annotated[
        bool, typer.Option("--disable-auto-complete-config", help="As Triton's flag: every config must be complete.")
    ] = False,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME|SIZE", help="Also check that the models fit this GPU, such as L4.")
    ] = None,
) -> None:
    """Report every fault in a repository, as Triton would: without a GPU, and without running any of its code.

    An error means that Triton would refuse to load the model; a warning, that it loads and then misbehaves; a hint,
    that it could be faster; a note, that something could not be checked. `repotool explain CODE` says more.
    """
    if diff and report_format is not Format.TEXT:
        raise RepotoolError(f"--diff prints a patch, so it can't go with --format {report_format}.", "Leave one out.")
    options = LoadOptions(model_config_name, triton_release, auto_complete=not disable_auto_complete_config)
    ignored = frozenset(find_rule(code, "--ignore").code for codes in ignore or () for code in codes.split(","))
    if fix:
        refuse_url(repo, "--fix")
    with local_repository(repo, lazy=True) as path:
        scope = with_settings(Scope(path, options, tuple(model) if model else None, ignored, strict, gpu))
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
        typer.echo(reports.printable(f"New empty file: {path}"))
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

"""`repotool validate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from repotool.errors import RepotoolError
from repotool.formats.onnx_session_process import SESSION_PROCESS
from repotool.output.formats import FORMAT_OPTION, Format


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
    if any(Path(repo).glob("*/*/*.onnx")) or any(Path(repo).glob("*/*.onnx")):
        SESSION_PROCESS.start_early()
    # Imported only now: that takes as long as the child's start, and so hides it.
    from repotool.commands.validate_run import run
    from repotool.repository import LoadOptions
    from repotool.validate.catalog import find_rule
    from repotool.validate.review import Scope

    options = LoadOptions(model_config_name, triton_release, auto_complete=not disable_auto_complete_config)
    ignored = frozenset(find_rule(code, "--ignore").code for codes in ignore or () for code in codes.split(","))
    scope = Scope(Path(repo), options, tuple(model) if model else None, ignored, strict, gpu)
    run(repo, scope, report_format, fix=fix, diff=diff)

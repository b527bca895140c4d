"""`repotool report` and `repotool compare`: views of saved results."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from analyzer.reports import markdown, terminal
from analyzer.reports.comparison import comparison
from analyzer.reports.csv import render_csv
from analyzer.reports.folder import is_report
from analyzer.reports.html import render_html
from analyzer.result import RESULT_FILE, load_result
from repotool.errors import RepotoolError
from repotool.files import has_content, refuse_input, write_atomically
from repotool.output.console import show
from repotool.output.formats import FORMAT_OPTION, Format

SavedResult = Annotated[Path, Argument(help="A result.json, or the folder that holds one.")]


_RENDERERS = {
    Format.HTML: render_html,
    Format.MARKDOWN: markdown.render_markdown,
    Format.CSV: render_csv,
}
_SUFFIXES = {".html": Format.HTML, ".md": Format.MARKDOWN, ".csv": Format.CSV}


def report(
    result: SavedResult,
    output_format: Annotated[
        Literal[Format.TEXT, Format.HTML, Format.MARKDOWN, Format.CSV] | None,
        Option("--format", help="[default: by -o, else text]"),
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write to this file.")] = None,
    force: Annotated[bool, Option("--force", help="Replace a file that is no report.")] = False,
) -> None:
    """Render a saved analysis again."""
    saved = load_result(result)
    refuse_input(output, [result, result / RESULT_FILE], "Give another -o.")
    if output and has_content(output) and not (force or is_report(output)):
        raise RepotoolError(f"{output} already exists, and is no report.", "Give another -o, or --force to replace it.")
    render = _RENDERERS.get(output_format or _SUFFIXES.get(output.suffix.lower() if output else "", Format.TEXT))
    if output and render:
        write_atomically(output, render(saved))
    elif output:
        raise RepotoolError(f"{output} names no format.", "End it in .html, .md or .csv, or give one with --format.")
    elif render:
        print(render(saved), end="")
    else:
        show(*terminal.render_terminal(saved))


def compare(
    first: SavedResult,
    second: SavedResult,
    output_format: Annotated[Literal[Format.TEXT, Format.MARKDOWN], FORMAT_OPTION] = Format.TEXT,
) -> None:
    """Set two saved analyses side by side, and say where they were not measured alike."""
    table, differences = comparison(load_result(first), load_result(second), [str(first), str(second)])
    if output_format is Format.MARKDOWN:
        print(markdown.table(table), *map(markdown.escape, differences), sep="\n\n")
        return
    show(terminal.table(table), *differences)

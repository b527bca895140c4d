"""Where commands print: results to stdout, progress to stderr.

Markup is off, since names of models and tensors may hold brackets. Style with `rich.text.Text`.
"""

from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

_LOG_WIDTH = 160

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def show(*parts: RenderableType) -> None:
    """Print to stdout. Sentences stay on one line, for searching in a log, and tables fit the terminal."""
    if not stdout.is_terminal:
        stdout.width = max(stdout.width, _LOG_WIDTH)
    for part in parts:
        if isinstance(part, str | Text):
            stdout.print(part)
            continue
        for line in stdout.render_lines(part, pad=False):
            text = Text.assemble(*((piece.text, piece.style or "") for piece in line))
            text.rstrip()  # Cells are padded to their column's width.
            stdout.print(text)


def labelled(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, text in rows:
        table.add_row(label, Text(text))
    return table

"""A result for the terminal. The answer comes last there, since that is what stays on the screen."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from analyzer.reports import content, sweep
from analyzer.result import Result

_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


def render_terminal(result: Result) -> list[RenderableType]:
    parts = [part for each in (*(() if result.builds else result.variants), result) for part in _one(each)]
    if result.variants or result.builds:
        parts += [Text(), table(content.rivals_table(result))]
    return parts


def table(source: content.TextTable) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, heading in enumerate(source.headings):
        numeric = index in source.numeric
        shown.add_column(Text(heading), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for index, row in enumerate(source.rows):
        shown.add_row(*map(Text, row), style="bold green" if index == source.marked else None)
    return shown


def _one(result: Result) -> Iterator[RenderableType]:
    if result.trials:
        yield from (Text(), Text(sweep.title(result), style="bold"), table(sweep.table(result)))
        yield from (Text(sweep.legend(result), style="dim"), Text())
    for heat_map in sweep.heat_maps(result)[:1]:
        yield from (table(heat_map.as_table()), Text())
    if result.best:
        lines = content.config_diff(result.best).splitlines() or ["Your config needs no change."]
        yield from (Text(line, style=_DIFF_STYLES.get(line[:1], "")) for line in lines)
        yield Text()
    yield Text(content.headline(result), style="bold")
    for label, value, how in content.key_figures(result):
        yield Text.assemble(f"  {label:<18}", (value, "bold"), (f" ({how})", "dim"))
    yield Text()
    yield from map(Text, result.findings)

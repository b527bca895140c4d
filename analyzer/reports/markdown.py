"""A result as Markdown."""

import re
from collections.abc import Iterator

from analyzer.reports import content, sweep
from analyzer.result import Result
from perf.figures import figure


def render_markdown(result: Result) -> str:
    blocks = list(_one(result))
    if result.variants or result.builds:
        blocks[2:2] = [table(content.rivals_table(result))]
    return "\n\n".join([*blocks, *(block for variant in result.variants for block in _one(variant))]) + "\n"


def escape(text: str) -> str:
    """Users' text stays text, and stays on its line."""
    return re.sub(r"([\\`*_\[\]<>|~&$#@!])", r"\\\1", " ".join(text.split()))


def table(source: content.TextTable) -> str:
    rule = ["---:" if index in source.numeric else "---" for index in range(len(source.headings))]
    rows = [
        [f"**{escape(cell)}**" if index == source.marked else escape(cell) for cell in row]
        for index, row in enumerate(source.rows)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [list(map(escape, source.headings)), rule, *rows])


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def _one(result: Result) -> Iterator[str]:
    yield from (f"# {escape(result.title)}", f"**{escape(content.headline(result))}**")
    yield _bullets([f"{label}: {value} ({how})" for label, value, how in content.key_figures(result)] + result.findings)
    if best := result.best:
        diff = content.config_diff(best)
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", diff))])
        yield from ("## The change to your config", f"{fence}diff\n{diff}{fence}" if diff else "None.")
        split = [[stage, figure(milliseconds)] for stage, milliseconds in content.time_split(best)]
        yield from ("## Where the time goes", table(content.TextTable(["stage", "mean ms"], split, range(1, 2))))
    if result.trials:
        yield from (f"## {sweep.title(result)}", table(sweep.table(result)), escape(sweep.legend(result)))
        yield from (table(heat_map.as_table()) for heat_map in sweep.heat_maps(result)[:1])
    yield from ("## Setup", _bullets([f"{label}: {text}" for label, text in content.setup_facts(result)]))

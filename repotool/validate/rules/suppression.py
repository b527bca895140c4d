"""Comments that turn rules off: `# repotool: ignore[CODE]` for a line, and `ignore-file[CODE]` for a config."""

import re
from collections import defaultdict
from collections.abc import Collection

from repotool.config.text import Span
from repotool.config.tokens import find_strings
from repotool.repository.model import Model
from repotool.spelling import did_you_mean
from repotool.validate.rule import WARNING, Diagnostics, Rule

UNKNOWN_CODE = Rule(
    "unknown-code",
    WARNING,
    "A `# repotool: ignore[...]` comment names no code, or one that doesn't exist, so it turns nothing off.",
    "Write the code that the report shows, as in `# repotool: ignore[no-dynamic-batching]`.",
)
_COMMENT = re.compile(r"#[ \t]*repotool:[ \t]*ignore(-file)?(?:\[([^\]\n]{0,500})\])?")


def without_suppressed(model: Model, known: Collection[str]) -> Diagnostics:
    """A comment on a line of its own applies to the next line."""
    text = model.text
    by_line: dict[int | None, set[str]] = defaultdict(set)
    comments = list(_COMMENT.finditer(text))
    in_quotes = {offset for string in find_strings(text) for offset in range(*string)} if comments else ()
    for comment in comments:
        if comment.start() in in_quotes:
            continue
        line, _ = model.document.position(comment.start())
        stands_alone = model.document.lines[line - 1].lstrip().startswith("#")
        for code in (comment[2] or "").replace(",", " ").split() or [""]:
            by_line[None if comment[1] else line + stands_alone].add(code)
            if code not in known:
                message = f"There is no rule '{code}'." if code else "This comment names no rule."
                yield UNKNOWN_CODE.at(
                    model, Span(*comment.span()), message, did_you_mean(code, known) if code else None
                )
    for diagnostic in model.diagnostics:
        on_its_line = by_line[diagnostic.line] if diagnostic.file == model.config_path else ()
        if diagnostic.code not in by_line[None] and diagnostic.code not in on_its_line:
            yield diagnostic

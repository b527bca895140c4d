"""The times of `--replay`: in seconds from any origin or as ISO 8601 times, alone or in one column of a table."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from repotool.data.input_file import InputFile
from repotool.data.tables import Row, Table, data_columns, is_value
from repotool.errors import RepotoolError

_DAY_SECONDS = 24 * 3600
_TITLE = re.compile(r"\s*(t|ts|(arrival[ _]?)?time(stamp)?|arrivals?|date(time)?|seconds)([ _]s)?\s*", re.IGNORECASE)


def read_arrival_times(path: Path) -> list[float]:
    file = InputFile(path)
    return list(file.counting(_read(file), "arrival time"))


def _read(file: InputFile) -> Iterator[float]:
    table = Table(file, _TITLE.fullmatch, comments=True)
    if not table.head:
        return
    header = table.header_above_numbers(_cannot_follow_zero)
    rows = [row for row in table.head if header is None or row.line > header.line] or table.head[-1:]
    columns = data_columns(header, rows[0])
    # As Python's logging writes it, `09:30:00,125` is one time.
    is_whole = table.delimiter == "," and (header is None or len(header.cells) == 1) and len(rows[0].cells) <= 2
    if is_whole and _parse_time(",".join(rows[0].cells)) is not None:
        texts = ((row.line, ",".join(row.cells)) for row in table.rows(header, [0], width=2))
    else:
        column = _time_column(file, header, rows, columns)
        texts = ((row.line, row.cells[column]) for row in table.rows(header, [column]))
    for line, text in texts:
        if (time := _parse_time(text)) is None:
            raise RepotoolError(
                f"{file.path}:{line}: {text[:40]!r} is not a time.",
                "Write one arrival on each line: seconds such as 12.5, or a time such as 2026-01-31T09:30:00.125.",
            )
        yield time


def _cannot_follow_zero(rows: Sequence[Row]) -> bool:
    """Many traces start at 0, but none goes on with a clock's time, or with 0 spelled another way."""
    time = _parse_time(rows[0].cells[0]) if rows else None
    return time is not None and (time > _DAY_SECONDS or rows[0].cells == ["0.0"])


def _time_column(file: InputFile, header: Row | None, rows: list[Row], columns: list[int]) -> int:
    """The one that is titled so, or the only one with values, or a first one that is no count and no id."""
    first = rows[0].cells
    titled = [index for index in columns if header and _TITLE.fullmatch(header.cells[index])]
    found = titled or [index for index in columns if index < len(first) and is_value(first[index])] or columns[:1]
    is_fine = not titled and any(re.search(r"[.:]\d", "".join(row.cells[found[0] : found[0] + 1])) for row in rows)
    if len(found) > 1 and not is_fine:
        raise RepotoolError(
            f"{file.place((header or rows[0]).line)}: several columns may hold the times, or a comma is a decimal one.",
            "Add a header in which just one column is named `time`, and write 1.5 for one and a half.",
        )
    if len(columns) > 1:
        file.notes.append(f"the times are in column {found[0] + 1}")
    return found[0]


def _parse_time(text: str) -> float | None:
    with suppress(ValueError):
        return float(text) if math.isfinite(float(text)) else None
    with suppress(ValueError):
        return datetime.fromisoformat(text.strip()).timestamp()
    return None

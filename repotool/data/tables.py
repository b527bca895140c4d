"""CSV and plain lines of text, as editors and spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import orjson

from repotool.data.records import Expectation, Record
from repotool.data.text import open_text
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec

_Row = tuple[int, list[str]]  # A line number, and its cells.
_Columns = dict[str, list[int]]  # Where each input's values are.

_HEAD_ROWS = 20  # How far down a header may be.
_DELIMITERS = "\t;,|"
_NUMBERED_COLUMN = re.compile(r"(.+?)[ _.\[]?(\d+)\]?")
_INDEX_COLUMN = re.compile(r"|Unnamed: 0")  # What pandas adds.
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([., ])\d{3}")
_TRUTH = {"true": 1, "false": 0}


def read_lines(path: Path, expectation: Expectation) -> Iterator[Record]:
    spec = expectation.require_sole_input(str(path), "Use .npz, JSON Lines or CSV; text must be tokenized first.")
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            place, text = f"{path}, line {number}", line.rstrip("\n")
            if spec.datatype is not DataType.BYTES and not text.lstrip().startswith("["):
                text = f"[{text.replace(';', ' ')}]"
            yield Record(place, {spec.name: _parse_cells([text], spec, place, ",")})


def read_csv(path: Path, expectation: Expectation) -> Iterator[Record]:
    csv.field_size_limit(1 << 30)  # A cell may hold a whole image.
    with open_text(path) as file:
        head = list(islice(file, _HEAD_ROWS))
        if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
            head[0], delimiter = "\n", declared[1]
        else:
            delimiter = _detect_delimiter(head, expectation)
        rows = _read_rows(path, chain(head, file), delimiter)
        first_rows = list(islice(rows, _HEAD_ROWS))
        if not first_rows:
            return
        columns, start = _find_columns(path, first_rows, expectation)
        header = first_rows[start - 1][1] if start else None
        width = len(header or first_rows[0][1])
        for number, cells in chain(first_rows[start:], rows):
            place = f"{path}, line {number}"
            if cells != header:  # Files that were joined repeat it.
                _check_width(cells, width, columns, place)
                values = {
                    name: _parse_cells([cells[i] for i in indices], expectation.specs[name], place, delimiter)
                    for name, indices in columns.items()
                }
                yield Record(place, values)


def _detect_delimiter(head: list[str], expectation: Expectation) -> str:
    """The one that lays bare the most input names; else the first that splits the last line."""
    tables = {delimiter: list(csv.reader(head, delimiter=delimiter)) for delimiter in _DELIMITERS}

    def evidence(delimiter: str) -> tuple[int, bool, bool]:
        rows = [row for row in tables[delimiter] if any(map(str.strip, row))] or [[]]
        named = [sum(_column_owner(cell, expectation) is not None for cell in row) for row in rows]
        header = rows[named.index(max(named))] if max(named) else rows[-1]
        is_split = len(header) > 1
        return max(named), is_split, not is_split and delimiter == ","

    return max(_DELIMITERS, key=evidence)


def _read_rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise RepotoolError(
            f"{path}, line {start}: the quotes don't pair up ({error}).",
            "Put the whole cell in quotes, and double each quote inside it.",
        ) from error


def _column_owner(title: str, expectation: Expectation) -> tuple[str, int] | None:
    """The input that a title such as `x` or `x_3` belongs to, and its place among that input's columns."""
    if name := expectation.find_input(title):
        return name, 0
    numbered = _NUMBERED_COLUMN.fullmatch(title.strip())
    if numbered and (name := expectation.find_input(numbered[1])):
        return name, int(numbered[2])
    return None


def _find_columns(path: Path, rows: list[_Row], expectation: Expectation) -> tuple[_Columns, int]:
    """Where the inputs are, and the index of the first row of data."""
    sole = expectation.sole_input
    required = {spec.name for spec in expectation.specs.values() if not spec.optional}
    for index, (number, cells) in enumerate(rows):
        columns = _named_columns(cells, f"{path}, line {number}", expectation)
        if columns and required <= columns.keys():
            return columns, index + 1
    if sole is not None and sole.datatype is not DataType.BYTES:
        return _feature_columns(rows, sole)
    number, titles = max(rows[:5], key=lambda row: len(row[1]))
    names = dict.fromkeys((_column_owner(title, expectation) or (title, 0))[0] for title in titles)
    expectation.match_names(names, f"{path}, line {number}")
    raise RepotoolError(f"{path}: no row names the model's inputs.", "Add a header row.")


def _named_columns(titles: list[str], place: str, expectation: Expectation) -> _Columns:
    found: dict[str, dict[int, int]] = {}
    for index, title in enumerate(titles):
        if owner := _column_owner(title, expectation):
            name, position = owner
            if found.setdefault(name, {}).setdefault(position, index) != index:
                raise RepotoolError(f"{place}: column {title!r} appears twice.", "Keep one.")
    return {name: [places[position] for position in sorted(places)] for name, places in found.items()}


def _feature_columns(rows: list[_Row], spec: TensorSpec) -> tuple[_Columns, int]:
    """A table that doesn't name the model's one input holds that input's values, under any titles or none."""

    def holds_numbers(cells: list[str]) -> bool:
        return any(_NUMBER.fullmatch(_plain(cell)) or cell.lstrip().startswith("[") for cell in cells)

    start = next((index for index, (_, cells) in enumerate(rows) if holds_numbers(cells)), 1)
    numbering = [cell for cell in rows[0][1] if cell]
    if len(numbering) > 1 and numbering == [str(n) for n in range(len(numbering))]:
        start = 1  # The titles that pandas gives to a bare array.
    titles = rows[max(start - 1, 0)][1]
    kept = [index for index, title in enumerate(titles) if not _INDEX_COLUMN.fullmatch(title.strip())]
    return {spec.name: kept if start else list(range(max(kept, default=0) + 1))}, start


def _check_width(cells: list[str], width: int, columns: _Columns, place: str) -> None:
    needed = max(max(indices, default=0) for indices in columns.values()) + 1
    if len(cells) < needed or any(map(str.strip, cells[width:])):
        raise RepotoolError(
            f"{place}: the row has {len(cells)} cells, but the first has {width}.",
            "Fill every column, and put quotes around a cell that holds the separator.",
        )


def _parse_cells(cells: list[str], spec: TensorSpec, place: str, delimiter: str) -> Any:
    if spec.datatype is DataType.BYTES:
        return cells
    subject = f"{place}: input {spec.name!r}"
    words = [_plain(cell) for cell in cells]
    if len(words) == 1 and words[0].startswith("["):
        try:
            return orjson.loads(words[0])
        except orjson.JSONDecodeError:  # As numpy prints it, without commas.
            words = re.findall(r"[^\s,\[\]]+", words[0])
    elif len(words) == 1 and spec.shape not in ((), (1,)):
        words = words[0].split() or words
    return [_parse_number(word, spec.datatype, subject, delimiter) for word in words]


def _plain(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def _parse_number(word: str, datatype: DataType, subject: str, delimiter: str) -> float:
    if word.lower() in _TRUTH:
        return _TRUTH[word.lower()]
    if not _NUMBER.fullmatch(word):
        raise RepotoolError(
            f"{subject} holds {repr(word[:40]) if word else 'an empty cell'}, but its type is {datatype}.",
            "Give plain numbers (`nan` for a missing one); text must be tokenized first.",
        )
    grouped = _THOUSANDS.fullmatch(word)
    if grouped and (not datatype.is_float or (grouped[1] == "," and delimiter != ";")):
        raise RepotoolError(
            f"{subject} holds {word!r}, which is ambiguous.", "Save numbers without a thousands separator."
        )
    return int(word) if word.lstrip("+-").isdigit() else float(word.replace(",", "."))

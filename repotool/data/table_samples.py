"""Samples from the rows of a table, and from plain lines of text."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from repotool.data.fitting import Expectation, Record
from repotool.data.input_file import InputFile
from repotool.data.tables import COMMENT, Row, Table, data_columns
from repotool.data.text_columns import is_text_title
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, TensorSpec

_Columns = dict[str, list[int]]  # Where each input's values are.

_NUMBERED_COLUMN = re.compile(r"(.+?)[ _.\[]?(\d+)\]?")
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([., ])\d{3}")
_MOST_WORDS_IN_A_TITLE = 2
_TRUTH = {"true": 1, "false": 0}


def read_lines(file: InputFile, expectation: Expectation) -> Iterator[Record]:
    if expectation.needs_pairs:
        yield from _read_pairs(file, expectation)
        return
    spec = expectation.require_sole_input(str(file.path), "Use .npz, JSON Lines or CSV; text must be tokenized first.")
    for number, text in file.lines():
        if spec.datatype is not DataType.BYTES and COMMENT.match(text):  # As in the header of `np.savetxt`.
            file.skipped.append(number)
            continue
        if spec.datatype is not DataType.BYTES and not text.lstrip().startswith("["):
            text = f"[{text.replace(';', ' ')}]"
        yield Record(file.place(number), {spec.name: _parse_cells([text], spec, file.place(number), ",")})


def _read_pairs(file: InputFile, expectation: Expectation) -> Iterator[Record]:
    for number, line in file.lines():
        if line.count("\t") != 1:
            raise RepotoolError(
                f"{file.place(number)}: the model takes a pair of texts, and this is not two with a tab between.",
                "Give a CSV with the columns text and text_pair.",
            )
        yield Record(file.place(number), dict(zip(expectation.text_inputs, line.split("\t"), strict=True)))


def read_table(file: InputFile, expectation: Expectation) -> Iterator[Record]:
    table = Table(
        file, lambda title: _column_owner(title, expectation) or (expectation.text_inputs and is_text_title(title))
    )
    if not table.head:
        return
    header, columns = _find_columns(table, expectation)
    used = [index for indices in columns.values() for index in indices]
    numbers = [i for name in columns if expectation.specs[name].datatype is not DataType.BYTES for i in columns[name]]
    if header:
        table.check_titles(header, numbers)
    separators = _thousands_separators(table, numbers)
    title = expectation.label_among(header.cells) if header else None
    label = slice(at := header.cells.index(title), at + 1) if header and title else slice(0)
    for line, cells in table.rows(header, used, of_text=not numbers):
        values = {
            name: _parse_cells([cells[i] for i in indices], expectation.specs[name], file.place(line), separators)
            for name, indices in columns.items()
        }
        yield Record(file.place(line), values, label=cells[label])


def _thousands_separators(table: Table, columns: list[int]) -> str:
    """The marks that may be one. With semicolons a comma is a decimal one, unless the table has points too."""
    cells = [row.cells[index] for row in table.head for index in columns if index < len(row.cells)]
    marks = {mark for cell in cells if _NUMBER.fullmatch(_plain(cell)) for mark in ".," if mark in cell}
    if len(marks) > 1:
        return ".,"
    return "" if table.delimiter == ";" else ","


def _column_owner(title: str, expectation: Expectation) -> tuple[str, int] | None:
    """The input that a title such as `x` or `x_3` belongs to, and its place among that input's columns."""
    if name := expectation.find_input(title):
        return name, 0
    if title.startswith("# "):  # As `np.savetxt` begins its header.
        return _column_owner(title[2:].lstrip("# "), expectation)
    numbered = _NUMBERED_COLUMN.fullmatch(title.strip())
    if numbered and (name := expectation.find_input(numbered[1])):
        return name, int(numbered[2])
    return None


def _find_columns(table: Table, expectation: Expectation) -> tuple[Row | None, _Columns]:
    """The header, and where the inputs are."""
    sole = expectation.sole_input
    required = {spec.name for spec in expectation.specs.values() if not spec.optional}
    for row in table.head:
        titled = expectation.under_titles(row.cells)
        columns = _named_columns(row.cells, table.file.place(row.line), titled)
        if columns and required <= columns.keys():
            table.file.notes += titled.alias_notes("column")
            return row, columns
    first = table.head[0]
    if expectation.text_inputs and _is_bare_text(table, len(required)):
        table.file.notes.append("there is no header")
        return None, {name: [index] for index, name in enumerate(expectation.text_inputs[: len(required)])}
    if sole is not None and sole.datatype is not DataType.BYTES:  # Every column is then one of its values.
        header = table.header_above_numbers()
        # Unless a header or the input's size says otherwise, an empty last cell may be a missing value.
        is_whole_row = header is None and VARIABLE in sole.shape
        return header, {sole.name: list(range(len(first.cells))) if is_whole_row else data_columns(header, first)}
    number, titles = max(table.head[:5], key=lambda row: len(row.cells))
    names = dict.fromkeys((_column_owner(title, expectation) or (title, 0))[0] for title in titles)
    expectation.under_titles(titles).match_names(names, table.file.place(number))
    raise RepotoolError(f"{table.file.path}: no row names the model's inputs.", "Add a header row.")


def _is_bare_text(table: Table, columns: int) -> bool:
    """The first row is too wordy to be titles, and there is no column to spare."""
    is_wordy = any(len(cell.split()) > _MOST_WORDS_IN_A_TITLE for cell in table.head[0].cells)
    return is_wordy and all(len(row.cells) == columns for row in table.head)


def _named_columns(titles: list[str], place: str, expectation: Expectation) -> _Columns:
    found: dict[str, dict[int, int]] = {}
    for index, title in enumerate(titles):
        if owner := _column_owner(title, expectation):
            name, position = owner
            if found.setdefault(name, {}).setdefault(position, index) != index:
                raise RepotoolError(f"{place}: column {title!r} appears twice.", "Keep one.")
    for name, places in found.items():
        if missing := next((n for n in range(1, len(places) + 1) if n not in places and n < max(places)), None):
            raise RepotoolError(
                f"{place}: input {name!r} has a column numbered {max(places)}, but none numbered {missing}.",
                "Number its columns from 0 or 1, without gaps.",
            )
    return {name: [places[position] for position in sorted(places)] for name, places in found.items()}


def _parse_cells(cells: list[str], spec: TensorSpec, place: str, separators: str) -> Any:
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
    return [_parse_number(word, spec.datatype, subject, separators) for word in words]


def _plain(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def _parse_number(word: str, datatype: DataType, subject: str, separators: str) -> float:
    if word.lower() in _TRUTH:
        return _TRUTH[word.lower()]
    if not _NUMBER.fullmatch(word):
        raise RepotoolError(
            f"{subject} holds {repr(word[:40]) if word else 'an empty cell'}, but its type is {datatype}.",
            "Give plain numbers (`nan` for a missing one); text must be tokenized first.",
        )
    grouped = _THOUSANDS.fullmatch(word)
    if grouped and (not datatype.is_float or grouped[1] in separators):
        raise RepotoolError(
            f"{subject} holds {word!r}, which is ambiguous.", "Save numbers without a thousands separator."
        )
    return int(word) if word.lstrip("+-").isdigit() else float(word.replace(",", "."))

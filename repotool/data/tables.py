"""The rows of a CSV or TSV file, whatever they hold. No line is passed over unless it can't be a row of data."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from repotool.data.input_file import InputFile
from repotool.errors import RepotoolError
from repotool.files import open_text

_HEAD_LINES = 24  # How far down a header may be.
_DELIMITERS = "\t;,|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*')  # Excel's.
_SHEET_ERROR = r"#(N/A|[A-Z/0]+[!?]|#{3,}(?!.*[a-z]))"
COMMENT = re.compile(rf"\s*+(?!{_SHEET_ERROR})#")
_INDEX_TITLE = re.compile(r"|Unnamed: 0")  # What pandas adds.
_WHOLE = re.compile(r"\s*[+-]?\d+\s*")
_FLOAT = re.compile(r"\s*[+-]?(\d+([.,]\d+)?(e[+-]\d+)?|inf)\s*")
# Wider than what can be read: a number in any dress, a list, or a mark for a missing value. It is never a title.
_VALUE = re.compile(
    r"\W*+\d[\d\Wet]*+[a-z]{0,3}\W*|\[.*|[-?]+|[+-]?(nan|inf|infinity)|true|false|n/?a|<na>|nat|null|none"
    f"|{_SHEET_ERROR}",
    re.IGNORECASE | re.DOTALL,
)

csv.field_size_limit(1 << 30)  # A cell may hold a whole image.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def is_value(cell: str) -> bool:
    words = cell.split()
    return bool(_VALUE.fullmatch(cell.strip()) or (words and all(map(_VALUE.fullmatch, words))))


def data_columns(header: Row | None, first: Row) -> list[int]:
    """All but pandas' index, and the empty columns at the end."""
    titles = (header or first).cells
    start = next((i for i, title in enumerate(titles) if not _INDEX_TITLE.fullmatch(title.strip())), 0) if header else 0
    return list(range(start, max(index for index, title in enumerate(titles) if title.strip()) + 1))


def _are_pandas_floats(rows: Sequence[Row]) -> bool:
    """pandas writes 7.0 where a spreadsheet or a person writes 7."""
    cells = [cell for row in rows for cell in row.cells]
    return any(map(_FLOAT.fullmatch, cells)) and not any(map(_WHOLE.fullmatch, cells))


class Table:
    """`head` has the first rows that are not empty, in which the caller finds the header."""

    def __init__(self, file: InputFile, is_known_title: Callable[[str], object], *, comments: bool = False) -> None:
        self.file, self._comments = file, comments
        lines = list(islice(self._lines(), _HEAD_LINES))
        with open_text(file.path) as text:
            declared = _DECLARED_DELIMITER.fullmatch(text.readline())
        usual = "\t" if file.ending == ".tsv" else ","
        self.delimiter = declared[1] if declared else _detect_delimiter(lines, is_known_title, usual)
        self._quoted = self.delimiter != "\t" or not self._has_plain_quotes()
        # A space after the separator is text, unless the header has one too or there is none.
        titles = next((row for row in csv.reader(lines, delimiter=self.delimiter) if any(map(is_known_title, row))), [])
        self._padded = not titles or any(title.startswith(" ") for title in titles)
        self.head = list(islice((row for row in self._rows() if row.filled), _HEAD_LINES))
        if not self.head:
            file.skipped += [row.line for row in self._rows()]

    def header_above_numbers(
        self, is_zero_doubtful: Callable[[Sequence[Row]], bool] = _are_pandas_floats
    ) -> Row | None:
        """Of a table of numbers, under any titles or none. A lone first 0 is judged by the rows below it."""
        if numbered := self._pandas_header(is_zero_doubtful):
            return numbered
        start = next((i for i, row in enumerate(self.head) if any(map(is_value, row.cells))), len(self.head))
        above = self.head[:start]
        if not above:
            return None
        nearest = [row for row in above if self._adjoin(row, above[-1])]
        return max(nearest, key=lambda row: row.filled)

    def _pandas_header(self, is_zero_doubtful: Callable[[Sequence[Row]], bool]) -> Row | None:
        """pandas titles a bare array's columns 0, 1, 2, which could be a row of data."""
        first, *rest = self.head
        has_index = first.cells[0] == ""
        titles = first.cells[1:] if has_index else first.cells
        if titles != [str(number) for number in range(len(titles))]:
            return None
        if has_index or (titles[1:] and _are_pandas_floats(rest)):
            return first
        if titles[1:] or is_zero_doubtful(rest):
            raise RepotoolError(
                f"{self.file.place(first.line)}: this may be data, or the numbers that pandas gives to columns.",
                "Begin the file with a header of names, such as a,b,c.",
            )
        self.file.notes.append(f"line {first.line} is data, unless pandas wrote that 0 as a header")
        return None

    def check_titles(self, header: Row, number_columns: Sequence[int] = ()) -> None:
        """What is above the header must be no row of the table: it is narrower, set apart, or has no number."""
        for row in self.head[: self.head.index(header)]:
            if number_columns:
                is_data = all(index < len(row.cells) and is_value(row.cells[index]) for index in number_columns)
            else:
                is_data = row.filled >= header.filled and self._adjoin(row, header)
            if is_data:
                raise RepotoolError(
                    f"{self.file.place(row.line)}: this may be data, but line {header.line} reads as the header.",
                    "Make the header the first line.",
                )

    def rows(
        self, header: Row | None, columns: Sequence[int], *, of_text: bool = False, width: int = 0
    ) -> Iterator[Row]:
        """The rows of data, each of which has these columns, and nothing beyond the header's last."""
        first = header or self.head[0]
        width = width or (len(first.cells) if of_text else data_columns(None, first)[-1] + 1)
        start = header.line if header else 0
        self.file.notes += [f"line {start} is the header"] if header else []
        may_lack_values = _are_pandas_floats([row for row in self.head if row.line > start])
        for row in self._rows(keep_spaces=of_text):
            # In a lone column, `""` is how an empty cell is told from an empty line.
            is_empty = not row.filled and not (len(row.cells) == len(first.cells) == 1 and row.line > start)
            # Files that were joined repeat it.
            is_repeat = header is not None and row.cells == header.cells and not all(map(is_value, row.cells))
            if row.line == start:
                continue
            if is_repeat and row.line > start and of_text and width == 1:
                raise RepotoolError(
                    f"{self.file.place(row.line)}: {row.cells[0]!r} may be data, or the header again.",
                    "Remove the line if it is a header. If it is data, add a second column, or use JSON Lines.",
                )
            if is_empty and row.line > start and may_lack_values and len(row.cells) == len(first.cells):
                raise RepotoolError(
                    f"{self.file.place(row.line)}: this may be an empty row, or a row of missing values.",
                    'Remove the line, or write `nan` for each value (in pandas, `na_rep="nan"`).',
                )
            if row.line < start or is_empty or is_repeat:
                self.file.skipped.append(row.line)
            elif len(row.cells) <= max(columns) or any(map(str.strip, row.cells[width:])):
                raise RepotoolError(
                    f"{self.file.place(row.line)}: the row has {len(row.cells)} cells, but the first has {width}.",
                    "Fill every column, and put quotes around a cell that holds the separator.",
                )
            else:
                yield row

    def _adjoin(self, upper: Row, lower: Row) -> bool:
        """No empty line lies between them."""
        return lower.line - upper.line == self.head.index(lower) - self.head.index(upper)

    def _lines(self) -> Iterator[str]:
        with open_text(self.file.path) as text:
            for index, line in enumerate(text):
                is_comment = self._comments and COMMENT.match(line)
                yield "\n" if is_comment or (index == 0 and _DECLARED_DELIMITER.fullmatch(line)) else line

    def _has_plain_quotes(self) -> bool:
        """Many TSV files know no quoting. Theirs don't pair up, and yet every line has the same cells."""
        try:
            for _ in csv.reader(self._lines(), delimiter="\t", strict=True):
                pass
        except csv.Error:
            return len({line.count("\t") for line in self._lines() if line.strip()}) == 1
        return False

    def _rows(self, keep_spaces: bool = False) -> Iterator[Row]:
        taken: list[str] = []  # The lines of the row at hand.

        def lines() -> Iterator[str]:
            for line in self._lines():
                taken.append(line)
                yield line

        reader = csv.reader(
            lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE,
            skipinitialspace=self._padded,
            strict=True,
        )
        start = 1
        try:
            for cells in reader:
                # In a TSV file that knows no quoting, two quotes may pair up by chance.
                is_row = [line.count("\t") >= len(cells) - 1 for line in (taken[0], taken[-1])]
                if self.delimiter == "\t" and len(taken) > 1 and all(is_row):
                    raise RepotoolError(
                        f"{self.file.place(start)}: a quote opens here and closes on line {reader.line_num}, "
                        "so these lines may be one row or several.",
                        "Put each cell that holds a quote in quotes, and double the quote; or use JSON Lines.",
                    )
                yield Row(start, cells if keep_spaces or taken[0].strip(" \n") else [])
                start = reader.line_num + 1
                taken.clear()
        except csv.Error as error:
            raise RepotoolError(
                f"{self.file.place(start)}: the quotes don't pair up ({error}).",
                "Put the whole cell in quotes, and double each quote inside it.",
            ) from error


def _detect_delimiter(lines: list[str], is_known_title: Callable[[str], object], usual: str) -> str:
    """The one that lays bare the first header, with the most known titles; else the first that splits the last line."""

    def evidence(delimiter: str) -> tuple[int, int, bool, bool]:
        rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row))] or [[]]
        known = [sum(bool(is_known_title(cell)) for cell in row) for row in rows]
        header = next((index for index, count in enumerate(known) if count), -1)
        is_split = len(rows[header]) > 1
        return _HEAD_LINES - header if any(known) else 0, known[header], is_split, not is_split and delimiter == usual

    return max(_DELIMITERS, key=evidence)

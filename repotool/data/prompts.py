"""Reading the user's prompts: a line each, a CSV column, or JSON as benchmark sets and chat logs have it."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from repotool.data.text import open_text
from repotool.errors import RepotoolError

_TEXT_KEYS = ("prompt", "text_input", "text", "question", "instruction")
_LIMIT_KEYS = ("max_tokens", "output_length", "output_tokens")
_MOST_JSON_BYTES = 1 << 30
_MOST_TITLE_LINES = 20
_HELP = f"Give a .txt with a prompt on each line, or a .jsonl, .json or .csv whose rows have a '{_TEXT_KEYS[0]}'."


def read_prompts(path: Path) -> Iterator[tuple[str, int | None]]:
    """Each prompt, and the most tokens for its answer where the file gives that."""
    readers = {
        ".txt": _lines,
        ".jsonl": _json_lines,
        ".ndjson": _json_lines,
        ".json": _json,
        ".csv": _table,
        ".tsv": _table,
    }
    if not path.is_file() or path.suffix.lower() not in readers:
        raise RepotoolError(f"{path} {'is not a file of prompts' if path.exists() else 'does not exist'}.", _HELP)
    is_empty = True
    with open_text(path) as file:
        for where, row in readers[path.suffix.lower()](file, path):
            is_empty = False
            yield _prompt(row, f"{path}, {where}")
    if is_empty:
        raise RepotoolError(f"{path} holds no prompts.", _HELP)


def _lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    return ((f"line {number}", line.removesuffix("\n")) for number, line in enumerate(file, 1) if line.strip())


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    return ((where, _parsed(line, f"{path}, {where}")) for where, line in _lines(file, path))


def _json(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise RepotoolError(f"{path} is larger than 1 GiB.", "Give a part of it, or JSON Lines.")
    content = _parsed(file.read(), str(path))
    rows = content.get("data", [content]) if isinstance(content, dict) else content
    return ((f"entry {number}", row) for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1))


def _table(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_MOST_JSON_BYTES)
    try:
        skipped, names, delimiter = _heading(file, path)
        rows = csv.DictReader(file, names, delimiter=delimiter, strict=True)
        for row in (
            row for row in rows if any(isinstance(cell, list) or (cell and cell.strip()) for cell in row.values())
        ):
            if any(row.pop(None, ())):
                raise csv.Error(f"line {skipped + rows.line_num} has more fields than the heading")
            yield f"line {skipped + rows.line_num}", row
    except csv.Error as error:
        raise RepotoolError(f"{path} is not CSV: {error}.", "Put each prompt in double quotes.") from error


def _heading(file: TextIO, path: Path) -> tuple[int, list[str], str]:
    """The number, names and delimiter of the first line that names a column of prompts."""
    for number, line in enumerate(itertools.islice(file, _MOST_TITLE_LINES), 1):
        delimiter = max(",;\t|", key=line.count)
        names = ["_".join(name.lower().split()) for name in next(csv.reader([line], delimiter=delimiter), [])]
        if any(name in _TEXT_KEYS for name in names):
            return number, names, delimiter
    raise RepotoolError(f"{path} has no column of prompts.", _HELP)


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RepotoolError(f"{where}: this is not JSON ({error}).", _HELP) from error


def _prompt(row: Any, where: str) -> tuple[str, int | None]:
    fields = row if isinstance(row, dict) else {"prompt": row}
    text = _only(next((fields[key] for key in _TEXT_KEYS if key in fields), None) or _first_question(fields))
    if not isinstance(text, str) or not text.strip():
        raise RepotoolError(f"{where}: there is no prompt here.", _HELP)
    limit = _only(next((fields[key] for key in _LIMIT_KEYS if fields.get(key) not in (None, "")), None))
    if limit is not None and not re.fullmatch(r"\s*[1-9][0-9]{0,8}(\.0*)?\s*", str(limit)):
        raise RepotoolError(f"{where}: {limit!r} is not a number of tokens.", "Write a positive whole number.")
    return text.encode(errors="replace").decode(), None if limit is None else int(float(limit))


def _first_question(fields: dict[str, Any]) -> Any:
    """Of a conversation, in OpenAI's form or in ShareGPT's."""
    turns = fields.get("messages") or fields.get("conversations")
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict) and (turn.get("role") or turn.get("from")) in ("user", "human"):
            return turn.get("content") or turn.get("value")
    return None


def _only(value: Any) -> Any:
    """perf_analyzer's files wrap each value in a list."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value

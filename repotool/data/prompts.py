"""Reading the user's prompts: a line each, a CSV column, or JSON as benchmark sets and chat logs have it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repotool.data.fitting import folded
from repotool.data.input_file import InputFile
from repotool.data.json_files import read_entries
from repotool.data.tables import Table
from repotool.errors import RepotoolError

_TEXT_KEYS = ("prompt", "text_input", "text", "question", "instruction")
_LIMIT_KEYS = ("max_tokens", "output_length", "output_tokens")
_HELP = f"Give a .txt with a prompt on each line, or a .jsonl, .json or .csv whose rows have a '{_TEXT_KEYS[0]}'."


def read_prompts(path: Path) -> Iterator[tuple[str, int | None]]:
    """Each prompt, and the most tokens for its answer where the file gives that."""
    file = InputFile(path)
    file.check(_READERS)
    return file.counting((_prompt(row, place) for place, row in _READERS[file.ending](file)), "prompt")


def _lines(file: InputFile) -> Iterator[tuple[str, Any]]:
    return ((file.place(number), line) for number, line in file.lines())


def _json(file: InputFile) -> Iterator[tuple[str, Any]]:
    return read_entries(file, is_one_entry=lambda _: False)


def _table(file: InputFile) -> Iterator[tuple[str, Any]]:
    table = Table(file, _names_prompts)
    header = next((row for row in table.head if any(map(_names_prompts, row.cells))), None)
    if header is None:
        raise RepotoolError(f"{file.path} has no column of prompts.", _HELP)
    table.check_titles(header)
    names = [folded(title) for title in header.cells]
    if twice := next((key for key in _TEXT_KEYS if names.count(key) > 1), None):
        raise RepotoolError(f"{file.place(header.line)}: column {twice!r} appears twice.", "Keep one.")
    for line, cells in table.rows(header, [0], of_text=True):
        yield file.place(line), dict(zip(names, cells, strict=False))


def _names_prompts(title: str) -> bool:
    return folded(title) in _TEXT_KEYS


_READERS = {".txt": _lines, ".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table}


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

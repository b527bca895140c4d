"""Reading the user's prompts: a line each, a CSV column, or JSON as benchmark sets and chat logs have it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from repotool.data.input_file import InputFile
from repotool.data.json_files import read_entries
from repotool.data.tables import Table
from repotool.data.text_columns import folded
from repotool.errors import RepotoolError

_TEXT_KEYS = ("prompt", "text_input", "text", "question", "instruction")
_LIMIT_KEYS = ("max_tokens", "output_length", "output_tokens", "max_completion_tokens")
_OWN_KEYS = (*_TEXT_KEYS, *_LIMIT_KEYS, "messages", "model", "stream", "stream_options")
_HELP = f"Give a .txt with a prompt on each line, or a .jsonl, .json or .csv whose rows have a '{_TEXT_KEYS[0]}'."


class Prompt(NamedTuple):
    text: str
    max_tokens: int | None  # Of its answer, where the file gives that.
    sampling: dict[str, Any]  # The file's other settings for it.


def read_prompts(path: Path) -> Iterator[Prompt]:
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


def _prompt(row: Any, where: str) -> Prompt:
    row = _only(row)
    fields = {key: _only(value) for key, value in row.items()} if isinstance(row, dict) else {"prompt": row}
    payload = _settings(fields, "payload", where)
    sampling = _settings(fields, "sampling_parameters", where) | payload
    fields |= sampling
    text = _only(next((fields[key] for key in _TEXT_KEYS if key in fields), None) or _first_question(fields, where))
    if not isinstance(text, str) or not text.strip():
        raise RepotoolError(f"{where}: there is no prompt here.", _HELP)
    limit = next((fields[key] for key in _LIMIT_KEYS if fields.get(key) not in (None, "")), None)
    if limit is not None and not re.fullmatch(r"\s*[1-9][0-9]{0,8}(\.0*)?\s*", str(limit)):
        raise RepotoolError(f"{where}: {limit!r} is not a number of tokens.", "Write a positive whole number.")
    sampling = {key: value for key, value in sampling.items() if key not in _OWN_KEYS}
    return Prompt(text.encode(errors="replace").decode(), None if limit is None else int(float(limit)), sampling)


def _settings(fields: dict[str, Any], key: str, where: str) -> dict[str, Any]:
    """A JSON object, which perf_analyzer's files may hold as text."""
    value: Any = fields.get(key) or {}
    with suppress(TypeError, ValueError, RecursionError):
        value = json.loads(value)
    if not isinstance(value, dict):
        raise RepotoolError(f"{where}: {key} is not a JSON object.", 'Write one such as {"max_tokens": 64}.')
    return value


def _first_question(fields: dict[str, Any], where: str) -> Any:
    """Of a conversation, in OpenAI's form or in ShareGPT's."""
    turns = fields.get("messages") or fields.get("conversations")
    for turn in turns if isinstance(turns, list) else [turns]:
        if isinstance(turn, dict) and (turn.get("role") or turn.get("from")) in ("user", "human"):
            content = turn.get("content") or turn.get("value")
            parts = content if isinstance(content, list) else [content or ""]
            texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
            if not all(isinstance(text, str) for text in texts):
                raise RepotoolError(f"{where}: the message has a part that is not text.", "Only text can be sent.")
            return "\n".join(map(str, texts))
    return None


def _only(value: Any) -> Any:
    """perf_analyzer's files wrap each value in a list, and may give that with its shape."""
    value = value["content"] if isinstance(value, dict) and value.keys() - {"shape"} == {"content"} else value
    return value[0] if isinstance(value, list) and len(value) == 1 else value

"""JSON Lines, a list of entries, and perf_analyzer's `{"data": [...]}`. The content tells them apart."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from repotool.data.input_file import InputFile
from repotool.errors import RepotoolError
from repotool.files import open_text

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read_entries(file: InputFile, is_one_entry: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Each entry, with its place. `is_one_entry` decides for a list of bare values that is all of a `.json`."""
    values = _read_values(file)
    first = list(islice(values, 2))
    is_whole_file = len(first) == 1 and file.ending == ".json"
    for line, value in chain(first, values):
        items = next((value[key] for key in value if key.lower() == "data"), None) if isinstance(value, dict) else value
        if isinstance(items, list) and (
            holds_objects(items)
            or (items and holds_objects(items[0]))
            or (is_whole_file and not (items and is_one_entry(value)))
        ):
            where = file.path if is_whole_file else file.place(line)
            yield from ((f"{where}, entry {number}", item) for number, item in enumerate(items, 1))
        else:
            yield file.place(line), value


def holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _read_values(file: InputFile) -> Iterator[tuple[int, Any]]:
    """JSON Lines are never held in memory whole."""
    with open_text(file.path) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                file.skipped.append(number)
                continue
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                yield from _parse_values(file, line + lines.read(), number)


def _parse_values(file: InputFile, text: str, line: int) -> Iterator[tuple[int, Any]]:
    """Values that run over several lines, the first of which has this number."""
    start = end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += text.count("\n", start, min(error.pos, len(text.rstrip())))
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            raise RepotoolError(
                f"{file.place(line)}: this is not JSON ({error.msg}) at {repr(found) if found else 'the end'}.",
                "JSON has straight double quotes, no comments, and no comma before a closing bracket.",
            ) from error
        except (ValueError, RecursionError) as error:
            raise RepotoolError(f"{file.place(line)}: this can't be read as JSON ({error}).") from error
        yield line, value

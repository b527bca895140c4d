"""JSON Lines and perf_analyzer's JSON. The content tells them apart, and neither is held in memory whole."""

import base64
import json
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from repotool.data.records import Expectation, Record, cast
from repotool.data.text import open_text
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import Array, decode_tensor

_CHUNK = 1 << 16
_SPACE = re.compile(r"\s*")
# `{"data": [` or `[`, where samples or sequences of samples follow.
_LIST_OF_SAMPLES = re.compile(r'(\{\s*"data"\s*:\s*)?\[(?=\s*(\[\s*)?\{)', re.IGNORECASE)


def read_json(path: Path, expectation: Expectation) -> Iterator[Record]:
    with open_text(path) as file:
        for index, (place, entry) in enumerate(_entries(_JsonStream(path, file))):
            if _holds_objects(entry):
                for number, step in enumerate(entry, 1):
                    step_place = f"{place}, step {number}"
                    yield Record(step_place, _values(step, step_place, expectation), sequence=index + 1)
            else:
                yield Record(place, _values(entry, place, expectation))


class _JsonStream:
    """Decodes one value at a time from a window onto the file."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._position, self._line = file.read(_CHUNK), 0, 1
        self._decoder = json.JSONDecoder()

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def next_character(self) -> str:
        """Skip white space, and return what follows without taking it; empty at the end."""
        while self.take(_SPACE) and self._position == len(self._text) and self._read_more():
            pass
        return self._text[self._position : self._position + 1]

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._position):
            self._advance(match.end())
        return match

    def punctuation(self, allowed: str) -> str:
        found = self.next_character()
        if not found or found not in allowed:
            raise self._syntax_error(f"expecting {' or '.join(map(repr, allowed))}")
        self._advance(self._position + 1)
        return found

    def value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._syntax_error(error.msg) from None
            except RecursionError:
                raise self._syntax_error("nested too deeply") from None
            # A number at the window's edge may have more digits.
            if end < len(self._text) - 2 or not self._read_more():
                self._advance(end)
                return value

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _syntax_error(self, cause: str) -> RepotoolError:
        found = self._text[self._position : self._position + 20].partition("\n")[0]
        return RepotoolError(
            f"{self.place}: this is not JSON ({cause}) at {repr(found) if found else 'the end'}.",
            "JSON has straight double quotes, no comments, and no comma before a closing bracket.",
        )


def _entries(stream: _JsonStream) -> Iterator[tuple[str, Any]]:
    while stream.next_character():
        if opening := stream.take(_LIST_OF_SAMPLES):
            yield from _list_entries(stream, in_object=bool(opening[1]))
            continue
        place, entry = stream.place, stream.value()
        data = entry.get("data") if isinstance(entry, dict) else None
        if isinstance(data, list) and (not data or _holds_objects(data) or _holds_objects(data[0])):
            yield from ((f"{place}, data[{index}]", item) for index, item in enumerate(data))
        else:
            yield place, entry


def _list_entries(stream: _JsonStream, *, in_object: bool) -> Iterator[tuple[str, Any]]:
    separator = ","
    while separator == ",":
        stream.next_character()
        yield stream.place, stream.value()
        separator = stream.punctuation(",]")
    while in_object and stream.punctuation(",}") == ",":  # Such as "validation_data".
        stream.value()
        stream.punctuation(":")
        stream.value()


def _holds_objects(entry: Any) -> bool:
    return isinstance(entry, list) and bool(entry) and isinstance(entry[0], dict)


def _values(entry: Any, place: str, expectation: Expectation) -> dict[str, Any]:
    if not isinstance(entry, dict):
        spec = expectation.require_sole_input(place, 'Write each sample as {"NAME": [...], ...}.')
        return {spec.name: entry}
    values = {}
    for name, key in expectation.match_names(entry, place).items():
        value = entry[key]
        if isinstance(value, dict):
            value = _described_tensor(value, expectation.specs[name], f"{place}: input {name!r}", expectation)
        values[name] = value
    return values


def _described_tensor(fields: dict[str, Any], spec: TensorSpec, subject: str, expectation: Expectation) -> Array:
    """perf_analyzer's {"b64": ...} and {"content": ..., "shape": ...}."""
    content = fields.get("content", fields)
    if isinstance(content, dict):
        flat = _decode_base64(content.get("b64"), spec.datatype, subject)
    else:
        flat = cast(content, spec.datatype, subject).ravel()
    shape = fields.get("shape")
    if shape is None:
        return expectation.fold(flat, spec)
    is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    if not is_shape or math.prod(shape) != flat.size:
        raise RepotoolError(f"{subject} has {flat.size} values, but its shape is {shape}.", "Make the two agree.")
    return flat.reshape(shape)


def _decode_base64(text: Any, datatype: DataType, subject: str) -> Array:
    if not isinstance(text, str):
        raise RepotoolError(f'{subject} is an object with neither "content" nor "b64".', "Give one, or a plain list.")
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
        count = len(data) // datatype.element_size if datatype.element_size else _count_strings(data)
        return decode_tensor(data, datatype, [count])
    except (ValueError, struct.error) as error:
        raise RepotoolError(
            f"{subject} is not a {datatype} tensor in base64 ({error}).",
            "Encode the little-endian bytes; each string comes after its length in 4 bytes.",
        ) from error


def _count_strings(data: bytes) -> int:
    count = offset = 0
    while offset < len(data):
        offset += 4 + struct.unpack_from("<I", data, offset)[0]
        count += 1
    return count

"""The file of engine arguments in a version's folder: vLLM's model.json, or TensorRT-LLM's model.yaml."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repotool.config.text import Edit, apply_edits, line_start
from repotool.errors import RepotoolError
from repotool.llm.architecture import first_count
from repotool.repository.diagnostics import Place

_MAX_BYTES = 1 << 20


class EngineFileError(RepotoolError):
    def __init__(self, place: Place, fault: str, help: str) -> None:
        super().__init__(f"{place}: {fault}", help)
        self.place = place
        self.fault = fault


@dataclass(frozen=True)
class EngineFile:
    path: Path
    text: str
    values: dict[str, Any]

    def place(self, key: str) -> Place:
        """Where the key is first written, or else the file."""
        found = re.search(rf"(?m)^(?![ \t]*#).*?(?<![\w-])(?P<key>[\"']?{re.escape(key)}[\"']?)[ \t]*:", self.text)
        if found is None:
            return Place(self.path)
        start = found.start("key")
        line, column = self.text.count("\n", 0, start) + 1, start - line_start(self.text, start) + 1
        return Place(self.path, line, column, len(found["key"]), self.text.split("\n"))

    def count(self, key: str) -> int | None:
        return first_count(self.values, key)

    def with_counts(self, changes: Mapping[str, int]) -> str:
        """The text with these top-level keys set. Its comments and its order stay."""
        changes = {key: value for key, value in changes.items() if self.values.get(key) != value}
        if not changes:
            return self.text
        newline = "\r\n" if "\r\n" in self.text else "\n"
        if self.path.suffix == ".json":
            indent = re.search(r'\n([ \t]+)"', self.text)
            text = json.dumps(self.values | changes, indent=indent[1] if indent else 2, ensure_ascii=False)
            return f"{text}\n".replace("\n", newline)
        text = apply_edits(self.text, _yaml_edits(self.text, changes, newline))
        with suppress(EngineFileError):
            if _parse_yaml(self.path, text) == self.values | changes:
                return text
        fault = f"{' and '.join(changes)} can't be set without changing something else in it."
        raise EngineFileError(Place(self.path), fault, "Write each as a plain number, without an anchor.")


def _yaml_edits(text: str, changes: Mapping[str, int], newline: str) -> Iterator[Edit]:
    """By the parser's events, since a composed node gives an alias the place of its anchor."""
    import yaml

    events: list[Any] = list(yaml.parse(text))
    opening, *inner, closing = events[2:-2]  # Within those of the stream and the document.
    nodes, depth = [], 0
    for event in inner:
        if depth == 0:
            nodes.append(event)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
    written = [(getattr(key, "value", ""), value) for key, value in zip(nodes[::2], nodes[1::2], strict=True)]
    for key, value in written:
        if key in changes:
            start, end = value.start_mark.index, value.end_mark.index
            yield Edit(start, end, str(changes[key]) if start < end else f" {changes[key]}")
    added = [f"{key}: {count}" for key, count in changes.items() if key not in dict(written)]
    if added and opening.flow_style:
        yield Edit(opening.end_mark.index, opening.end_mark.index, "".join(f"{entry}, " for entry in added))
    elif added:
        end, indent = len(text[: closing.start_mark.index].rstrip()), " " * opening.start_mark.column
        yield Edit(end, closing.start_mark.index, "".join(newline + indent + entry for entry in added) + newline)


def read_engine_file(path: Path) -> EngineFile:
    """As strictly as the backend reads it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise EngineFileError(Place(path), "It is larger than 1 MiB.", "It should hold a few engine arguments.")
        text = data.decode()
        if "\0" in text:
            raise UnicodeError
        values = _parse_json(path, text) if path.suffix == ".json" else _parse_yaml(path, text)
    except OSError as error:
        raise EngineFileError(Place(path), f"It can't be read: {error.strerror}.", "Fix the file.") from error
    except UnicodeError as error:
        raise EngineFileError(Place(path), "It is not UTF-8 text.", "Save it as UTF-8.") from error
    except (RecursionError, ValueError) as error:
        raise EngineFileError(Place(path), f"It can't be parsed: {error}.", "Fix the file.") from error
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise EngineFileError(Place(path), "It holds no table of arguments.", "Name at least the model.")
    return EngineFile(path, text, values)


def _parse_json(path: Path, text: str) -> object:
    if text.startswith("\N{BYTE ORDER MARK}"):
        raise EngineFileError(
            Place(path), "It starts with a byte-order mark, which the backend refuses.", "Save it as UTF-8 without one."
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = Place(path, error.lineno, error.colno, 1, text.split("\n"))
        help = "JSON has double quotes, true and false in lower case, no comments, and no comma after the last entry."
        raise EngineFileError(place, f"It is not JSON: {error.msg}.", help) from error


def _parse_yaml(path: Path, text: str) -> object:
    import yaml  # Slow to load, and few repositories need it.

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = Place(path, mark.line + 1, mark.column + 1) if mark else Place(path)
        fault = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise EngineFileError(place, f"It is not YAML: {fault}.", "Write `key: value`, indented by spaces.") from error

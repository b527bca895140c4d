"""A config's text: reading it, finding places in it, and changing parts of it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from repotool.errors import RepotoolError

MAX_CONFIG_BYTES = 1 << 20
BYTE_ORDER_MARK = "\ufeff"


class Span(NamedTuple):
    start: int
    end: int


class Edit(NamedTuple):
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Problem:
    """Why Triton's parser would refuse the text. `code` is one of validate's; `edits` are a safe fix."""

    code: str
    span: Span
    message: str
    help: str = ""
    edits: tuple[Edit, ...] = ()


class ConfigTooLargeError(RepotoolError):
    pass


def read_config_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigTooLargeError(f"{path} is larger than 1 MiB, the most that repotool reads as a config.")
    return decode_config_text(data)


def decode_config_text(data: bytes) -> str:
    """Text in a wide encoding starts with a byte-order mark, had it one or not, so the parser reports both alike.

    Bytes that are not UTF-8 are kept as they are: Triton allows them in comments.
    """
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data.decode("utf-8", "surrogateescape")
    return BYTE_ORDER_MARK + data.decode(encoding, "replace")


def encode_config_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def line_end(text: str, offset: int) -> int:
    end = text.find("\n", offset)
    return len(text) if end < 0 else end


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Where two edits overlap, the second loses the shared part of its span."""
    pieces, position = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        pieces += [text[position : edit.start], edit.text]
        position = max(position, edit.end)
    return "".join([*pieces, text[position:]])

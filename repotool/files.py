"""Users' files: opening text, and writing so that an interruption leaves the old content or the new."""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from repotool.errors import RepotoolError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Any Unicode encoding. Every kind of line ending reads as a newline, and a byte-order mark is dropped."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeError as error:
            line = path.read_text(encoding, "replace").partition("\N{REPLACEMENT CHARACTER}")[0].count("\n") + 1
            raise RepotoolError(
                f"{path}, line {line}: the text is not {encoding.removesuffix('-sig').upper()}.",
                'Save it as UTF-8 (in Excel, "CSV UTF-8").',
            ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name beside `path`, which takes its place if the block succeeds."""
    path = path.resolve()  # Write through a link, rather than replace it.
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

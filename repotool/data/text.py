"""Opening text in whichever Unicode encoding it was saved."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from repotool.errors import RepotoolError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every kind of line ending reads as a newline, and a byte-order mark is dropped."""
    encoding = _detect_encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((n for n, text in enumerate(file, 1) if "\N{REPLACEMENT CHARACTER}" in text), 1)
        raise RepotoolError(
            f"{path}, line {line}: the text is not {encoding.removesuffix('-sig').upper()}, and its encoding can't be "
            "told from its bytes.",
            'Save it as UTF-8 (in Excel, "CSV UTF-8").',
        ) from error


def _detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"

"""The local copies that are open in this process, and how to speak of them by their URLs."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from repotool.errors import RepotoolError


class _Copy(NamedTuple):
    spellings: re.Pattern[str]
    base: str
    refresh: Callable[[], None]


_open: list[_Copy] = []


def with_urls(text: str) -> str:
    """`text`, with a URL for each path in a copy.

    A copy lies at SCRATCH/BUCKET/PATH, so only the scratch folder is replaced, and by characters that JSON, XML
    and YAML leave alone. The rest of a path stays however it was escaped.
    """
    for copy in _open:
        text = copy.spellings.sub(copy.base, text)
    return text


def refresh_copies() -> None:
    """Bring each downloaded copy up to date with its store."""
    for copy in _open:
        copy.refresh()


@contextmanager
def standing_for(scratch: Path, base: str, refresh: Callable[[], None]) -> Iterator[None]:
    """Paths reach the user through every message in the product, so they are renamed at the two ways out."""
    # Reports write a path as it is, as a file: URI, or from the working folder.
    forms = [scratch.as_uri(), str(scratch)]
    forms += [str(scratch.relative_to(Path.cwd()))] if scratch.is_relative_to(Path.cwd()) else []
    copy = _Copy(re.compile(f"(?:{'|'.join(map(re.escape, forms))})/?"), base, refresh)
    _open.append(copy)
    try:
        with redirect_stdout(_Renaming(sys.stdout)), redirect_stderr(_Renaming(sys.stderr)):
            yield
    except RepotoolError as error:
        error.cause, error.help = with_urls(error.cause), with_urls(error.help)
        raise
    except OSError as error:
        error.filename = error.filename and with_urls(str(error.filename))
        raise
    finally:
        _open.remove(copy)


class _Renaming:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(with_urls(text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

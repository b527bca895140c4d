"""Telling whether what a study measured has changed."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from analyzer.question import Question
from analyzer.result import Setup
from analyzer.tuning.context import SearchOptions

_HASHED_PARTS = 32
_HASHED_PART_BYTES = 1 << 20


def fingerprint(
    paths: Sequence[Path], setup: Setup, address: str | None, question: Question, values: object, options: SearchOptions
) -> str:
    """Of all that a trial's figures depend on, so that a study is resumed or shared only where they still hold.

    Saved studies are named by it, so the `repr` of each of these facts is part of their format.
    """
    facts = (_content_digest(paths), setup, address, question, values, options.exhaustive, options.seed)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def _content_digest(paths: Sequence[Path]) -> str:
    """Of these files and folders, wherever they lie. Large files are sampled, since hashing would eat the budget."""
    digest = hashlib.sha256()
    for root in paths:
        for path in _files(root, ()):
            size = path.stat().st_size
            digest.update(f"{path.relative_to(root)} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(_HASHED_PART_BYTES, size // _HASHED_PARTS)):
                    file.seek(offset)
                    digest.update(file.read(_HASHED_PART_BYTES))
    return digest.hexdigest()


def _files(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Through links too, as Triton goes, but not round in a circle."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.name != "__pycache__" and path.resolve() not in above:
        for entry in sorted(path.iterdir()):
            yield from _files(entry, (*above, path.resolve()))

"""Telling whether the files of a study have changed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

_HASHED_PARTS = 32
_HASHED_PART_BYTES = 1 << 20


def content_digest(paths: Sequence[Path]) -> str:
    """Of these files and folders, wherever they lie. Large files are sampled, since hashing would eat the budget."""
    digest = hashlib.sha256()
    for root in paths:
        files = sorted(root.rglob("*")) if root.is_dir() else [root]
        for path in (path for path in files if path.is_file() and "__pycache__" not in path.parts):
            size = path.stat().st_size
            digest.update(f"{path.relative_to(root)} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(_HASHED_PART_BYTES, size // _HASHED_PARTS)):
                    file.seek(offset)
                    digest.update(file.read(_HASHED_PART_BYTES))
    return digest.hexdigest()

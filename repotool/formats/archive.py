"""Reading members of a zip archive, with a bound on how far they may expand."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from repotool.formats.errors import DamagedFileError, LimitError
from repotool.formats.opening import COPY_AGAIN
from repotool.units import format_size

LARGEST_MEMBER = 64 << 20
LARGEST_EXPANSION = 100
_ALWAYS_ALLOWED = 1 << 20
# What a malformed archive raises, or a member whose content is not laid out as its format says.
_MALFORMED = (
    zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError, MemoryError,
    ArithmeticError, AttributeError, LookupError, TypeError, ValueError,
)  # fmt: skip


class Archive:
    """PyTorch puts every member in one top folder of any name; `sizes` and `read` leave that folder out."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.path = path
        self._zip = zipfile.ZipFile(file)
        entries = [entry for entry in self._zip.infolist() if not entry.is_dir()]
        has_top_folder = len({entry.filename.partition("/")[0] for entry in entries}) == 1
        self._entries = {
            entry.filename.partition("/")[2] if has_top_folder else entry.filename: entry for entry in entries
        }
        self.sizes = {name: entry.file_size for name, entry in self._entries.items()}

    def read(self, name: str) -> bytes:
        entry = self._entries[name]
        if entry.file_size > min(LARGEST_MEMBER, max(_ALWAYS_ALLOWED, entry.compress_size * LARGEST_EXPANSION)):
            raise LimitError(
                self.path,
                f"holds {name!r}, which expands to {format_size(entry.file_size)}. The limit for anything but weights "
                f"is {format_size(LARGEST_MEMBER)}, and {LARGEST_EXPANSION} times its packed size.",
                "Check where the file came from.",
            )
        # Only these two are read a piece at a time, and PyTorch writes no other.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{name!r} is compressed by a method that PyTorch doesn't read")
        with self._zip.open(entry) as member:
            return member.read(max(entry.file_size, io.DEFAULT_BUFFER_SIZE))  # The stated size may be a lie.

    def size_under(self, *folders: str) -> int:
        return sum(size for name, size in self.sizes.items() if name.startswith(folders) and not name.endswith(".json"))


@contextmanager
def open_archive(file: BinaryIO, path: Path) -> Iterator[Archive]:
    """Inside the block, anything malformed in the archive or in a member becomes a DamagedFileError."""
    try:
        yield Archive(file, path)
    except _MALFORMED as error:
        fault = f"is a truncated or corrupt PyTorch archive ({type(error).__name__}: {error})."
        raise DamagedFileError(path, fault, COPY_AGAIN) from error

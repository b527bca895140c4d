"""Files that fetch their bytes as they are read, so that a signature costs a few blocks of a model of any size."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

BLOCK = 16 << 10
_MOST_BLOCKS_AHEAD = 512


class SparseFile:
    """A local file of an object's size, whose holes are filled from the store on demand."""

    def __init__(self, path: Path, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.path = path
        self.size = size
        self._fetch = fetch
        self._held: set[int] = set()
        self._run = range(0)  # The blocks fetched without a jump, up to the latest.

    def fill(self, start: int, end: int) -> None:
        wanted = range(start // BLOCK, -(-min(end, self.size) // BLOCK)) if start < self.size else ()
        if not (missing := [block for block in wanted if block not in self._held]):
            return
        # A reader that goes straight on gets more each time, and one that skips over weights gets one block.
        run_start = self._run.start if missing[0] == self._run.stop else missing[0]
        stop = max(missing[-1] + 1, missing[0] + min((missing[0] - run_start) // 2, _MOST_BLOCKS_AHEAD))
        content = self._fetch(missing[0] * BLOCK, min(stop * BLOCK, self.size))
        with self.path.open("r+b") as file:
            file.seek(missing[0] * BLOCK)
            file.write(content)
        self._held.update(range(missing[0], stop))
        self._run = range(run_start, stop)


class _RangeReader(io.RawIOBase):
    """It has no `fileno`, since whoever read through that would find the holes."""

    def __init__(self, source: SparseFile) -> None:
        self._source = source
        self._file = io.FileIO(source.path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._source.fill(self._file.tell(), self._file.tell() + len(buffer))
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


def lazy_path(path: Path, find: Callable[[Path], SparseFile | None]) -> Path:
    """`path`, of a type that reads through `find`. Paths derived from it, such as its children, keep that type."""

    class LazyPath(type(Path())):  # type: ignore[misc]  # Before Python 3.12, Path itself can't be subclassed.
        def open(self, mode: str = "r", buffering: int = -1, *text_options: Any, **named: Any) -> Any:
            source = find(Path(self)) if mode in ("r", "rb") else None
            if source is None:
                return super().open(mode, buffering, *text_options, **named)
            file = io.BufferedReader(_RangeReader(source), buffer_size=512)
            return file if mode == "rb" else io.TextIOWrapper(file, *text_options, **named)

    return LazyPath(path)

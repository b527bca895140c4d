"""A scratch folder that stands for some of a store's objects: in outline, or downloaded."""

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

from repotool.cloud.ranges import SparseFile, lazy_path
from repotool.cloud.store import ObjectInfo, Objects, Store, StoreError
from repotool.output.progress import Progress
from repotool.units import format_size

_PART = 16 << 20
_PARALLEL_PARTS = 8
_ATTEMPTS = 3
_FORBIDDEN = frozenset("\0\\:" if os.name == "nt" else "\0")


class Mirror:
    def __init__(self, store: Store, scratch: Path) -> None:
        self._store = store
        self._scratch = scratch
        self._outlined: dict[Path, SparseFile] = {}
        self._downloaded: dict[str, ObjectInfo] = {}
        self._folders: set[str] = set()
        self._lock = threading.Lock()

    def path(self, key: str) -> Path:
        """The only way from a key to a path. A key is any text, and must not lead out of the scratch folder."""
        parts = key.removesuffix("/").split("/")
        if {"", ".", ".."} & set(parts) or _FORBIDDEN & set(key):
            raise self._misnamed(key, "has an empty part, '.', '..' or a character that no file's name may have")
        return self._scratch.joinpath(*parts)

    def lazy_path(self, key: str) -> Path:
        return lazy_path(self.path(key), lambda path: self._outlined.get(Path(os.path.normpath(path))))

    def outline(self, objects: Objects) -> None:
        """Add folders, and files of the right sizes that hold nothing until they are read through `lazy_path`."""
        folders, files = _split(objects)
        self._make_folders(folders)
        for key, entry in files.items():
            if (path := self.path(key)) not in self._outlined:
                self._create(key, partial(_allocate, path, entry.size))
                self._outlined[path] = SparseFile(path, entry.size, partial(self._store.read, key))

    def download(self, list_objects: Callable[[], Objects], progress: Progress) -> None:
        """Make the folder hold just these objects. Nothing in it changes until all that is new has arrived."""
        with self._lock, tempfile.TemporaryDirectory(dir=self._scratch, prefix=".") as staging:
            folders, files, staged = self._fetch_steady(list_objects, Path(staging), progress)
            for path in [*self._outlined, *map(self.path, self._downloaded.keys() - files.keys())]:
                path.unlink(missing_ok=True)
            for key in self._folders - folders:
                shutil.rmtree(self.path(key), ignore_errors=True)
            self._outlined, self._folders = {}, set()
            self._make_folders(folders)
            for key, path in staged.items():
                self._create(key, partial(path.replace, self.path(key)))
            self._downloaded = files

    def _fetch_steady(
        self, list_objects: Callable[[], Objects], staging: Path, progress: Progress
    ) -> tuple[set[str], dict[str, ObjectInfo], dict[str, Path]]:
        """An object is fetched in parts, which belong together only if it is listed the same before and after."""
        fetched: dict[tuple[str, ObjectInfo], Path] = {}
        for attempt in range(_ATTEMPTS + 1):
            folders, files = _split(list_objects())
            new = [each for each in files.items() if self._downloaded.get(each[0]) != each[1]]
            if not (pending := [each for each in new if each not in fetched]):
                return folders, files, {key: fetched[key, entry] for key, entry in new}
            if attempt < _ATTEMPTS:
                targets = {each: staging / str(number) for number, each in enumerate(pending, len(fetched))}
                self._fetch(targets, progress)
                fetched |= targets
        raise self._store.changing(pending[0][0])

    def _fetch(self, targets: dict[tuple[str, ObjectInfo], Path], progress: Progress) -> None:
        needed, free = sum(entry.size for _, entry in targets), shutil.disk_usage(self._scratch).free
        if needed > free:
            raise StoreError(
                f"{self._store.url} needs {format_size(needed)} in {self._scratch.parent}, "
                f"which has {format_size(free)} free.",
                "Set TMPDIR to a folder on a larger disk, or give the URL of one model.",
            )
        parts = []
        for (key, entry), path in targets.items():
            _allocate(path, entry.size)
            parts += [(key, path, start, min(start + _PART, entry.size)) for start in range(0, entry.size, _PART)]
        step = f"Downloading {self._store.url} ({format_size(needed)})"
        with progress.step(step), ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
            # An error or Ctrl-C cancels the rest.
            for done in accumulate(pool.map(lambda part: self._fetch_part(*part), parts)):
                progress.update(step, done, needed)

    def _fetch_part(self, key: str, path: Path, start: int, end: int) -> int:
        with path.open("r+b") as file:
            file.seek(start)
            return file.write(self._store.read(key, start, end))

    def _make_folders(self, keys: Iterable[str]) -> None:
        for key in sorted(set(keys) - self._folders):
            self._create(key, partial(self.path(key).mkdir, parents=True, exist_ok=True))
            self._folders.add(key)

    def _create(self, key: str, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            raise self._misnamed(key, "is too long for a file's name") from error

    def _misnamed(self, key: str, fault: str) -> StoreError:
        return StoreError(f"The key of {self._store.url.base + key!r} {fault}.", "Rename or delete that object.")


def _split(objects: Objects) -> tuple[set[str], dict[str, ObjectInfo]]:
    """Folders and files. Some tools mark a folder with an empty object of its name, so the folder wins a clash."""
    folders = set()
    for key in objects:
        parent = key
        while (parent := parent.rpartition("/")[0]) and parent not in folders:
            folders.add(parent)
    return folders, {key: entry for key, entry in objects.items() if not key.endswith("/") and key not in folders}


def _allocate(path: Path, size: int) -> None:
    with path.open("wb") as file:
        file.truncate(size)

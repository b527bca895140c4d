"""Model folders on disk: finding them, noticing that they have changed, and making one from uploaded files."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from embedded_server.errors import invalid
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.repository import model_folders

Stamp = frozenset[tuple[str, int, int, int]]  # Each file's path, size, mtime and ctime.


def find_folders(repositories: Iterable[Path]) -> dict[str, Path]:
    """A name in a request is only ever looked up in this, never joined to a path, so it can't leave the repository."""
    folders: dict[str, Path] = {}
    for repository in repositories:
        for folder in model_folders(repository):
            if folders.setdefault(folder.name, folder) != folder:
                raise RepotoolError(
                    f"Two models are named '{folder.name}': {folders[folder.name]} and {folder}.", "Rename one."
                )
    return folders


def stamp_folder(folder: Path) -> Stamp:
    """Differs once any file has been added, removed or written."""
    return frozenset(_stamp_files(folder))


def stamp_version(stamp: Stamp, folder: Path, version: int) -> Stamp:
    """The part of a model's stamp that one version may depend on: all but the configs and the other versions."""

    def matters(path: str) -> bool:
        first = Path(path).relative_to(folder).parts[0]
        return first == str(version) or not (first.isdigit() or first in ("config.pbtxt", "configs"))

    return frozenset(entry for entry in stamp if matters(entry[0]))


def _stamp_files(folder: Path) -> Iterator[tuple[str, int, int, int]]:
    seen = set()  # Links may form a loop.
    for parent, children, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        children[:] = [] if real in seen else sorted(child for child in children if child != "__pycache__")
        seen.add(real)
        for child in children:  # An ensemble's version is an empty folder.
            yield str(Path(parent, child)), 0, 0, 0
        for path in (Path(parent, name) for name in files):
            with suppress(OSError):
                status = path.stat()
                yield str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Upload:
    """The files of a load request, in a folder that lasts as long as this object."""

    def __init__(self, name: str, files: dict[str, bytes]) -> None:
        if "/" in name or not _stays_inside(name):
            raise invalid(f"'{name}' can't be the name of a model")
        self._scratch = TemporaryDirectory(prefix="repotool-upload-")
        self.folder = Path(self._scratch.name, name)
        for relative, content in files.items():
            if not _stays_inside(relative):
                raise invalid(f"the file parameter '{relative}' must be a path inside the model's folder")
            try:
                (self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / relative).write_bytes(content)
            except OSError as error:
                raise invalid(f"the file '{relative}' could not be stored: {error.strerror}") from None


def check_file_names(config: ModelConfig) -> None:
    """A config that comes in a request may name files only within the repository."""
    samples = [each.input_data_file for sample in config.model_warmup for each in sample.inputs.values()]
    states = [each.data_file for state in config.sequence_batching.state for each in state.initial_state]
    in_subfolders = [config.default_model_filename, *config.cc_model_filenames.values(), *samples, *states]
    places = [("model/subfolder", name) for name in in_subfolders]
    for folder, name in [*places, *(("model", output.label_filename) for output in config.output)]:
        if name and not _stays_inside(posixpath.normpath(posixpath.join(folder, name))):
            raise invalid(f"the config names the file '{name}', which is outside the repository")


def _stays_inside(relative: str) -> bool:
    path = PurePosixPath(relative)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and not {"\\", "\0"} & set(relative)

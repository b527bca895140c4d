"""Opening a model file, and telling what was found in its place."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from repotool.formats.errors import (
    DamagedFileError,
    ExternalDataError,
    LfsPointerError,
    MissingFileError,
    ModelFileError,
)
from repotool.formats.signature import Signature, WeightsFile

COPY_AGAIN = "Copy, download or export it again."
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@contextmanager
def open_model_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a regular file that has content of its own."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise MissingFileError(path, "is not a regular file.", "Give the path of a model file.")
        file = path.open("rb")
    except FileNotFoundError as error:
        fault = f"is a link to {path.readlink()}, which does not exist." if path.is_symlink() else "does not exist."
        raise MissingFileError(path, fault, "Check the path.") from error
    except OSError as error:
        raise MissingFileError(path, f"can't be read: {error.strerror}.", "Check the path and its rights.") from error
    with file:
        head = file.read(len(_LFS_POINTER))
        if not head:
            raise DamagedFileError(path, "is empty.", COPY_AGAIN)
        if head == _LFS_POINTER:
            raise LfsPointerError(
                path,
                "is a Git LFS pointer, not the file itself.",
                "Run `git lfs install && git lfs pull` in the clone.",
            )
        file.seek(0)
        yield file


def file_size(file: BinaryIO) -> int:
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def data_file_faults(signature: Signature) -> list[ModelFileError]:
    """What is wrong with the files of weights beside the model. None of it stops the signature from being read."""
    faults = (_data_file_fault(signature.path, data_file) for data_file in signature.data_files)
    return [fault for fault in faults if fault]


def is_inside_folder(location: str) -> bool:
    path = PurePosixPath(location)
    return not (path.is_absolute() or ".." in path.parts or "\0" in location)


def _data_file_fault(model: Path, data_file: WeightsFile) -> ModelFileError | None:
    if not is_inside_folder(data_file.location):
        return ExternalDataError(
            model,
            f"keeps its weights in {data_file.location!r}, outside its own folder, which runtimes refuse.",
            "Save the model again with its external data beside it.",
        )
    path = model.parent / data_file.location
    try:
        with open_model_file(path) as file:
            size = file_size(file)
    except LfsPointerError as error:
        return error
    except DamagedFileError:
        size = 0
    except MissingFileError:
        return ExternalDataError(
            model,
            f"keeps its weights in the external data file {data_file.location!r}, which is missing.",
            f"Copy {data_file.location} from where the model was exported into {model.parent}, under the same name.",
        )
    if size < data_file.size_needed:
        return ExternalDataError(
            model,
            f"needs {data_file.size_needed:,} bytes of external data in {data_file.location!r}, which has {size:,}.",
            f"{data_file.location} is truncated, or belongs to another export. {COPY_AGAIN}",
        )
    return None

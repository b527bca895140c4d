"""Telling PyTorch's archives apart. Each is a zip, and none is ever unpickled."""

from pathlib import Path
from typing import BinaryIO

from repotool.formats import torch_aoti, torch_export, torchscript
from repotool.formats.archive import open_archive
from repotool.formats.errors import WrongFormatError, pickled_weights
from repotool.formats.signature import Signature


def read(file: BinaryIO, path: Path) -> Signature:
    with open_archive(file, path) as archive:
        if any(name.startswith(torch_aoti.FOLDER) for name in archive.sizes):
            return torch_aoti.read(archive)
        if torch_export.find_program(archive):
            return torch_export.read(archive)
        if "data.pkl" in archive.sizes and "constants.pkl" in archive.sizes:
            return torchscript.read(archive)
        if "data.pkl" in archive.sizes:
            raise pickled_weights(path)
    raise WrongFormatError(
        path, "is a zip archive, but not one of PyTorch's model formats.", "If it holds a model, unpack it first."
    )

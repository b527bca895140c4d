"""The types and shapes of the arrays in an `.npz`. Only their headers are read, so nothing is unpickled."""

import tokenize
import zipfile
import zlib
from pathlib import Path

from numpy.lib import format as npy

from repotool.errors import RepotoolError
from repotool.formats.opening import open_model_file
from repotool.formats.signature import ModelTensor
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE

_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, tokenize.TokenError)


def read_examples(path: Path) -> list[ModelTensor]:
    with open_model_file(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return [_read_header(archive, member) for member in archive.namelist()]
        except _UNREADABLE as error:
            raise RepotoolError(
                f"{path} is not an .npz file of tensors ({error}).", "Write it with numpy.savez(path, NAME=array, ...)."
            ) from error


def _read_header(archive: zipfile.ZipFile, member: str) -> ModelTensor:
    with archive.open(member) as stream:
        is_first_version = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)
    name = member.removesuffix(".npy")
    return ModelTensor(name, DataType.from_dtype(dtype), (VARIABLE,) * len(shape), traced_shape=shape)

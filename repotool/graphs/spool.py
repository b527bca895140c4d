"""Arrays kept in a scratch file, so that neither weights nor samples need fit in memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repotool.files import naming_write_errors
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array

_ALIGNMENT = 64


@dataclass(frozen=True)
class SpooledArray:
    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: Shape

    def load(self) -> Array:
        return np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset).reshape(self.shape)


SpooledTensors = Mapping[str, SpooledArray]


class Spool:
    """A file that only grows. Whoever made its folder removes it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_bytes(b"")

    def append(self, data: bytes | memoryview) -> int:
        """Store bytes, and return their offset."""
        with naming_write_errors(self.path), self.path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(data)
        return offset

    def store(self, tensors: Mapping[str, Array]) -> SpooledTensors:
        return {
            name: SpooledArray(self.path, self.append(array.tobytes()), array.dtype, array.shape)
            for name, array in tensors.items()
        }


def load_tensors(tensors: SpooledTensors) -> dict[str, Array]:
    return {name: spooled.load() for name, spooled in tensors.items()}

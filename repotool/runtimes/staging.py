"""Pinned host buffers that are reused from batch to batch, since pinning memory costs more than most batches."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array

_SMALLEST = 256


def grown_size(needed: int) -> int:
    """The next power of two, so that a buffer is replaced only a few times however the batches grow."""
    return max(_SMALLEST, 1 << (needed - 1).bit_length())


class Staging:
    def __init__(self, allocate: Callable[[str, int], Array]) -> None:
        """`allocate(name, size)` gives that many pinned bytes, which take the place of the name's earlier buffer."""
        self._allocate = allocate
        self._buffers: dict[str, Array] = {}

    def reserve(self, name: str, size: int) -> None:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)  # If the allocation fails, the old buffer may be gone all the same.
            self._buffers[name] = self._allocate(name, max(_SMALLEST, size))

    def buffer(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if name not in self._buffers or self._buffers[name].size < size:
            self.reserve(name, grown_size(size))
        return self._buffers[name][:size].view(dtype).reshape(shape)

    def pinned(self, name: str, array: Array) -> Array:
        """`array` in pinned memory: itself, if it was assembled in the name's buffer."""
        if name in self._buffers and array.flags.c_contiguous and np.may_share_memory(array, self._buffers[name]):
            return array
        staged = self.buffer(name, array.shape, array.dtype)
        np.copyto(staged, array)
        return staged

    def clear(self) -> None:
        self._buffers.clear()

"""The binary form of a KServe v2 tensor, shared by HTTP's binary extension, gRPC's raw contents and shared memory."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repotool.tensors.datatypes import DataType

Array = NDArray[Any]
_LENGTH = struct.Struct("<I")


def encode_tensor(array: Array) -> bytes:
    if array.dtype.kind not in "OSUT":
        return array.tobytes()
    parts = []
    for element in array.flat:
        data = element if isinstance(element, bytes) else str(element).encode()
        parts += [_LENGTH.pack(len(data)), data]
    return b"".join(parts)


def decode_tensor(buffer: bytes | memoryview, datatype: DataType, shape: Sequence[int]) -> Array:
    """A view of `buffer`, but for BYTES. Raises ValueError if the buffer doesn't hold just that tensor."""
    count = math.prod(shape)
    size = datatype.element_size
    if size is None:
        return _decode_strings(buffer, count).reshape(shape)
    if len(buffer) != count * size:
        raise ValueError(f"expected {count * size} bytes, got {len(buffer)}")
    return np.frombuffer(buffer, datatype.dtype).reshape(shape)


def _decode_strings(buffer: bytes | memoryview, count: int) -> Array:
    elements: list[bytes] = []
    offset = 0
    while offset + _LENGTH.size <= len(buffer) and len(elements) < count:
        start = offset + _LENGTH.size
        offset = start + _LENGTH.unpack_from(buffer, offset)[0]
        elements.append(bytes(buffer[start:offset]))
    if len(elements) != count or offset != len(buffer):
        raise ValueError(f"expected {count} length-prefixed strings in {len(buffer)} bytes")
    return np.array(elements, dtype=object)

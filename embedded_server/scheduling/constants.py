"""Tensors that a config describes, for warm-up and for a sequence's first state."""

import math
from pathlib import Path

import numpy as np

from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape, format_shape
from repotool.tensors.wire import Array, decode_tensor


def zeros(shape: Shape, datatype: DataType) -> Array:
    return np.full(shape, b"", object) if datatype is DataType.BYTES else np.zeros(shape, datatype.dtype)


def random_bits(shape: Shape, datatype: DataType) -> Array:
    """Triton's `random_data` is random bytes. So ids fall outside their tables here too, and fail the load."""
    if datatype.element_size is None:
        return zeros(shape, datatype)
    generator = np.random.default_rng(0)
    if datatype is DataType.BOOL:
        return generator.random(shape) < 0.5
    return decode_tensor(generator.bytes(math.prod(shape) * datatype.element_size), datatype, shape)


def read_tensor_file(path: Path, datatype: DataType, shape: Shape) -> Array:
    """A tensor in its binary wire form. As in Triton, numbers beyond those needed are ignored."""
    try:
        data = path.read_bytes()
        if datatype.element_size is not None:
            data = data[: math.prod(shape) * datatype.element_size]
        return decode_tensor(data, datatype, shape)
    except OSError as error:
        raise RepotoolError(f"{path}: {error.strerror}.", "The config names this file: add it.") from error
    except ValueError as error:
        raise RepotoolError(
            f"{path} does not hold a {datatype} tensor of shape {format_shape(shape)}: {error}.",
            "Write the raw row-major values, each string behind a four-byte length.",
        ) from error

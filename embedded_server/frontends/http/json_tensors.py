"""Tensors as JSON arrays. Nothing is converted silently: a fraction is no integer, and a string is no number."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from embedded_server.errors import invalid
from embedded_server.frontends.delivery import wire_type
from embedded_server.frontends.http.bodies import malformed
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

_BINARY_ONLY = (DataType.FP16, DataType.BF16)
_ELEMENT_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str}}


def flatten(data: list[Any]) -> tuple[list[Any], set[type]]:
    """The elements of an array nested to any depth, and their types."""
    while list in (kinds := set(map(type, data))):
        data = list(itertools.chain.from_iterable(item if type(item) is list else (item,) for item in data))
    return data, kinds


def from_json(name: str, datatype: DataType, shape: Sequence[int], data: list[Any]) -> Array:
    if datatype in _BINARY_ONLY:
        raise invalid(
            f"receiving {datatype} data via JSON is not supported. Please use the binary data format for input {name}"
        )
    elements, kinds = flatten(data)
    if not kinds <= _ELEMENT_TYPES[datatype.dtype.kind]:
        raise malformed(f"Unable to parse 'data': input '{name}' holds a value that is not {datatype}")
    if len(elements) != math.prod(shape):
        raise malformed(
            "Unable to parse 'data': Shape does not match true shape of 'data' field: "
            f"input '{name}' has {len(elements)} elements for the shape {list(shape)}"
        )
    try:
        if datatype is DataType.BYTES:
            elements = [text.encode(errors="surrogateescape") for text in elements]
        array = np.array(elements, datatype.dtype).reshape(shape)
    except (OverflowError, ValueError) as error:
        raise invalid(f"input '{name}' is not a valid {datatype} tensor: {error}") from None
    array.flags.writeable = False
    return array


def to_json(name: str, array: Array) -> bytes:
    """The elements as a flat JSON array."""
    datatype = wire_type(array.dtype)
    if datatype in _BINARY_ONLY:
        raise invalid(
            f"sending {datatype} data via JSON is not supported. Please use the binary data format for output"
        )
    if datatype is DataType.BYTES:
        try:
            text = orjson.dumps([item.decode() if isinstance(item, bytes) else str(item) for item in array.flat])
        except UnicodeDecodeError:
            raise invalid(f"output '{name}' is not UTF-8 text. Please use the binary data format for it") from None
    elif array.dtype.kind == "f" and not np.isfinite(array).all():
        text = json.dumps(array.ravel().tolist(), separators=(",", ":")).encode()  # orjson would write null.
    else:
        # Triton writes FP32 with the digits of the equal double.
        values = array.astype(np.float64) if datatype is DataType.FP32 else array
        text = orjson.dumps(values.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
    return text

"""Tensors as JSON arrays. Nothing is converted silently: a fraction is no integer, and a string is no number."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from embedded_server.errors import invalid
from embedded_server.frontends.delivery import wire_type
from embedded_server.frontends.http.bodies import malformed
from embedded_server.frontends.limits import MAX_NESTING
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

_BINARY_ONLY = (DataType.FP16, DataType.BF16)
_ELEMENT_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str}}


def flatten(name: str, data: list[Any]) -> tuple[list[Any], set[type]]:
    """The elements of a nested array, and their types. Each is looked at once, however deep the others lie."""
    elements: list[Any] = []
    return elements, _gather(name, data, elements, 1) - {list}


def _gather(name: str, items: list[Any], elements: list[Any], depth: int) -> set[type]:
    if depth > MAX_NESTING:
        raise invalid(f"the data of input '{name}' are nested more than {MAX_NESTING} deep")
    kinds = set(map(type, items))
    if list not in kinds:
        elements += items
        return kinds
    for item in items:
        if type(item) is list:
            kinds |= _gather(name, item, elements, depth + 1)
        else:
            elements.append(item)
    return kinds


def from_json(name: str, datatype: DataType, shape: Sequence[int], data: list[Any]) -> Array:
    if datatype in _BINARY_ONLY:
        raise invalid(
            f"receiving {datatype} data via JSON is not supported. Please use the binary data format for input {name}"
        )
    elements, kinds = flatten(name, data)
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

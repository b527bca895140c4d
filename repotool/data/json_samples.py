"""Samples from JSON: objects by input name, bare values, and perf_analyzer's described tensors."""

import base64
import math
import struct
from collections.abc import Iterator
from typing import Any

from repotool.data.fitting import Expectation, Record, cast
from repotool.data.input_file import InputFile
from repotool.data.json_files import holds_objects, read_entries
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, TensorSpec
from repotool.tensors.wire import Array, decode_tensor


def read_json(file: InputFile, expectation: Expectation) -> Iterator[Record]:
    for index, (place, entry) in enumerate(read_entries(file, lambda value: _is_one_sample(value, expectation))):
        if holds_objects(entry):
            for number, step in enumerate(entry, 1):
                step_place = f"{place}, step {number}"
                yield Record(step_place, _values(step, step_place, expectation), sequence=index + 1)
        else:
            if not index and isinstance(entry, dict):
                file.notes += expectation.under_titles(entry).alias_notes("key")
            title = expectation.label_among(entry) if isinstance(entry, dict) else None
            yield Record(place, _values(entry, place, expectation), label=entry[title] if title else None)


def _is_one_sample(value: Any, expectation: Expectation) -> bool:
    """A list is one if it has the shape of one, unless it is a plain list of texts."""
    if isinstance(value, dict):
        return any(map(expectation.under_titles(value).find_input, value))
    spec = expectation.sole_input
    if spec is None or (spec.datatype is DataType.BYTES and spec.shape == (VARIABLE,)):
        return False
    try:
        expectation.conform(Record("", {spec.name: value}))
    except RepotoolError:
        return False
    return True


def _values(entry: Any, place: str, expectation: Expectation) -> dict[str, Any]:
    if isinstance(entry, list) and len(entry) == 2 and expectation.needs_pairs:
        return dict(zip(expectation.text_inputs, entry, strict=True))
    if not isinstance(entry, dict):
        spec = expectation.require_sole_input(place, 'Write each sample as {"NAME": [...], ...}.')
        return {spec.name: entry}
    values = {}
    for name, key in expectation.under_titles(entry).match_names(entry, place).items():
        value = entry[key]
        if isinstance(value, dict):
            value = _described_tensor(value, expectation.specs[name], f"{place}: input {name!r}", expectation)
        values[name] = value
    return values


def _described_tensor(fields: dict[str, Any], spec: TensorSpec, subject: str, expectation: Expectation) -> Array:
    """perf_analyzer's {"b64": ...} and {"content": ..., "shape": ...}."""
    content = fields.get("content", fields)
    if isinstance(content, dict):
        flat = _decode_base64(content.get("b64"), spec.datatype, subject)
    else:
        flat = cast(content, spec.datatype, subject).ravel()
    shape = fields.get("shape")
    if shape is None:
        return expectation.fold(flat, spec)
    is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    if not is_shape or math.prod(shape) != flat.size:
        raise RepotoolError(f"{subject} has {flat.size} values, but its shape is {shape}.", "Make the two agree.")
    return flat.reshape(shape)


def _decode_base64(text: Any, datatype: DataType, subject: str) -> Array:
    if not isinstance(text, str):
        raise RepotoolError(f'{subject} is an object with neither "content" nor "b64".', "Give one, or a plain list.")
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
        count = len(data) // datatype.element_size if datatype.element_size else _count_strings(data)
        return decode_tensor(data, datatype, [count])
    except (ValueError, struct.error) as error:
        raise RepotoolError(
            f"{subject} is not a {datatype} tensor in base64 ({error}).",
            "Encode the little-endian bytes; each string comes after its length in 4 bytes.",
        ) from error


def _count_strings(data: bytes) -> int:
    count = offset = 0
    while offset < len(data):
        offset += 4 + struct.unpack_from("<I", data, offset)[0]
        count += 1
    return count

"""Walking a protobuf message in a file without loading it, so that gigabytes of weights cost one seek."""

import io
import math
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_HEADER = 20  # A tag and a length, each a varint of at most ten bytes.
_LONGEST_TEXT = 1 << 20


class WireError(ValueError):
    """The bytes are not a message of the expected type."""


class OverrunError(WireError):
    """A field runs past the end of what holds it."""

    def __init__(self, end: int) -> None:
        super().__init__(f"a field runs on to byte {end:,}")
        self.end = end


class ByteRange(NamedTuple):
    """Bytes of a file that hold a message, a string or packed numbers."""

    file: BinaryIO
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def read(self) -> bytes:
        self.file.seek(self.start)
        return self.file.read(self.size)

    def fields(self, most: float = math.inf) -> Iterator[tuple[int, "int | ByteRange"]]:
        """Each field's number and value. Fields of fixed width are passed over: no signature needs a float."""
        file, position, end = self
        while position < end:
            if (most := most - 1) < 0:
                raise WireError(f"there are too many fields at byte {position:,}")
            file.seek(position)
            header = file.read(min(_LONGEST_HEADER, end - position))
            try:
                tag, used = _varint(header, 0)
                number, wire_type = tag >> 3, tag & 7
                if number == 0 or wire_type not in (_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32):
                    raise WireError(f"there is no protobuf field at byte {position:,}")
                if wire_type in (_FIXED32, _FIXED64):
                    value = 4 if wire_type == _FIXED32 else 8
                else:
                    value, used = _varint(header, used)
            except IndexError:
                raise OverrunError(position + len(header) + 1) from None
            start = position + used
            position = start if wire_type == _VARINT else start + value
            if position > end:
                raise OverrunError(position)
            if wire_type == _VARINT:
                yield number, _signed(value)
            elif wire_type == _LENGTH_DELIMITED:
                yield number, ByteRange(file, start, position)

    def parts(self, *numbers: int) -> Iterator["ByteRange"]:
        """The nested messages or strings under these field numbers."""
        return (value for number, value in self.fields() if number in numbers and isinstance(value, ByteRange))

    def last_values(self) -> dict[int, "int | ByteRange"]:
        return dict(self.fields())


def in_memory(content: bytes) -> ByteRange:
    return ByteRange(io.BytesIO(content), 0, len(content))


def text(value: int | ByteRange | None) -> str:
    """A string field's content. As in protobuf, a field of the wrong wire type counts as absent."""
    if not isinstance(value, ByteRange):
        return ""
    if value.size > _LONGEST_TEXT:
        raise WireError(f"the name at byte {value.start:,} is {value.size:,} bytes long")
    return value.read().decode(errors="replace")


def integer(value: int | ByteRange | None) -> int:
    return value if isinstance(value, int) else 0


def integers(value: int | ByteRange) -> list[int]:
    """The values in one occurrence of a repeated field, packed or not."""
    if isinstance(value, int):
        return [value]
    if value.size > _LONGEST_TEXT:
        raise WireError(f"the list at byte {value.start:,} is {value.size:,} bytes long")
    packed, position, numbers = value.read(), 0, []
    try:
        while position < len(packed):
            number, position = _varint(packed, position)
            numbers.append(_signed(number))
    except IndexError:
        raise OverrunError(value.end + 1) from None
    return numbers


def encode_field(number: int, content: int | bytes) -> bytes:
    if isinstance(content, int):
        return _encode_varint(number << 3 | _VARINT) + _encode_varint(content % (1 << 64))
    return encode_field_header(number, len(content)) + content


def encode_field_header(number: int, size: int) -> bytes:
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(size)


def _varint(buffer: bytes, position: int) -> tuple[int, int]:
    value = buffer[position]
    if value < 0x80:
        return value, position + 1
    value = 0
    for index in range(10):
        byte = buffer[position + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise WireError("a number is longer than ten bytes")


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

"""What a tensor must look like."""

from collections.abc import Iterable
from dataclasses import dataclass

from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType

VARIABLE = -1
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """A tensor whose type and rank are known. `shape` includes the batch axis, where there is one."""

    name: str
    datatype: DataType
    shape: Shape
    optional: bool = False


def format_shape(shape: Iterable[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def shape_fits(shape: Shape, pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (VARIABLE, size) for size, wanted in zip(shape, pattern, strict=True)
    )


def parse_shapes(options: Iterable[str], flag: str = "--shape") -> dict[str, Shape]:
    """Read `NAME:D1,D2` options. A name may hold colons, as TensorFlow's `input:0` does."""
    shapes = {}
    for option in options:
        name, _, sizes = option.rpartition(":")
        try:
            shape = tuple(int(size) for size in sizes.replace("x", ",").split(","))
        except ValueError:
            shape = ()
        if not name or not shape or min(shape) < 1:
            raise RepotoolError(
                f"{flag} {option!r} is not understood.", "Write NAME:D1,D2 with positive sizes, such as input_ids:128."
            )
        shapes[name] = shape
    return shapes

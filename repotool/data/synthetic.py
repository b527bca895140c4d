"""Made-up inputs that a graph accepts: ids stay inside their table, masks are ones, positions count up."""

import math
import re
import shlex
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, TensorSpec, format_shape, parse_shapes, shape_fits
from repotool.tensors.wire import Array

_RANGE = re.compile(r"(\d+)-(\d+)(?=[^:]*$)")
_WORDS = ("the", "a", "film", "was", "is", "very", "not", "good", "slow", "and", "story", "with", "new", "quiet")
_WORDS_IN_A_TEXT = 12


@dataclass(frozen=True)
class SampleShapeRange:
    """Each sample's shape lies between these two, which leave out the batch axis."""

    smallest: Shape
    largest: Shape

    def at(self, fraction: float) -> Shape:
        pairs = zip(self.smallest, self.largest, strict=True)
        return tuple(low + int(fraction * (high - low + 1)) for low, high in pairs)

    def __str__(self) -> str:
        pairs = zip(self.smallest, self.largest, strict=True)
        return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in pairs)


def parse_shape_ranges(options: Sequence[str]) -> dict[str, SampleShapeRange]:
    """Read `NAME:D1,D2` options, in which a size may be a range such as `16-128`."""
    smallest = parse_shapes(_RANGE.sub(lambda ends: str(min(map(int, ends.groups()))), text) for text in options)
    largest = parse_shapes(_RANGE.sub(lambda ends: str(max(map(int, ends.groups()))), text) for text in options)
    return {name: SampleShapeRange(smallest[name], largest[name]) for name in smallest}


def resolve_shapes(
    specs: Sequence[TensorSpec], batched: bool, given: Mapping[str, SampleShapeRange]
) -> dict[str, SampleShapeRange]:
    """The sample shape of each input to send. Optional inputs are sent only when they are given a shape.

    An input that is given none borrows that of its like, so one `--shape` serves ids, mask and token types.
    """
    patterns = {spec.name: spec.shape[batched:] for spec in specs}
    for name, shapes in given.items():
        _check_fit(name, shapes, patterns, batched)
    resolved, unknown = {}, []
    for spec in specs:
        pattern = patterns[spec.name]
        alike = {shapes for name, shapes in given.items() if patterns[name] == pattern}
        if spec.name in given:
            resolved[spec.name] = given[spec.name]
        elif spec.optional:
            continue
        elif VARIABLE not in pattern:
            resolved[spec.name] = SampleShapeRange(pattern, pattern)
        elif len(alike) == 1:
            resolved[spec.name] = alike.pop()
        else:
            unknown.append(spec.name)
    if unknown:
        described = ", ".join(f"{name} {format_shape(patterns[name])}" for name in unknown)
        flags = " ".join(f"--shape {shlex.quote(f'{name}:{_example(patterns[name])}')}" for name in unknown)
        raise RepotoolError(
            f"These inputs have a dynamic dimension (-1), whose size decides the cost of a request: {described}.",
            f"Give the sizes that your traffic has, as in {flags}, or give real inputs from a file.",
        )
    return resolved


def _example(pattern: Shape) -> str:
    image_like = ["3", "224", "224"] if len(pattern) == 3 else ["128"] * len(pattern)
    return ",".join(guess if size == VARIABLE else str(size) for size, guess in zip(pattern, image_like, strict=True))


def _check_fit(name: str, shapes: SampleShapeRange, patterns: Mapping[str, Shape], batched: bool) -> None:
    if name not in patterns:
        raise RepotoolError(f"--shape names {name!r}, which is no input.", f"The inputs are: {', '.join(patterns)}.")
    if not (shape_fits(shapes.smallest, patterns[name]) and shape_fits(shapes.largest, patterns[name])):
        raise RepotoolError(
            f"--shape {name}:{shapes} does not fit that input's shape, {format_shape(patterns[name])}.",
            f"Write {name}:{_example(patterns[name])}, for example{', without the batch axis' if batched else ''}.",
        )


def synthetic_samples(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, SampleShapeRange],
    index_limits: Mapping[str, int] | None = None,
    seed: int = 0,
) -> Iterator[dict[str, Array]]:
    """Endless samples, without the batch axis, for the inputs in `shapes` (see `resolve_shapes`).

    `index_limits` gives the size of the table that an input indexes, where the graph is at hand.
    """
    random = np.random.default_rng(seed)
    limits = index_limits or {}
    while True:
        fraction = random.random()  # One draw, so that ids and their mask get the same length.
        yield {
            spec.name: _fill(spec, shapes[spec.name].at(fraction), limits.get(spec.name), random)
            for spec in specs
            if spec.name in shapes
        }


def takes_image_files(spec: TensorSpec) -> bool:
    return spec.datatype is DataType.BYTES and spec.name == "image"


def _png(random: np.random.Generator) -> bytes:
    """Coloured squares. It is written here, since Pillow is optional."""
    rows = random.integers(0, 256, (8, 8, 3), np.uint8).repeat(32, 0).repeat(32, 1)
    header, lines = struct.pack(">IIBBBBB", 256, 256, 8, 2, 0, 0, 0), b"".join(b"\0" + row.tobytes() for row in rows)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _fill(spec: TensorSpec, shape: Shape, limit: int | None, random: np.random.Generator) -> Array:
    name, dtype = spec.name.lower(), spec.datatype.dtype
    if takes_image_files(spec):
        return np.array([_png(random) for _ in range(math.prod(shape))], dtype=object).reshape(shape)
    if spec.datatype is DataType.BYTES:
        texts = [" ".join(random.choice(_WORDS, _WORDS_IN_A_TEXT)).encode() for _ in range(math.prod(shape))]
        return np.array(texts, dtype=object).reshape(shape)
    if "mask" in name or spec.datatype is DataType.BOOL:
        return np.ones(shape, dtype)
    if spec.datatype.is_float:
        return np.asarray(random.random(shape, np.float32)).astype(dtype)
    if "token_type" in name or "segment" in name:
        return np.zeros(shape, dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (limit or shape[-1]), shape).astype(dtype)
    if limit is None and re.search(r"len(gth)?s?($|_)|size|count", name):
        return np.ones(shape, dtype)
    # Without the graph, only 0 and 1 are sure to lie inside a table. Single bytes are taken for pixels.
    limit = limit or (256 if spec.datatype is DataType.UINT8 else 2)
    return np.asarray(random.integers(0, min(limit, np.iinfo(dtype).max + 1), shape)).astype(dtype)

"""The shapes that an engine will take: from flags, else from a config, else from the data."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from repotool.authoring.batch_axis import DEFAULT_MAX_BATCH_SIZE
from repotool.errors import RepotoolError
from repotool.formats.signature import ModelTensor, Profile, ShapeRange
from repotool.quantize.source import Source
from repotool.spelling import did_you_mean
from repotool.tensors.spec import VARIABLE, Shape, format_shape, parse_shapes, shape_fits

_FLAGS = ("--min-shapes", "--opt-shapes", "--max-shapes")
_Bounds = tuple[int | None, int | None, int | None]  # The least, the usual and the greatest size of an axis.
_Axis = str | tuple[str, int]  # Axes that must be equal share a key.
_BATCH: _Axis = ("", 0)


@dataclass(frozen=True)
class ShapeOptions:
    """Whole shapes, batch axis included, by input name or pattern."""

    bounds: tuple[Mapping[str, Shape], ...] = ({}, {}, {})
    max_batch_size: int | None = None

    @classmethod
    def parse(cls, texts: Sequence[Sequence[str]], max_batch_size: int | None) -> "ShapeOptions":
        """trtexec's spelling: `input_ids:1x128,'input:0':1x3x224x224`."""
        bounds = []
        for flag, options in zip(_FLAGS, texts, strict=True):
            entries = (entry for option in options for entry in re.split(r",(?=[^,]*:)", option))
            bounds.append({name.strip(" '\""): shape for name, shape in parse_shapes(entries, flag).items()})
        return cls(tuple(bounds), max_batch_size)

    def shapes_of(self, name: str) -> list[Shape | None]:
        def find(shapes: Mapping[str, Shape]) -> Shape | None:
            return shapes.get(name) or next((shapes[each] for each in shapes if fnmatchcase(name, each)), None)

        return [find(shapes) for shapes in self.bounds]


@dataclass(frozen=True)
class KnownShapes:
    """What a config and the data say. Both may leave out the batch axis, so they are matched from the last axis."""

    max_batch_size: int = 0
    configured: Mapping[str, Shape] = field(default_factory=dict)
    observed: Mapping[str, ShapeRange] = field(default_factory=dict)
    exported: Profile = field(default_factory=dict)  # The bounds that a torch export allows.


def choose_profile(source: Source, options: ShapeOptions, known: KnownShapes) -> Profile:
    inputs = source.signature.required_inputs
    _check_flags(inputs, options)
    keys = {tensor.name: _axis_keys(tensor, source) for tensor in inputs}
    users: dict[_Axis, list[tuple[ModelTensor, int]]] = defaultdict(list)
    for tensor in inputs:
        for axis, key in keys[tensor.name].items():
            users[key].append((tensor, axis))
    bounds = {}
    for key, places in users.items():
        defaults = [_batch_bounds(options, known) if key == _BATCH else _known_bounds(*each, known) for each in places]
        # A size that a config fixes, or that any input's data gives, holds for all that share the axis.
        default = max(defaults, key=lambda each: (each[2] is not None, each[0] == each[2]))
        bounds[key] = _combine(_given_bounds(places, options), default, *places[0])
    profile = {}
    for tensor in inputs:
        axes = keys[tensor.name]
        sizes = [bounds[axes[axis]] if axis in axes else (size,) * 3 for axis, size in enumerate(tensor.shape or ())]
        profile[tensor.name] = ShapeRange(*(tuple(each[bound] for each in sizes) for bound in range(3)))
    return profile


def with_batch_profiles(whole: Profile, batch_sizes: Sequence[int], source: Source) -> tuple[Profile, ...]:
    """`whole`, and then a profile that is tuned for each size, and ends there."""
    first = next(iter(whole.values()))
    for size in batch_sizes:
        if not source.batched or not first.minimum[0] <= size <= first.maximum[0]:
            takes = f"batches of {first.minimum[0]} to {first.maximum[0]}" if source.batched else "no batches"
            raise RepotoolError(f"--tune-batch is {size}, and the engine takes {takes}.", "Drop it, or change it.")
    narrower = (
        {name: ShapeRange(at.minimum, (size, *at.optimum[1:]), (size, *at.maximum[1:])) for name, at in whole.items()}
        for size in sorted(set(batch_sizes))
        if size != first.optimum[0]
    )
    return whole, *narrower


def format_profile(profile: Profile) -> list[str]:
    def spelled(shape: Shape) -> str:
        return "x".join(map(str, shape)) or "scalar"

    return [
        f"{name}: {spelled(each.minimum)} to {spelled(each.maximum)}, tuned for {spelled(each.optimum)}"
        for name, each in profile.items()
    ]


def _axis_keys(tensor: ModelTensor, source: Source) -> dict[int, _Axis]:
    """For the variable axes. TensorRT takes axes of one name to be equal."""
    keys: dict[int, _Axis] = {}
    for axis, size in enumerate(tensor.shape or ()):
        if size == VARIABLE:
            is_batch = source.batched and axis == 0
            keys[axis] = _BATCH if is_batch else tensor.axis_name(axis).strip("?") or (tensor.name, axis)
    return keys


def _check_flags(inputs: Sequence[ModelTensor], options: ShapeOptions) -> None:
    names = [tensor.name for tensor in inputs]
    for flag, shapes in zip(_FLAGS, options.bounds, strict=True):
        for pattern in shapes:
            if not any(name == pattern or fnmatchcase(name, pattern) for name in names):
                raise RepotoolError(f"{flag} names {pattern!r}, which is no input.", did_you_mean(pattern, names))
    for tensor in inputs:
        for flag, shape in zip(_FLAGS, options.shapes_of(tensor.name), strict=True):
            if shape and not shape_fits(shape, tensor.shape or ()):
                raise RepotoolError(
                    f"{flag} gives {tensor.name!r} the shape {format_shape(shape)}, but the model takes "
                    f"{format_shape(tensor.shape or ())}.",
                    "Give every axis, the batch axis too. Only those shown as -1 can vary.",
                )


def _given_bounds(places: Sequence[tuple[ModelTensor, int]], options: ShapeOptions) -> list[int | None]:
    """A flag for one input also serves those that share the axis."""
    asked = []
    for bound, flag in enumerate(_FLAGS):
        sizes = {shape[axis] for tensor, axis in places if (shape := options.shapes_of(tensor.name)[bound])}
        if len(sizes) > 1:
            names = " and ".join(repr(tensor.name) for tensor, _ in places)
            raise RepotoolError(
                f"{flag} gives the sizes {format_shape(sorted(sizes))} to an axis that {names} share.",
                "Give them the same size on it, or name just one of them.",
            )
        asked.append(next(iter(sizes), None))
    return asked


def _batch_bounds(options: ShapeOptions, known: KnownShapes) -> _Bounds:
    exported = [each.maximum[0] for each in known.exported.values() if each.maximum[0] != VARIABLE]
    most = options.max_batch_size or known.max_batch_size or min([DEFAULT_MAX_BATCH_SIZE, *exported])
    return 1, None, most


def _known_bounds(tensor: ModelTensor, axis: int, known: KnownShapes) -> _Bounds:
    from_end = axis - len(tensor.shape or ())
    configured = known.configured.get(tensor.name, ())
    if len(configured) >= -from_end and configured[from_end] != VARIABLE:
        return (configured[from_end],) * 3
    # Any number of tokens will do, however the samples were padded. An image may not survive being made smaller.
    is_tokens = tensor.datatype is not None and not tensor.datatype.is_float and len(tensor.shape or ()) <= 2
    if seen := known.observed.get(tensor.name):
        return 1 if is_tokens else seen.minimum[from_end], seen.optimum[from_end], seen.maximum[from_end]
    if (allowed := known.exported.get(tensor.name)) and allowed.maximum[axis] != VARIABLE:
        return allowed.minimum[axis], None, allowed.maximum[axis]
    return 1 if is_tokens else None, None, None


def _combine(asked: Sequence[int | None], default: _Bounds, tensor: ModelTensor, axis: int) -> tuple[int, int, int]:
    """A default gives way to whatever the flags imply."""
    least, usual, most = asked
    given = [size for size in asked if size]
    if given != sorted(given):
        raise RepotoolError(
            f"The sizes for axis {axis} of input {tensor.name!r} are out of order: {', '.join(map(str, given))}.",
            "Make --min-shapes at most --opt-shapes, and that at most --max-shapes.",
        )
    most = most or max([*given, default[2] or 0])
    if not most:
        shape = tensor.shape or ()
        example = "x".join(str(size if size != VARIABLE else 128 if at else 32) for at, size in enumerate(shape))
        raise RepotoolError(
            f"Axis {axis} of input {tensor.name!r}, {format_shape(shape)}, can vary, and an engine needs its bounds.",
            f"Give them, as in --max-shapes {tensor.name}:{example}, or give real samples with --calibration.",
        )
    least = least or min([*given, default[0] or most, most])
    return least, usual or min(max(default[1] or most, least), most), most

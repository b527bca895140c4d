"""Which tensors of a text encoder hold something for each token. It is found by running the graph, and not by names."""

from collections.abc import Iterable

import numpy as np
from onnx import helper

from repotool.errors import RepotoolError
from repotool.graphs.editing import sizes_of
from repotool.graphs.graph import Graph
from repotool.tensors.spec import VARIABLE, Shape
from repotool.tensors.wire import Array

_TRIAL_SHAPES = ((2, 7), (3, 11))


class NotAnEncoderError(RepotoolError):
    """The graph can't be told where a text ends."""


def token_inputs(graph: Graph) -> list[str]:
    """Those with a variable batch and a variable length."""
    sizes = {value.name: sizes_of(value) for value in graph.body.input}
    return [name for name, own in sizes.items() if len(own) == 2 and all(isinstance(size, str) for size in own)]


def is_mask(name: str) -> bool:
    return name.lower().endswith("mask")


def mask_input(graph: Graph) -> str:
    masks = [name for name in token_inputs(graph) if is_mask(name)]
    if len(masks) != 1 or len(token_inputs(graph)) < len(graph.body.input):
        raise NotAnEncoderError(
            "it is no text encoder: every input must be [batch, length] with both variable, and one must be a mask"
        )
    return masks[0]


def trial_inputs(graph: Graph, rows: int, length: int, seed: int = 0) -> dict[str, Array]:
    """Ids that lie in any vocabulary, and no padding."""
    ids = np.random.default_rng(seed).integers(4, 12, (rows, length))
    fills = {"mask": np.ones_like(ids), "type": 0 * ids, "segment": 0 * ids, "position": np.indices(ids.shape)[1]}
    return {
        value.name: next((fill for word, fill in fills.items() if word in value.name.lower()), ids).astype(
            helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
        for value in graph.body.input
    }


def tolerance_of(graph: Graph) -> float:
    """As a share of the largest value. A quantized graph rounds each batch in its own way."""
    return 0.1 if any("QuantizeLinear" in node.op_type for node in graph.body.node) else 0.01


def are_close(actual: Array, wanted: Array, tolerance: float) -> bool:
    if wanted.dtype.kind != "f" or actual.size != wanted.size:
        return np.array_equal(actual.ravel(), wanted.ravel())
    return bool(np.abs(actual.ravel() - wanted.ravel()).max() <= tolerance * np.abs(wanted).max())


def observed_shapes(graph: Graph, names: Iterable[str]) -> dict[str, tuple[int | str, ...]]:
    """Each size is a number, "batch", "length", or VARIABLE for any other that changes with those."""
    names = list(names)
    with graph.exposing(names).open() as runtime:
        first, second = (runtime.run(trial_inputs(graph, *shape), names) for shape in _TRIAL_SHAPES)
    return {name: _named(np.shape(first[name]), np.shape(second[name])) for name in names}


def _named(first: Shape, second: Shape) -> tuple[int | str, ...]:
    axes: dict[tuple[int, ...], int | str] = dict(
        zip(zip(*_TRIAL_SHAPES, strict=True), ("batch", "length"), strict=True)
    )
    return tuple(
        one if one == other else axes.get((one, other), VARIABLE) for one, other in zip(first, second, strict=False)
    )

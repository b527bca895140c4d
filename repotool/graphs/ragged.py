"""Padding inside a text encoder, so that Triton may batch requests of different lengths.

Triton hands a ragged input over flat, with the length of each row in an input of its own. The nodes added here pad the
rows to the longest. An output with a value for each token is made flat again, for Triton to share out.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from onnx import TensorProto, helper

from repotool.formats.ragged import TOKENS, lengths_of
from repotool.graphs.editing import NewNodes, renamed, replace_all, sizes_of, with_sizes
from repotool.graphs.graph import Graph
from repotool.graphs.tokens import NotAnEncoderError, are_close, mask_input, observed_shapes, tolerance_of, trial_inputs
from repotool.tensors.wire import Array

RECORD_KEY = "repotool.padding"
LEAST_OPSET = 13
_PREFIX = "padding"
_TRIAL_LENGTHS = (5, 13, 8)


@dataclass(frozen=True)
class Padding:
    """The record that a ragged graph carries."""

    pad_id: int  # Of `input_ids`. All else is padded with zeros.
    token_outputs: list[str]
    sizes: dict[str, list[int]]  # Of what each output holds for a row, or for a token.


def padding_of(graph: Graph) -> Padding | None:
    records = (entry.value for entry in graph.model.metadata_props if entry.key == RECORD_KEY)
    return next((Padding(**json.loads(record)) for record in records), None)


def find_padding(graph: Graph) -> Padding:
    """Raises NotAnEncoderError."""
    mask_input(graph)
    shapes = observed_shapes(graph, (value.name for value in graph.body.output))
    by_token = [name for name, shape in shapes.items() if shape[:2] == ("batch", "length")]
    for name, shape in shapes.items():
        if shape[:1] != ("batch",) or any(
            isinstance(size, str) or size < 0 for size in shape[1 + (name in by_token) :]
        ):
            raise NotAnEncoderError(f"output {name!r} has no fixed shape for each row or for each token")
    return Padding(
        0,
        by_token,
        {name: [int(size) for size in shape[1 + (name in by_token) :]] for name, shape in shapes.items()},
    )


def with_ragged_inputs(graph: Graph, padding: Padding) -> Graph:
    """Needs LEAST_OPSET."""
    by_token = padding.token_outputs
    head, tail = NewNodes(graph, f"{_PREFIX}/in"), NewNodes(graph, f"{_PREFIX}/out")
    zero, one = head.constant(0), head.constant(1)
    names = [value.name for value in graph.body.input]
    columns = [
        head.add("Unsqueeze", head.add("Cast", lengths_of(name), to=TensorProto.INT64), head.constant([1]))
        for name in names
    ]
    positions = head.add("Range", zero, head.add("ReduceMax", columns[0], keepdims=0), one)
    is_sent = head.add("Less", positions, columns[0])
    for value, column in zip(graph.body.input, columns, strict=True):
        places = head.add("Add", head.add("CumSum", column, zero, exclusive=1), positions)
        places = head.add("Where", head.add("Less", positions, column), places, head.constant(-1))
        fill = head.constant([padding.pad_id if value.name == "input_ids" else 0], value.type.tensor_type.elem_type)
        head.add("Gather", head.add("Concat", value.name, fill, axis=0), places, output=_inner(value.name))
    for name in by_token:
        tail.add("GatherND", _inner(name), tail.add("Transpose", tail.add("NonZero", is_sent)), output=name)

    inner = renamed(graph, {name: _inner(name) for name in (*(value.name for value in graph.body.input), *by_token)})
    result = inner.rewritten([*head.nodes, *inner.body.node, *tail.nodes], [*head.tensors, *tail.tensors])
    flat = [with_sizes(value, [TOKENS]) for value in graph.body.input]
    lengths = [helper.make_tensor_value_info(lengths_of(name), TensorProto.INT32, ["batch"]) for name in names]
    replace_all(result.body.input, [*flat, *lengths])
    first_axes = {name: TOKENS if name in by_token else "batch" for name in padding.sizes}
    replace_all(
        result.body.output,
        [with_sizes(value, [first_axes[value.name], *padding.sizes[value.name]]) for value in graph.body.output],
    )
    result.model.metadata_props.add(key=RECORD_KEY, value=json.dumps(asdict(padding)))
    return result


def with_padded_inputs(graph: Graph) -> Graph:
    """The encoder inside a ragged graph. Any other graph is returned as it is."""
    if (padding := padding_of(graph)) is None:
        return graph
    inputs = [with_sizes(value, ["batch", "length"]) for value in graph.body.input if sizes_of(value) == [TOKENS]]
    at_the_edge = {*(_inner(value.name) for value in inputs), *padding.token_outputs}
    inner = graph.copy()
    replace_all(inner.body.node, [node for node in graph.body.node if node.output[0] not in at_the_edge])
    inner = renamed(inner, {_inner(name): name for name in (*(value.name for value in inputs), *padding.token_outputs)})
    result = inner.rewritten(inner.body.node)  # Which drops the other nodes that padded.
    replace_all(result.body.input, inputs)
    outputs = [
        with_sizes(value, ["batch", "length", *sizes_of(value)[1:]]) if value.name in padding.token_outputs else value
        for value in graph.body.output
    ]
    replace_all(result.body.output, outputs)
    replace_all(result.model.metadata_props, [entry for entry in graph.model.metadata_props if entry.key != RECORD_KEY])
    return result


def ragged_batch(requests: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """As Triton hands these requests over."""
    flat = {name: np.concatenate([each[name].ravel() for each in requests]) for name in requests[0]}
    rows = {lengths_of(name): [len(row) for each in requests for row in each[name]] for name in requests[0]}
    return flat | {name: np.array(lengths, np.int32) for name, lengths in rows.items()}


def require_same_answers(original: Graph, ragged: Graph) -> None:
    """A padded text must get the answer that it gets alone. Raises NotAnEncoderError."""
    texts = [trial_inputs(original, 1, length, seed=length) for length in _TRIAL_LENGTHS]
    with original.open() as plain, ragged.open() as padding:
        alone, together = [plain.run(each) for each in texts], padding.run(ragged_batch(texts))
    for name, array in together.items():
        if not are_close(array, np.concatenate([each[name].ravel() for each in alone]), tolerance_of(original)):
            raise NotAnEncoderError(f"padding changes its output {name!r}, so its mask does not hide it")


def _inner(name: str) -> str:
    return f"{name}/padded"

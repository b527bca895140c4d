"""Padding inside a text encoder, so that Triton may batch requests of different lengths.

Triton hands a ragged input over flat, with the length of each row in a further input. The nodes added here pad the
rows to the longest. An output with a value for each token is made flat again, for Triton to share out.
"""

import json
from dataclasses import asdict, dataclass

from onnx import TensorProto, helper

from repotool.formats.ragged import LENGTHS, TOKENS
from repotool.graphs.editing import NewNodes, renamed, replace_all, sizes_of, with_sizes
from repotool.graphs.graph import Graph
from repotool.graphs.tokens import NotAnEncoderError, mask_input, observed_shapes

RECORD_KEY = "repotool.padding"
_PREFIX = "padding"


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
    """Needs opset 13."""
    by_token = padding.token_outputs
    head, tail = NewNodes(graph, f"{_PREFIX}/in"), NewNodes(graph, f"{_PREFIX}/out")
    zero, one = head.constant(0), head.constant(1)
    lengths = head.add("Cast", LENGTHS, to=TensorProto.INT64)
    positions = head.add("Range", zero, head.add("ReduceMax", lengths, keepdims=0), one)
    column = head.add("Unsqueeze", lengths, head.constant([1]))
    is_sent = head.add("Less", positions, column)
    starts = head.add("CumSum", column, zero, exclusive=1)
    places = head.add("Where", is_sent, head.add("Add", starts, positions), head.constant(-1))
    for value in graph.body.input:
        fill = head.constant([padding.pad_id if value.name == "input_ids" else 0], value.type.tensor_type.elem_type)
        head.add("Gather", head.add("Concat", value.name, fill, axis=0), places, output=_inner(value.name))
    for name in by_token:
        tail.add("GatherND", _inner(name), tail.add("Transpose", tail.add("NonZero", is_sent)), output=name)

    inner = renamed(graph, {name: _inner(name) for name in (*(value.name for value in graph.body.input), *by_token)})
    result = inner.rewritten([*head.nodes, *inner.body.node, *tail.nodes], [*head.tensors, *tail.tensors])
    flat = [with_sizes(value, [TOKENS]) for value in graph.body.input]
    replace_all(result.body.input, [*flat, helper.make_tensor_value_info(LENGTHS, TensorProto.INT32, ["batch"])])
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
    inputs = [with_sizes(value, ["batch", "length"]) for value in graph.body.input if value.name != LENGTHS]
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


def _inner(name: str) -> str:
    return f"{name}/padded"

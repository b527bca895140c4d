"""An ONNX model without its weights, which is enough to work out its shapes and to follow a tensor's path."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from repotool.formats.onnx_wire import (
    EXTERNAL,
    AttributeField,
    GraphField,
    ModelField,
    NodeField,
    TensorField,
    may_hold_weights,
)
from repotool.formats.opening import file_size, open_model_file
from repotool.formats.protobuf_wire import ByteRange, WireError, encode_field
from repotool.tensors.spec import VARIABLE, Shape

_LARGEST_KEPT_TENSOR = 4096  # Shapes, axes and offsets are far smaller, and inference needs their values.
_LARGEST_KEPT_FIELD = 16 << 20
_NO_DATA = encode_field(TensorField.DATA_LOCATION, EXTERNAL)


def load_skeleton(path: Path) -> onnx.ModelProto:
    """The model with the values of its large tensors left out. It is empty if the graph can't be decoded."""
    with open_model_file(path) as file:
        return read_skeleton(file)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for part in all_graphs(graph) for node in part.node)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from all_graphs(subgraph)


def integer_attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    found = {tensor.name: tensor for part in all_graphs(graph) for tensor in part.initializer}
    for node in all_nodes(graph):
        if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].HasField("t"):
            found[node.output[0]] = node.attribute[0].t
    return found


def integer_values(tensor: onnx.TensorProto | None) -> list[int] | None:
    """The values of a small constant, or None where they are not at hand."""
    if tensor is None or tensor.data_location == EXTERNAL:
        return None
    try:
        return [int(value) for value in onnx.numpy_helper.to_array(tensor).flat]
    except (ValueError, TypeError, KeyError, OverflowError):
        return None


def shape_of(tensor_type: onnx.TypeProto) -> Shape | None:
    if not tensor_type.tensor_type.HasField("shape"):
        return None
    axes = tensor_type.tensor_type.shape.dim
    return tuple(max(axis.dim_value, VARIABLE) if axis.HasField("dim_value") else VARIABLE for axis in axes)


def read_skeleton(file: BinaryIO) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(
            _rewrite(ByteRange(file, 0, file_size(file)), {ModelField.GRAPH: _strip_graph})
        )
    except (WireError, DecodeError, RecursionError):
        return onnx.ModelProto()


def _rewrite(message: ByteRange, rewriters: Mapping[int, Callable[[ByteRange], bytes]]) -> bytes:
    fields = []
    for number, value in message.fields():
        if isinstance(value, int):
            fields.append(encode_field(number, value))
        elif number in rewriters:
            fields.append(encode_field(number, rewriters[number](value)))
        elif value.size <= _LARGEST_KEPT_FIELD:
            fields.append(encode_field(number, value.read()))
    return b"".join(fields)


def _strip_graph(graph: ByteRange) -> bytes:
    return _rewrite(graph, {GraphField.NODE: _strip_node, GraphField.INITIALIZER: _strip_tensor})


def _strip_node(node: ByteRange) -> bytes:
    return _rewrite(node, {NodeField.ATTRIBUTE: _strip_attribute}) if may_hold_weights(node) else node.read()


def _strip_attribute(attribute: ByteRange) -> bytes:
    rewriters: dict[int, Callable[[ByteRange], bytes]] = {
        AttributeField.TENSOR: _strip_tensor,
        AttributeField.TENSORS: _strip_tensor,
        AttributeField.GRAPH: _strip_graph,
        AttributeField.GRAPHS: _strip_graph,
    }
    if attribute.size <= _LARGEST_KEPT_FIELD and not any(attribute.parts(*rewriters)):
        return attribute.read()  # Rewriting would lose its floats.
    return _rewrite(attribute, rewriters)


def _strip_tensor(tensor: ByteRange) -> bytes:
    if tensor.size <= _LARGEST_KEPT_TENSOR and tensor.last_values().get(TensorField.DATA_LOCATION) != EXTERNAL:
        return tensor.read()
    kept = (
        encode_field(number, value if isinstance(value, int) else value.read())
        for number, value in tensor.fields()
        if number in (TensorField.DIMS, TensorField.TYPE, TensorField.NAME)
    )
    return b"".join(kept) + _NO_DATA

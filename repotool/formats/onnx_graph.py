"""An ONNX model without its weights, which is enough for shape inference and for following a tensor's path."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from repotool.formats.onnx import (
    EXTERNAL,
    AttributeField,
    GraphField,
    ModelField,
    NodeField,
    TensorField,
    read_value_info,
)
from repotool.formats.opening import file_size, open_model_file
from repotool.formats.protobuf_wire import Span, WireError, encode_field
from repotool.formats.signature import ModelTensor, Signature
from repotool.tensors.spec import VARIABLE, Shape

_LARGEST_KEPT_TENSOR = 4096  # Shapes, axes and offsets are far smaller, and inference needs their values.
_LARGEST_KEPT_FIELD = 16 << 20
# The checker looks for no file whose name begins with "#".
_NO_DATA = encode_field(TensorField.DATA_LOCATION, EXTERNAL) + encode_field(
    TensorField.EXTERNAL_DATA, encode_field(1, b"location") + encode_field(2, b"#")
)
# The C++ side reports a bad graph under any of these.
_GRAPH_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
    IndexError,
    OverflowError,
    MemoryError,
    DecodeError,
)


def load_skeleton(path: Path) -> onnx.ModelProto:
    """The model with the values of its large tensors left out. It is empty if the graph can't be decoded."""
    with open_model_file(path) as file:
        return _read_skeleton(file)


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


def known_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    shapes = {name: tuple(tensor.dims) for name, tensor in constants(graph).items()}
    for part in all_graphs(graph):
        for value in (*part.input, *part.value_info, *part.output):
            if value.type.tensor_type.HasField("shape"):
                axes = value.type.tensor_type.shape.dim
                shapes[value.name] = tuple(axis.dim_value if axis.HasField("dim_value") else VARIABLE for axis in axes)
    return shapes


def infer_graph(
    model: onnx.ModelProto, input_shapes: Mapping[str, Shape] | None = None, *, strict: bool = False
) -> onnx.GraphProto | None:
    """The graph with the shapes that follow from its inputs, or None if it doesn't hold together.

    With `input_shapes`, the sizes that the file declares are forgotten, and computed sizes are followed too.
    """
    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    del trial.graph.output[:]  # The checker insists on shapes here, and finding them is the point.
    if input_shapes is not None:
        del trial.graph.value_info[:]
        for value in trial.graph.input:
            for axis, size in zip(value.type.tensor_type.shape.dim, input_shapes.get(value.name, ()), strict=False):
                axis.dim_value = size
    try:
        onnx.checker.check_model(trial)  # Inference trusts each node to be well formed.
        return onnx.shape_inference.infer_shapes(trial, strict_mode=strict, data_prop=input_shapes is not None).graph
    except _GRAPH_ERRORS:
        return None


def with_inferred_outputs(signature: Signature, file: BinaryIO) -> Signature:
    """The signature as ONNX Runtime reports it: a size that inference can fix replaces a variable one."""
    graph = infer_graph(_read_skeleton(file))
    if graph is None:
        return signature
    names = {tensor.name for tensor in signature.outputs}
    encoded = (value.SerializeToString() for value in (*graph.input, *graph.value_info) if value.name in names)
    found = (read_value_info(Span(io.BytesIO(content), 0, len(content))) for content in encoded)
    inferred = {tensor.name: tensor for tensor in found}
    outputs = (_merge(tensor, inferred.get(tensor.name, tensor)) for tensor in signature.outputs)
    return replace(signature, outputs=tuple(outputs))


def _merge(declared: ModelTensor, inferred: ModelTensor) -> ModelTensor:
    if declared.shape is None:
        return replace(inferred, datatype=declared.datatype or inferred.datatype)
    if inferred.shape is None or len(inferred.shape) != len(declared.shape):
        return declared
    shape = tuple(new if old == VARIABLE else old for old, new in zip(declared.shape, inferred.shape, strict=True))
    names = tuple(name if size == VARIABLE else "" for name, size in zip(declared.axis_names, shape, strict=True))
    return replace(declared, shape=shape, axis_names=names)


def _read_skeleton(file: BinaryIO) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(_rewrite(Span(file, 0, file_size(file)), {ModelField.GRAPH: _strip_graph}))
    except (WireError, DecodeError, RecursionError):
        return onnx.ModelProto()


def _rewrite(message: Span, rewriters: Mapping[int, Callable[[Span], bytes]]) -> bytes:
    fields = []
    for number, value in message.fields():
        if isinstance(value, int):
            fields.append(encode_field(number, value))
        elif number in rewriters:
            fields.append(encode_field(number, rewriters[number](value)))
        elif value.size <= _LARGEST_KEPT_FIELD:
            fields.append(encode_field(number, value.read()))
    return b"".join(fields)


def _strip_graph(graph: Span) -> bytes:
    return _rewrite(graph, {GraphField.NODE: _strip_node, GraphField.INITIALIZER: _strip_tensor})


def _strip_node(node: Span) -> bytes:
    return _rewrite(node, {NodeField.ATTRIBUTE: _strip_attribute})


def _strip_attribute(attribute: Span) -> bytes:
    rewriters: dict[int, Callable[[Span], bytes]] = {
        AttributeField.TENSOR: _strip_tensor,
        AttributeField.TENSORS: _strip_tensor,
        AttributeField.GRAPH: _strip_graph,
        AttributeField.GRAPHS: _strip_graph,
    }
    if attribute.size <= _LARGEST_KEPT_FIELD and not any(attribute.parts(*rewriters)):
        return attribute.read()  # Rewriting would lose its floats.
    return _rewrite(attribute, rewriters)


def _strip_tensor(tensor: Span) -> bytes:
    if tensor.size <= _LARGEST_KEPT_TENSOR and tensor.last_values().get(TensorField.DATA_LOCATION) != EXTERNAL:
        return tensor.read()
    kept = (
        encode_field(number, value if isinstance(value, int) else value.read())
        for number, value in tensor.fields()
        if number in (TensorField.DIMS, TensorField.TYPE, TensorField.NAME)
    )
    return b"".join(kept) + _NO_DATA

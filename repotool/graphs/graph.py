"""An ONNX model whose weights lie in a spool. What is left is small: cheap to copy, and under protobuf's 2 GB."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from repotool.files import naming_write_errors
from repotool.graphs.spool import Spool
from repotool.runtimes.onnx import OnnxOptions, OnnxRuntime
from repotool.tensors.wire import Array

SMALL_TENSOR_BYTES = 1024  # Shapes and axes stay in the graph, where shape inference can read them.
ONNX_DOMAINS = ("", "ai.onnx")
# ONNX Runtime would swap Q/DQ pairs for integer kernels of its own, whose rounding is not TensorRT's.
_FAITHFUL = OnnxOptions(session_entries={"session.disable_quant_qdq": "1"}, memory_pattern=False, shares_cores=True)
_serial_numbers = itertools.count()


class Graph:
    def __init__(self, model: ModelProto, spool: Spool) -> None:
        self.model = model
        self.spool = spool

    @property
    def body(self) -> GraphProto:
        return self.model.graph

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.model.opset_import if entry.domain in ONNX_DOMAINS), 0)

    def copy(self) -> "Graph":
        model = ModelProto()
        model.CopyFrom(self.model)
        return Graph(model, self.spool)

    def rewritten(self, nodes: Sequence[NodeProto], initializers: Iterable[TensorProto] = ()) -> "Graph":
        """A copy with these nodes, in this order, and these initializers added. What no output needs is dropped."""
        needed = {output.name for output in self.body.output}
        kept = []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(used_names(node))
        tensors = {tensor.name: tensor for tensor in (*self.body.initializer, *initializers)}
        result = self.copy()
        for repeated in (result.body.node, result.body.initializer, result.body.value_info):
            del repeated[:]
        result.body.node.extend(reversed(kept))
        result.body.initializer.extend(tensor for name, tensor in tensors.items() if name in needed)
        return result

    def exposing(self, names: Iterable[str]) -> "Graph":
        """A copy with more outputs."""
        result = self.copy()
        present = {output.name for output in self.body.output}
        result.body.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
        return result

    def tensor(self, name: str, array: Array) -> TensorProto:
        """An initializer for this graph or a copy of it."""
        tensor = numpy_helper.from_array(np.asarray(array), name)
        if array.nbytes >= SMALL_TENSOR_BYTES:
            self.spool_data(tensor, tensor.raw_data)
        return tensor

    def spool_data(self, tensor: TensorProto, data: bytes) -> None:
        point_to_file(tensor, self.spool.path.name, self.spool.append(data), len(data))

    def array(self, tensor: TensorProto) -> Array:
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(read_external_data(tensor, self.spool.path.parent), dtype).reshape(tensor.dims)

    def element_types(self) -> dict[str, int]:
        """The type of each tensor of the main graph, as far as it can be inferred."""
        inferred = onnx.shape_inference.infer_shapes(self.model).graph
        values = (*inferred.value_info, *inferred.input, *inferred.output)
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        return types | {tensor.name: tensor.data_type for tensor in self.body.initializer}

    def write_beside_spool(self) -> Path:
        """A file that a runtime or a parser can open, for as long as the spool lasts."""
        path = self.spool.path.with_name(f"graph{next(_serial_numbers)}.onnx")
        with naming_write_errors(path):
            path.write_bytes(self.model.SerializeToString())
        return path

    def open(self) -> OnnxRuntime:
        return OnnxRuntime(self.write_beside_spool(), _FAITHFUL)


def point_to_file(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    for field in ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "external_data"):
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def external_length(tensor: TensorProto) -> int:
    """The bytes that a tensor keeps outside the graph."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return 0
    stated = next((entry.value for entry in tensor.external_data if entry.key == "length"), None)
    return int(stated or np.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def read_external_data(tensor: TensorProto, folder: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / entries["location"]).open("rb") as file:
        file.seek(int(entries.get("offset") or 0))
        return file.read(external_length(tensor))


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def copy_node(node: NodeProto, inputs: Iterable[str], outputs: Iterable[str]) -> NodeProto:
    return NodeProto(
        op_type=node.op_type, name=node.name, domain=node.domain, attribute=node.attribute, input=inputs, output=outputs
    )


def make_node(op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op_type, inputs, [output], name=f"{output}/{op_type}", **attributes)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH)


def nested_graphs(body: GraphProto) -> Iterator[GraphProto]:
    """The graph, and every branch and loop body within it."""
    yield body
    for node in body.node:
        for inner in subgraphs(node):
            yield from nested_graphs(inner)


def stored_tensors(body: GraphProto) -> Iterator[TensorProto]:
    for graph in nested_graphs(body):
        yield from graph.initializer
        yield from (each.t for node in graph.node for each in node.attribute if each.HasField("t"))


def used_names(node: NodeProto) -> Iterator[str]:
    """A node's inputs, with those that its branches take from the scope around them."""
    yield from filter(None, node.input)
    for inner in subgraphs(node):
        yield from (name for each in inner.node for name in used_names(each))
        yield from (output.name for output in inner.output)

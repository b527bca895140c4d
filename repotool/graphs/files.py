"""Loading a user's ONNX file into a plain form that is easy to rewrite, and saving the result."""

from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from repotool.errors import RepotoolError
from repotool.files import changing_files
from repotool.graphs.graph import (
    ONNX_DOMAINS,
    SMALL_TENSOR_BYTES,
    Graph,
    attribute,
    external_length,
    point_to_file,
    read_external_data,
    stored_tensors,
    used_names,
)
from repotool.graphs.spool import Spool

LARGEST_SINGLE_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph.


def load_graph(path: Path, scratch: Path) -> Graph:
    """One function-free graph in running order, whose constants are all initializers, and no input is one."""
    source = Graph(onnx.load_model_from_string(path.read_bytes()), Spool(scratch / "weights.bin"))
    for tensor in stored_tensors(source.body):
        _move_to_spool(source, tensor, path.parent)
    # Only a copy lets go of the memory that protobuf parsed the weights into.
    graph = Graph(onnx.load_model_from_string(source.model.SerializeToString()), source.spool)
    if graph.model.functions:
        graph.model = onnx.inliner.inline_local_functions(graph.model, convert_version=True)
    return _tidied(graph)


def upgrade_opset(graph: Graph, opset: int, source: Path) -> Graph:
    if graph.opset >= opset:
        return graph
    try:
        model = onnx.version_converter.convert_version(graph.model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise RepotoolError(
            f"{source} has opset {graph.opset}, and could not be upgraded to the {opset} that is needed: {error}",
            f"Export it again with opset {opset} or later.",
        ) from error
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return _tidied(Graph(model, graph.spool))


def needs_data_file(graph: Graph) -> bool:
    return stored_size(graph) > LARGEST_SINGLE_FILE


def stored_size(graph: Graph) -> int:
    return graph.model.ByteSize() + sum(map(external_length, stored_tensors(graph.body)))


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save_graph(graph: Graph, path: Path) -> None:
    """Write one file, or for a model over 2 GB, its weights beside it too."""
    result, folder = graph.copy(), graph.spool.path.parent
    spooled = [tensor for tensor in stored_tensors(result.body) if tensor.data_location == TensorProto.EXTERNAL]
    with changing_files() as change:
        if not needs_data_file(graph):
            for tensor in spooled:
                _embed(tensor, read_external_data(tensor, folder))
        else:
            with change.staging(data_path(path)) as staged:
                weights = Spool(staged)
                for tensor in spooled:
                    data = read_external_data(tensor, folder)
                    point_to_file(tensor, data_path(path).name, weights.append(data), len(data))
        change.write(path, result.model.SerializeToString())


def _embed(tensor: TensorProto, data: bytes) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = data


def _move_to_spool(graph: Graph, tensor: TensorProto, folder: Path) -> None:
    if tensor.data_location == TensorProto.EXTERNAL:
        data = read_external_data(tensor, folder)
        if len(data) < SMALL_TENSOR_BYTES:
            _embed(tensor, data)
    else:
        data = numpy_helper.to_array(tensor).tobytes() if tensor.float_data else tensor.raw_data
    if len(data) >= SMALL_TENSOR_BYTES:
        graph.spool_data(tensor, data)


def _tidied(graph: Graph) -> Graph:
    outputs = {output.name for output in graph.body.output}
    nodes, lifted = [], []
    for node in graph.body.node:
        tensor = _constant_value(node) if node.output[0] not in outputs else None
        if tensor is None:
            nodes.append(node)
        else:
            tensor.name = node.output[0]
            lifted.append(tensor)
    initialized = {tensor.name for tensor in graph.body.initializer}
    inputs = [value for value in graph.body.input if value.name not in initialized]
    result = graph.rewritten(_in_running_order(nodes), lifted)
    del result.body.input[:]
    result.body.input.extend(inputs)
    result.model.ir_version = max(result.model.ir_version, 4)  # Before it, every initializer had to be an input.
    return result


def _constant_value(node: onnx.NodeProto) -> TensorProto | None:
    if node.op_type != "Constant" or node.domain not in ONNX_DOMAINS:
        return None
    kind = node.attribute[0].name
    if kind in ("value_float", "value_floats"):
        return numpy_helper.from_array(np.array(attribute(node, kind), np.float32))
    return node.attribute[0].t if kind == "value" else None


def _in_running_order(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Nearly every file is in order already, and then this takes one pass."""
    pending = {name for node in nodes for name in node.output}
    ordered = []
    while nodes:
        waiting = []
        for node in nodes:
            if pending.isdisjoint(used_names(node)):
                ordered.append(node)
                pending.difference_update(node.output)
            else:
                waiting.append(node)
        if len(waiting) == len(nodes):
            raise RepotoolError(f"The graph has a cycle, at node {waiting[0].name!r}.", "Export the model again.")
        nodes = waiting
    return ordered

"""Which inputs of an ONNX model are looked up in a table, so that made-up values can stay inside it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from repotool.formats.onnx_graph import GraphNode, WeightlessGraph
from repotool.formats.onnx_session import open_session
from repotool.formats.reading import read_declared_signature
from repotool.formats.signature import ModelFormat
from repotool.tensors.spec import Shape

# Operators whose outputs hold only values of some of their operands, and which operands those are.
_CARRIERS = {
    **dict.fromkeys(
        ["Cast", "CastLike", "Compress", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"],
        slice(1),
    ),
    **dict.fromkeys(["Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"], slice(1)),
    **dict.fromkeys(["Abs", "Relu"], slice(1)),
    **dict.fromkeys(["Concat", "Max"], slice(None)),
    "Where": slice(1, None),
}
# What stands between a stored table and its lookup. A session reports no shapes from inside a subgraph.
_SHAPE_KEEPERS = ("Cast", "DequantizeLinear", "Identity")
# ONNX Runtime's fused BERT embedding: the operands that hold ids, and the table of each.
_FUSED_LOOKUPS = {"EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}, "QEmbedLayerNormalization": {0: 2, 1: 4}}
_AXIS_ATTRIBUTES = {"Gather": "axis", "GatherElements": "axis", "GatherBlockQuantized": "gather_axis"}


def index_limits(path: Path) -> dict[str, int]:
    """For each input that reaches a lookup, an exclusive upper bound on its values. No weight is loaded."""
    signature = read_declared_signature(path, ModelFormat.ONNX)
    graph = WeightlessGraph(signature.path)
    shapes = graph.stored_shapes | _computed_tables(graph, {tensor.name for tensor in signature.inputs})
    shapes |= {tensor.name: tensor.shape for tensor in signature.required_inputs if tensor.shape}
    # For each tensor: the inputs whose values it carries, and the most that has been added to them on the way.
    origins = {tensor.name: {tensor.name: 0} for tensor in signature.required_inputs}
    limits: dict[str, int] = {}
    for node in graph.all_nodes():
        if node.op_type in _SHAPE_KEEPERS and node.inputs and node.outputs and node.inputs[0] in shapes:
            shapes.setdefault(node.outputs[0], shapes[node.inputs[0]])
        for indices, size in _lookups(node, shapes, graph):
            for name, offset in origins.get(indices, {}).items():
                if size > max(offset, 0):
                    limits[name] = min(size - offset, limits.get(name, size - offset))
        if carried := _carried(node, origins, graph):
            origins.update(dict.fromkeys(node.outputs, carried))
    return limits


def _computed_tables(graph: WeightlessGraph, inputs: set[str]) -> dict[str, Shape]:
    """The shapes of the tables that are worked out, and not stored."""
    lookups = (node for node in graph.nodes if node.op_type in _AXIS_ATTRIBUTES and node.inputs[1:])
    tables = {node.inputs[0] for node in lookups if node.inputs[1] not in graph.stored_shapes}
    if not (computed := tables - inputs - graph.stored_shapes.keys()):
        return {}
    outputs = open_session(graph.encode(more_outputs=sorted(computed))).outputs
    return {name: tensor.shape for name, tensor in outputs.items() if tensor.shape}


def _lookups(node: GraphNode, shapes: Mapping[str, Shape], graph: WeightlessGraph) -> Iterator[tuple[str, int]]:
    """The operands that the node uses as indices, each with the size of its table."""
    operands = dict(enumerate(node.inputs))
    if node.op_type in _AXIS_ATTRIBUTES:
        table = shapes.get(operands.get(0, ""), ())
        axis = node.attribute(_AXIS_ATTRIBUTES[node.op_type], 0)
        if -len(table) <= axis < len(table):
            yield operands.get(1, ""), table[axis]
    elif node.op_type == "OneHot" and (depth := graph.integer_values(operands.get(1, ""))):
        yield operands[0], depth[0]
    for ids_position, table_position in _FUSED_LOOKUPS.get(node.op_type, {}).items():
        if table := shapes.get(operands.get(table_position, ""), ()):
            yield operands.get(ids_position, ""), table[0]


def _carried(node: GraphNode, origins: Mapping[str, dict[str, int]], graph: WeightlessGraph) -> dict[str, int]:
    if node.op_type == "Add" and len(node.inputs) == 2:  # Several tables in one, each id with its offset.
        for ids, other in (node.inputs[:], node.inputs[::-1]):
            if ids in origins and (offsets := graph.integer_values(other)):
                return {name: offset + max(offsets) for name, offset in origins[ids].items()}
    carried: dict[str, int] = {}
    for operand in node.inputs[_CARRIERS.get(node.op_type, slice(0))]:
        for name, offset in origins.get(operand, {}).items():
            carried[name] = max(offset, carried.get(name, offset))
    return carried

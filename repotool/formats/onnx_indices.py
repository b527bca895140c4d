"""Which inputs of an ONNX model are looked up in a table, so that made-up values can stay inside it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx

from repotool.formats.onnx_graph import (
    all_nodes,
    constants,
    integer_attribute,
    integer_values,
    load_skeleton,
)
from repotool.formats.onnx_shapes import GraphShapes
from repotool.formats.reading import read_signature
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
# What stands between a stored table and its lookup. Inference doesn't reach those in subgraphs or other domains.
_SHAPE_KEEPERS = ("Cast", "DequantizeLinear", "Identity")
# ONNX Runtime's fused BERT embedding: the operands that hold ids, and the table of each.
_FUSED_LOOKUPS = {"EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}, "QEmbedLayerNormalization": {0: 2, 1: 4}}
_AXIS_ATTRIBUTES = {"Gather": "axis", "GatherElements": "axis", "GatherBlockQuantized": "gather_axis"}


def index_limits(path: Path) -> dict[str, int]:
    """For each input that reaches a lookup, an exclusive upper bound on its values. No weight is loaded."""
    signature = read_signature(path, ModelFormat.ONNX)
    model = load_skeleton(signature.path)
    tensors, inferred = constants(model.graph), GraphShapes(model)
    shapes = {name: tuple(tensor.dims) for name, tensor in tensors.items()}
    shapes |= {name: shape for name in inferred.types if (shape := inferred.shape(name)) is not None}
    # For each tensor: the inputs whose values it carries, and the most that has been added to them on the way.
    origins = {tensor.name: {tensor.name: 0} for tensor in signature.required_inputs}
    limits: dict[str, int] = {}
    for node in all_nodes(model.graph):
        if node.op_type in _SHAPE_KEEPERS and node.input and node.output and node.input[0] in shapes:
            shapes.setdefault(node.output[0], shapes[node.input[0]])
        for indices, size in _lookups(node, shapes, tensors):
            for name, offset in origins.get(indices, {}).items():
                if size > max(offset, 0):
                    limits[name] = min(size - offset, limits.get(name, size - offset))
        if carried := _carried(node, origins, tensors):
            origins.update(dict.fromkeys(node.output, carried))
    return limits


def _lookups(
    node: onnx.NodeProto, shapes: Mapping[str, Shape], tensors: Mapping[str, onnx.TensorProto]
) -> Iterator[tuple[str, int]]:
    """The operands that the node uses as indices, each with the size of its table."""
    operands = dict(enumerate(node.input))
    if node.op_type in _AXIS_ATTRIBUTES:
        table = shapes.get(operands.get(0, ""), ())
        axis = integer_attribute(node, _AXIS_ATTRIBUTES[node.op_type], 0)
        if -len(table) <= axis < len(table):
            yield operands.get(1, ""), table[axis]
    elif node.op_type == "OneHot" and (depth := integer_values(tensors.get(operands.get(1, "")))):
        yield operands[0], depth[0]
    for ids_position, table_position in _FUSED_LOOKUPS.get(node.op_type, {}).items():
        if table := shapes.get(operands.get(table_position, ""), ()):
            yield operands.get(ids_position, ""), table[0]


def _carried(
    node: onnx.NodeProto, origins: Mapping[str, dict[str, int]], tensors: Mapping[str, onnx.TensorProto]
) -> dict[str, int]:
    if node.op_type == "Add" and len(node.input) == 2:  # Several tables in one, each id with its offset.
        for ids, other in (node.input[:], node.input[::-1]):
            if ids in origins and (offsets := integer_values(tensors.get(other))):
                return {name: offset + max(offsets) for name, offset in origins[ids].items()}
    carried: dict[str, int] = {}
    for operand in node.input[_CARRIERS.get(node.op_type, slice(0))]:
        for name, offset in origins.get(operand, {}).items():
            carried[name] = max(offset, carried.get(name, offset))
    return carried

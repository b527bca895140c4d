"""The shapes in an ONNX graph, worked out node by node as ONNX Runtime does.

`onnx.shape_inference` alone loses the trail where a graph computes a shape, as exported reshapes and pads do. ONNX
Runtime folds those constants first; so does this, for small tensors and plain arithmetic only.
"""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from repotool.formats.onnx_graph import all_graphs, read_skeleton, shape_of
from repotool.formats.onnx_wire import EXTERNAL, read_value_info
from repotool.formats.protobuf_wire import ByteRange
from repotool.formats.signature import ModelTensor, Signature
from repotool.tensors.spec import VARIABLE, Shape

_LARGEST_FOLDED = 256
# How the C++ side, and numpy, report a node that makes no sense.
_NODE_ERRORS = (
    onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError,
    ArithmeticError, LookupError, MemoryError, RuntimeError, TypeError, ValueError,
)  # fmt: skip


def _slice(_: object, data: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * data.ndim
    for position, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[position], ends[position], 1 if steps is None else steps[position])
    return data[tuple(index)]


# From the attributes and operands to the values. Inference has already given the result its type and shape.
_FOLDS: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(["Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"], lambda _, data, *__: data),
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": lambda _, a, b: a / b,
    "Mod": lambda given, a, b: np.fmod(a, b) if given.get("fmod") else a % b,
    "Neg": lambda _, a: -a,
    "Floor": lambda _, a: np.floor(a),
    "Ceil": lambda _, a: np.ceil(a),
    "Equal": lambda _, a, b: a == b,
    "Where": lambda _, *operands: np.where(*operands),
    "Concat": lambda given, *parts: np.concatenate(parts, given["axis"]),
    "Gather": lambda given, data, indices: np.take(data, indices, given.get("axis", 0)),
    "Transpose": lambda given, data: np.transpose(data, given.get("perm")),
    "ConstantOfShape": lambda given, shape: np.full(shape, numpy_helper.to_array(given["value"]).item()),
    "Slice": _slice,
}


class GraphShapes:
    """With `input_shapes`, those replace the inputs' own, and the sizes that the file declares are ignored."""

    def __init__(self, model: onnx.ModelProto, input_shapes: Mapping[str, Shape] | None = None) -> None:
        graph = model.graph
        self.is_consistent = True  # False: some node can't take the shapes that reach it.
        self.types = {value.name: value.type for value in graph.input}
        self._model = model
        self._opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}
        self._declared = (
            {} if input_shapes else {value.name: value.type for value in (*graph.value_info, *graph.output)}
        )
        self._values: dict[str, onnx.TensorProto] = {}
        for name, shape in (input_shapes or {}).items():
            if name in self.types:
                self.types[name] = helper.make_tensor_type_proto(self.types[name].tensor_type.elem_type, shape)
        for tensor in graph.initializer:
            self._add_constant(tensor.name, tensor)
        for node in graph.node:
            self._visit(node)

    def shape(self, name: str) -> Shape | None:
        return shape_of(self.types[name]) if name in self.types else None

    def _add_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if tensor.data_location != EXTERNAL:
            self._values[name] = tensor

    def _visit(self, node: onnx.NodeProto) -> None:
        if (
            node.op_type == "Constant"
            and len(node.output) == len(node.attribute) == 1
            and node.attribute[0].HasField("t")
        ):
            self._add_constant(node.output[0], node.attribute[0].t)
            return
        inferred = self._infer(node)
        for name in node.output:
            if found := _merged(self._declared.get(name), inferred.get(name)):
                self.types[name] = found
        shape = shape_of(inferred[node.output[0]]) if node.output and node.output[0] in inferred else None
        if shape is None or VARIABLE in shape:
            return
        if node.op_type == "Reshape" and (source := self.shape(node.input[0])) and VARIABLE not in source:
            self.is_consistent &= math.prod(source) == math.prod(shape)  # Inference doesn't count the elements.
        if math.prod(shape) <= _LARGEST_FOLDED:
            try:
                self._fold(node, shape)
            except _NODE_ERRORS:
                return  # It stays unfolded, and what follows from it stays unknown.

    def _infer(self, node: onnx.NodeProto) -> Mapping[str, onnx.TypeProto]:
        operands = [name for name in node.input if name]
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
            types = {name: self.types[name] for name in operands}
        except _NODE_ERRORS:
            return {}  # An operator of ONNX Runtime's own, or one that follows it.
        subgraphs = [
            part for attribute in node.attribute if attribute.HasField("g") for part in all_graphs(attribute.g)
        ]
        borrowed = (name for part in subgraphs for inner in part.node for name in inner.input if name in self.types)
        types |= {name: self.types[name] for name in borrowed}
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types, self._values, None, list(self._model.opset_import), self._model.ir_version
            )
        except _NODE_ERRORS:
            self.is_consistent = False
            return {}

    def _fold(self, node: onnx.NodeProto, shape: Shape) -> None:
        if node.op_type == "Shape":
            sizes = self.shape(node.input[0])
            if sizes is None or VARIABLE in sizes:
                return
            given = _attributes(node)
            result = sizes[given.get("start") : given.get("end")]
        elif node.op_type == "Constant":
            (result,) = _attributes(node).values()
        elif node.op_type in _FOLDS and all(name in self._values for name in node.input):
            operands: Sequence[Any] = [numpy_helper.to_array(self._values[name]) for name in node.input]
            with np.errstate(all="raise"):
                result = _FOLDS[node.op_type](_attributes(node), *operands)
        else:
            return
        dtype = helper.tensor_dtype_to_np_dtype(self.types[node.output[0]].tensor_type.elem_type)
        with np.errstate(all="raise"):
            array = np.asarray(result).astype(dtype).reshape(shape)
        self._values[node.output[0]] = numpy_helper.from_array(array, node.output[0])


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _merged(declared: onnx.TypeProto | None, inferred: onnx.TypeProto | None) -> onnx.TypeProto | None:
    """What the file declares, with each variable size that inference could fix, fixed."""
    if declared is None or inferred is None or inferred.WhichOneof("value") is None:
        return declared or (inferred if inferred and inferred.WhichOneof("value") else None)
    old, new = shape_of(declared), shape_of(inferred)
    if old is None:
        return inferred
    merged = onnx.TypeProto()
    merged.CopyFrom(declared)
    if new is not None and len(new) == len(old):
        for axis, old_size, new_size in zip(merged.tensor_type.shape.dim, old, new, strict=True):
            if old_size == VARIABLE and new_size != VARIABLE:
                axis.dim_value = new_size
    return merged


def with_inferred_outputs(signature: Signature, file: BinaryIO) -> Signature:
    """The signature as ONNX Runtime reports it."""
    types = GraphShapes(read_skeleton(file)).types

    def refined(tensor: ModelTensor) -> ModelTensor:
        if tensor.unsupported or tensor.name not in types:
            return tensor
        encoded = onnx.ValueInfoProto(type=types[tensor.name]).SerializeToString()
        found = read_value_info(ByteRange(io.BytesIO(encoded), 0, len(encoded)))
        return replace(found, name=tensor.name, datatype=tensor.datatype or found.datatype)

    return replace(signature, outputs=tuple(map(refined, signature.outputs)))

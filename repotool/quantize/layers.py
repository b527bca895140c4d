"""The layers that hold a graph's weights, each seen as a matrix product."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper

from repotool.graphs.graph import ONNX_DOMAINS, Graph, attribute, nested_graphs, used_names
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array

_WEIGHTED_OPS = ("MatMul", "Gemm", "Conv")
_VIEW_OPS = ("Identity", "Transpose", "Cast")  # Exporters leave these between a large weight and its layer.


@dataclass(frozen=True)
class Constant:
    """An initializer, seen through the nodes that only rearrange it."""

    tensor: TensorProto
    views: tuple[NodeProto, ...] = ()

    @property
    def shape(self) -> Shape:
        return self._viewed(np.broadcast_to(0, self.tensor.dims)).shape

    @property
    def element_type(self) -> int:
        casts = [attribute(view, "to") for view in self.views if view.op_type == "Cast"]
        return int(casts[-1] if casts else self.tensor.data_type)

    def load(self, graph: Graph) -> Array:
        dtype = helper.tensor_dtype_to_np_dtype(self.element_type)
        return self._viewed(graph.array(self.tensor)).astype(dtype, copy=False)

    def _viewed(self, array: Array) -> Array:
        for view in self.views:
            if view.op_type == "Transpose":
                array = array.transpose(attribute(view, "perm"))
        return array


@dataclass(frozen=True, eq=False)
class Layer:
    node: NodeProto
    weight: Constant
    bias: Constant | None = None  # Only one that holds a value for each output channel.
    bias_node: NodeProto | None = None  # The Add that applies a MatMul's bias.
    obstacle: str = ""  # Why it can't be quantized.

    @property
    def name(self) -> str:
        return self.node.name or self.node.output[0]

    @property
    def activation(self) -> str:
        return self.node.input[0]

    @property
    def weight_count(self) -> int:
        return math.prod(self.weight.tensor.dims)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def output_axis(self) -> int:
        """The axis of the weight along which the output channels lie."""
        return 0 if self.is_convolution or attribute(self.node, "transB", 0) else 1

    @property
    def depth(self) -> int:
        """How many inputs each output channel sums."""
        return self.weight_count // self.weight.shape[self.output_axis]

    def matrix(self, graph: Graph) -> Array:
        """The weight as [groups, depth, output channels of a group]."""
        weight = self.weight.load(graph)
        if self.output_axis == 1:
            return weight[np.newaxis]
        return weight.reshape(self.groups, -1, self.depth).transpose(0, 2, 1)

    def as_weight(self, matrix: Array) -> Array:
        """The inverse of `matrix`."""
        return matrix[0] if self.output_axis == 1 else matrix.transpose(0, 2, 1).reshape(self.weight.shape)


def find_layers(graph: Graph) -> list[Layer]:
    """Every MatMul, Gemm and Conv that has a constant operand, those that can't be quantized too."""
    constants = _find_constants(graph)
    consumers: dict[str, list[NodeProto | None]] = defaultdict(list, {out.name: [None] for out in graph.body.output})
    for node in graph.body.node:
        for name in used_names(node):
            consumers[name].append(node)
    layers = []
    for depth, body in enumerate(nested_graphs(graph.body)):
        for node in body.node:
            operands = [constants[name] for name in node.input[:2] if name in constants]
            if node.op_type not in _WEIGHTED_OPS or node.domain not in ONNX_DOMAINS or len(operands) != 1:
                continue
            obstacle = "inside a branch or a loop" if depth else _obstacle(node, constants)
            bias = (None, None) if obstacle else _find_bias(node, constants, consumers[node.output[0]])
            layers.append(Layer(node, operands[0], *bias, obstacle))
    return layers


def _find_constants(graph: Graph) -> dict[str, Constant]:
    constants: dict[str, Constant] = {}
    for body in nested_graphs(graph.body):
        constants |= {tensor.name: Constant(tensor) for tensor in body.initializer}
        for node in body.node:
            if node.op_type in _VIEW_OPS and (source := constants.get(node.input[0])):
                constants[node.output[0]] = Constant(source.tensor, (*source.views, node))
    return constants


def _obstacle(node: NodeProto, constants: dict[str, Constant]) -> str:
    weight = constants.get(node.input[1])
    if weight is None:
        return "its weight is the first operand"
    if weight.element_type != TensorProto.FLOAT:
        return f"its weight is {TensorProto.DataType.Name(weight.element_type)}"
    if 0 in weight.shape or (node.op_type == "MatMul" and len(weight.shape) != 2):
        return "its weight is not a matrix"
    if attribute(node, "transA", 0) or attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1:
        return "it sets transA, alpha or beta"
    return ""


def _find_bias(
    node: NodeProto, constants: dict[str, Constant], consumers: list[NodeProto | None]
) -> tuple[Constant | None, NodeProto | None]:
    adder = consumers[0] if node.op_type == "MatMul" and len(consumers) == 1 else None
    names = adder.input if adder is not None and adder.op_type == "Add" else node.input[2:]
    channels = constants[node.input[1]].shape[Layer(node, constants[node.input[1]]).output_axis]
    bias = next((constants[name] for name in names if name in constants), None)
    return (bias, adder) if bias is not None and bias.shape == (channels,) else (None, None)

"""Adding nodes to a graph, and changing what its inputs and outputs are called."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from repotool.graphs.graph import Graph, make_node, nested_graphs


class NewNodes:
    """Every name that it makes begins with `prefix`."""

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._graph, self._prefix = graph, prefix
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []

    def add(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{self._prefix}/{op_type}_{len(self.nodes)}"
        self.nodes.append(make_node(op_type, inputs, output, **attributes))
        return output

    def constant(self, value: object, element_type: int = TensorProto.INT64) -> str:
        name = f"{self._prefix}/constant_{len(self.tensors)}"
        self.tensors.append(self._graph.tensor(name, np.array(value, helper.tensor_dtype_to_np_dtype(element_type))))
        return name


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """A copy in which the nodes call these tensors otherwise. The graph's own inputs and outputs stay as they are."""
    result = graph.copy()
    for body in nested_graphs(result.body):
        for node in body.node:
            for side in (node.input, node.output):
                side[:] = [names.get(name, name) for name in side]
    return result


def replace_all(repeated: Any, wanted: Iterable[Any]) -> None:
    """The items of a protobuf list, such as a graph's inputs."""
    del repeated[:]
    repeated.extend(wanted)


def sizes_of(value: ValueInfoProto) -> list[int | str]:
    """A number for each fixed axis, and for each other its name, which may be empty."""
    return [axis.dim_value if axis.dim_value > 0 else axis.dim_param for axis in value.type.tensor_type.shape.dim]


def with_sizes(value: ValueInfoProto, sizes: Sequence[int | str]) -> ValueInfoProto:
    return helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, [each or None for each in sizes])

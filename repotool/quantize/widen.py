"""Turning a graph's FP16 and BF16 into FP32: to quantize a 16-bit model, and to run one truthfully on a CPU.

ONNX Runtime's CPU provider has almost no BF16, and computes most FP16 in FP32, which hides overflow.
"""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from repotool.graphs.graph import Graph, attribute, copy_node, nested_graphs, stored_tensors

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# They make no new value, so their results need no rounding.
_EXACT = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Concat", "Slice", "Split", "Gather", "Expand", "Relu"}


class Widener:
    """Widens variants of one graph. Each weight is widened once."""

    def __init__(self) -> None:
        self._widened: dict[bytes, TensorProto] = {}

    def widen(self, graph: Graph, *, rounding: bool) -> Graph:
        """Inputs and outputs keep their types. With `rounding`, each result is rounded to the type that it had."""
        types = graph.element_types()
        result = graph.copy()
        self._widen_in_place(result)
        inputs = {value.name for value in graph.body.input if types[value.name] in HALVES}
        outputs = {value.name for value in graph.body.output if types[value.name] in HALVES}
        tag = "emulated" if rounding else "wide"  # A graph may come through here twice.
        wide = {name: f"{name}/{tag}" for name in inputs | outputs}
        for body in nested_graphs(result.body):
            for node in body.node:
                node.input[:] = [wide.get(name, name) for name in node.input]
        nodes = [_cast(name, wide[name], TensorProto.FLOAT) for name in sorted(inputs)]
        for node in result.body.node:
            rounds = rounding and node.op_type not in _EXACT
            rounded = [name for name in node.output if rounds and types.get(name) in HALVES]
            names = [f"{name}/exact" if name in rounded else wide.get(name, name) for name in node.output]
            nodes.append(copy_node(node, node.input, names))
            for name in rounded:
                nodes.append(_cast(f"{name}/exact", f"{name}/rounded", types[name]))
                nodes.append(_cast(f"{name}/rounded", wide.get(name, name), TensorProto.FLOAT))
            nodes += [_cast(wide[name], name, types[name]) for name in node.output if name in outputs]
        return result.rewritten(nodes)

    def _widen_in_place(self, graph: Graph) -> None:
        for tensor in stored_tensors(graph.body):
            if tensor.data_type in HALVES:
                key = tensor.SerializeToString()
                if key not in self._widened:
                    self._widened[key] = graph.tensor(tensor.name, graph.array(tensor).astype(np.float32))
                tensor.CopyFrom(self._widened[key])
        for depth, body in enumerate(nested_graphs(graph.body)):
            for value in (*body.input, *body.output, *body.value_info) if depth else ():
                if value.type.tensor_type.elem_type in HALVES:
                    value.type.tensor_type.elem_type = TensorProto.FLOAT
            for node in body.node:
                for each in node.attribute:
                    if each.name in ("to", "dtype", "output_dtype") and attribute(node, each.name) in HALVES:
                        each.i = TensorProto.FLOAT


def _cast(source: str, target: str, element_type: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], name=f"{source}/as/{target}", to=element_type)

"""FP8 rounding as plain arithmetic, for the many trials of the search.

ONNX Runtime's CPU provider converts FP8 one value at a time, which takes longer than the layers do. These nodes give
the same values, but within a millionth of a tie. The gate's own run uses the real nodes.
"""

import numpy as np
from onnx import NodeProto

from repotool.graphs.graph import Graph, make_node

_CONSTANTS = {"fp8/lowest": -448, "fp8/highest": 448, "fp8/floor": 1.5 * 2**-6, "fp8/lift": 2**20}


def with_fast_fp8(graph: Graph) -> Graph:
    """For a graph whose activations are all quantized to FP8."""
    quantizers = {node.output[0]: node for node in graph.body.node if node.op_type == "QuantizeLinear"}
    nodes = []
    for node in graph.body.node:
        quantizer = quantizers.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        nodes += [node] if quantizer is None else _round(quantizer.input[0], quantizer.input[1], node.output[0])
    return graph.rewritten(nodes, [graph.tensor(name, np.array(value, "f")) for name, value in _CONSTANTS.items()])


def _round(value: str, scale: str, output: str) -> list[NodeProto]:
    """As `Grid.nearest` does: adding a far larger number pushes out all but three bits of the fraction."""
    steps = ("scaled", "clipped", "size", "floored", "large", "sum", "rounded")
    scaled, clipped, size, floored, large, total, rounded = (f"{output}/{step}" for step in steps)
    return [
        make_node("Div", [value, scale], scaled),
        make_node("Clip", [scaled, "fp8/lowest", "fp8/highest"], clipped),
        make_node("Abs", [clipped], size),
        make_node("Clip", [size, "fp8/floor"], floored),
        make_node("Mul", [floored, "fp8/lift"], large),
        make_node("Add", [clipped, large], total),
        make_node("Sub", [total, large], rounded),
        make_node("Mul", [rounded, scale], output),
    ]

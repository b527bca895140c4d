"""Converting a graph to FP16 or BF16, while whatever needs range or resolution stays in FP32.

A tensor's own name always means its FP32 form, so inputs, outputs and what branches capture need no renaming.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from repotool.graphs.graph import (
    ONNX_DOMAINS,
    Graph,
    attribute,
    copy_node,
    external_length,
    make_node,
    subgraphs,
    used_names,
)
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.samples import SampleBatch
from repotool.tensors.wire import Array

FLOAT = TensorProto.FLOAT


@dataclass(frozen=True)
class HalfType:
    element_type: int
    schema_name: str
    opset: int  # The first in which the common operators take it.
    smallest: float  # Of those that have every bit of precision.
    largest: float
    mask: float  # Stands in for "minus infinity" in a mask: it has the same effect, and sums of it stay finite.

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.element_type))


HALF_TYPES = {
    Precision.FP16: HalfType(TensorProto.FLOAT16, "tensor(float16)", 17, 2.0**-14, 65504, -1e4),
    Precision.BF16: HalfType(TensorProto.BFLOAT16, "tensor(bfloat16)", 22, 2.0**-126, 3.38e38, -1e30),
}

_HEADROOM = 2  # For values larger than any in the samples.
# Sums and powers overflow; counts and positions need more than eleven bits.
_NEEDS_FP32 = {
    "ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSumSquare", "ReduceLogSum",
    "ReduceLogSumExp", "CumSum", "Pow", "Exp", "Log", "Reciprocal", "Sqrt", "Sin", "Cos", "Range", "Floor", "Ceil",
    "Round", "LpNormalization", "NonMaxSuppression", "RoiAlign", "GridSample",
}  # fmt: skip
# These work in the type that they are given: an FP32 statistic passes through them until it meets the main stream.
_FOLLOWERS = {
    "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Clip", "Max", "Min", "Where", "Expand", "Reshape", "Unsqueeze",
    "Squeeze", "Concat", "Slice", "Transpose", "Identity", "Tile", "Equal", "Less", "Greater", "MatMul",
}  # fmt: skip
_MASKING = {"Add", "Mul", "Where", "Max", "Expand", "Trilu", "Slice", "Identity", "Cast", "ConstantOfShape"}


def soften_masks(graph: Graph, half: HalfType) -> Graph:
    """Replace the huge negative constants of attention masks, which would become -inf, and then NaN."""
    result = graph.copy()
    masking = {name for node in graph.body.node if node.op_type in _MASKING for name in node.input}
    fills = [node.attribute[0].t for node in result.body.node if node.op_type == "ConstantOfShape" and node.attribute]
    for tensor in (*(each for each in result.body.initializer if each.name in masking), *fills):
        if tensor.data_type != FLOAT:
            continue
        values = graph.array(tensor)
        is_huge = (values < -half.largest / _HEADROOM) & np.isfinite(values)
        # A mask holds one such value, and zeros. One of moderate size may be a real factor, such as -1e5.
        if is_huge.any() and values[is_huge].max() <= -1e9 and not values[~is_huge].any():
            tensor.CopyFrom(graph.tensor(tensor.name, np.where(is_huge, np.float32(half.mask), values)))
    return result


def find_overflows(graph: Graph, half: HalfType, batches: Sequence[SampleBatch], progress: Progress) -> set[str]:
    """The tensors that come near the type's largest value on these samples."""
    types = graph.element_types()
    names = [value.name for value in graph.body.input] + [name for node in graph.body.node for name in node.output]
    names = [name for name in names if types.get(name) == FLOAT]
    if half.largest > 1e38 or not names:
        return set()
    probes = []
    for name in names:  # Reduced inside the graph, so that no activation is kept. Masks may hold a true -inf.
        probes += [
            make_node("Abs", [name], f"{name}/size"),
            make_node("Less", [f"{name}/size", "probe/infinity"], f"{name}/is_finite"),
            make_node("Where", [f"{name}/is_finite", f"{name}/size", "probe/zero"], f"{name}/finite_size"),
            make_node("ReduceMax", [f"{name}/finite_size"], f"{name}/peak", keepdims=0),
        ]
    peaks = [f"{name}/peak" for name in names]
    constants = [graph.tensor("probe/infinity", np.array(np.inf, "f")), graph.tensor("probe/zero", np.array(0, "f"))]
    overflows = set()
    with graph.exposing(peaks).rewritten([*graph.body.node, *probes], constants).open() as runtime:
        for batch in progress.track(batches, "Measuring ranges"):
            found = runtime.run(batch.load(), peaks)
            overflows |= {name for name in names if found[f"{name}/peak"] > half.largest / _HEADROOM}
    return overflows


class HalfConverter:
    """Converts variants of one graph. Each weight is converted once."""

    def __init__(self, half: HalfType, overflows: Collection[str]) -> None:
        self._half = half
        self._overflows = overflows
        self._constants: dict[str, TensorProto | None] = {}

    def convert(self, graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, set[str]]:
        """The converted graph, and the first outputs of the nodes that were converted. `keep` names others' so."""
        types = graph.element_types()
        initializers = {tensor.name: tensor for tensor in graph.body.initializer}
        converted = self._choose_nodes(graph, types, initializers, keep)
        nodes: list[NodeProto] = []
        tensors: list[TensorProto] = []
        has_half: set[str] = set()
        for node in graph.body.node:
            if node.output[0] not in converted:
                nodes.append(node)
                continue
            inputs = list(node.input)
            for index in self._flexible_inputs(node, graph.opset, types):
                name = inputs[index]
                inputs[index] = _half_name(name)
                if name not in has_half and name in initializers:
                    tensors += filter(None, [self._half_constant(graph, initializers[name])])
                elif name not in has_half:
                    nodes.append(make_node("Cast", [name], _half_name(name), to=self._half.element_type))
                has_half.add(name)
            floats = [name for name in node.output if types.get(name) == FLOAT]
            has_half.update(floats)
            outputs = [_half_name(name) if name in floats else name for name in node.output]
            nodes.append(copy_node(node, inputs, outputs))
            # Those that nothing reads are dropped.
            nodes += [make_node("Cast", [_half_name(name)], name, to=FLOAT) for name in floats]
        return graph.rewritten(nodes, tensors), converted

    def _choose_nodes(
        self, graph: Graph, types: Mapping[str, int], initializers: Mapping[str, TensorProto], keep: Collection[str]
    ) -> set[str]:
        statistics: set[str] = set()  # FP32 tensors that should stay so for as long as they can.
        converted = set()
        for node in graph.body.node:
            flexible = [node.input[index] for index in self._flexible_inputs(node, graph.opset, types)]
            computed = [name for name in flexible if name not in initializers]
            starts = node.op_type in _NEEDS_FP32 or (node.op_type == "Cast" and types.get(node.input[0]) != FLOAT)
            follows = node.op_type in _FOLLOWERS and statistics.issuperset(computed)
            if starts or (follows and not _has_weight(node, initializers)):
                statistics.update(node.output)
            elif (
                flexible
                and node.output[0] not in keep
                and not (node.op_type in ("Div", "Mul") and statistics.intersection(node.input))
                and not any(name in self._overflows for name in (*node.input, *node.output))
                and all(self._half_constant(graph, initializers[name]) for name in flexible if name in initializers)
            ):
                converted.add(node.output[0])
        return _keep_quantizers_with_layers(graph.body.node, converted)

    def _flexible_inputs(self, node: NodeProto, opset: int, types: Mapping[str, int]) -> list[int]:
        """The FP32 inputs that may become 16-bit, taking the FP32 outputs with them. Empty for a node that can't."""
        is_typed = all(types.get(name) for name in (*node.input, *node.output) if name)
        is_plain = node.domain in ONNX_DOMAINS and node.op_type != "Cast" and not any(subgraphs(node))
        if not is_typed or not is_plain or attribute(node, "dtype") or attribute(node, "output_dtype") == FLOAT:
            return []
        schema = onnx.defs.get_schema(node.op_type, opset)

        def floats(names: Sequence[str], formal: Sequence[onnx.defs.OpSchema.FormalParameter]) -> dict[int, bool]:
            indices = (index for index, name in enumerate(names) if types.get(name) == FLOAT)
            return {index: self._half.schema_name in formal[min(index, len(formal) - 1)].types for index in indices}

        outputs = floats(node.output, schema.outputs)
        if not all(outputs.values()) or (node.op_type == "LayerNormalization" and len(outputs) > 1):
            return []
        return [index for index, is_flexible in floats(node.input, schema.inputs).items() if is_flexible]

    def _half_constant(self, graph: Graph, tensor: TensorProto) -> TensorProto | None:
        """None if it doesn't fit: it is too large, or it is a lone epsilon that would vanish."""
        if tensor.name not in self._constants:
            values = graph.array(tensor)
            with np.errstate(over="ignore"):
                narrow: Array = values.astype(self._half.dtype)
            vanishes = values.size == 1 and 0 < abs(values.item()) < self._half.smallest and narrow != values
            fits = not vanishes and np.array_equal(np.isinf(narrow), np.isinf(values))
            self._constants[tensor.name] = graph.tensor(_half_name(tensor.name), narrow) if fits else None
        return self._constants[tensor.name]


def _has_weight(node: NodeProto, initializers: Mapping[str, TensorProto]) -> bool:
    """Such as a layer's matrix or a normalization's gain, which mark the main stream."""
    return any(external_length(initializers[name]) for name in node.input if name in initializers) or (
        node.op_type == "MatMul" and any(name in initializers for name in node.input)
    )


def _keep_quantizers_with_layers(nodes: Sequence[NodeProto], converted: set[str]) -> set[str]:
    """TensorRT fuses a layer with its Q/DQ nodes only if no cast stands between them."""
    quantizers = {node.output[0] for node in nodes if node.op_type in ("QuantizeLinear", "DequantizeLinear")}
    links = [(node.output[0], name) for node in nodes for name in used_names(node) if name in quantizers]
    while mixed := [link for link in links if (link[0] in converted) != (link[1] in converted)]:
        converted -= {name for link in mixed for name in link}
    return converted


def _half_name(name: str) -> str:
    return f"{name}/half"

"""Writing quantization into a graph, as the QuantizeLinear and DequantizeLinear nodes that TensorRT fuses.

Each layer is quantized once, into a patch. Graphs with any choice of layers are then cheap to put together.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto, TensorProto

from repotool.graphs.graph import Graph, copy_node, make_node
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.calibration import Observation
from repotool.quantize.layers import Layer
from repotool.quantize.options import QuantizeOptions
from repotool.quantize.rounding import GRIDS, error_feedback, round_weights
from repotool.quantize.scales import ActivationScale, scale_blocks, scale_convolution_input, scale_product_input
from repotool.tensors.wire import Array

# The fewest channels and the most values in a kernel, as NVIDIA's Model Optimizer has them.
_FP8_CHANNELS, _FP8_KERNEL = 16, 32


@dataclass
class Patch:
    """The nodes that take a layer's place, and their constants."""

    graph: Graph
    nodes: list[NodeProto] = field(default_factory=list)
    tensors: list[TensorProto] = field(default_factory=list)
    activation: str = ""  # The layer's input, quantized and dequantized.

    def constant(self, name: str, array: Array) -> str:
        self.tensors.append(self.graph.tensor(name, array))
        return name

    def node(self, op_type: str, inputs: Sequence[str], output: str, **attributes: int) -> str:
        self.nodes.append(make_node(op_type, inputs, output, **attributes))
        return output


def obstacle(layer: Layer, options: QuantizeOptions) -> str:
    """Why a layer can't take this precision, if it can't."""
    if not layer.obstacle and layer.is_convolution and options.precision is Precision.FP8:
        return "" if _has_fp8_kernel(layer) else "TensorRT has no fast FP8 convolution of this shape"
    if layer.obstacle or options.precision is not Precision.INT4:
        return layer.obstacle
    if layer.is_convolution:
        return "TensorRT has no INT4 convolution"
    if layer.depth % options.block_size:
        return f"its {layer.depth} inputs don't divide into blocks of {options.block_size}"
    return ""


def _has_fp8_kernel(convolution: Layer) -> bool:
    outputs, inputs, *kernel = convolution.weight.shape
    return convolution.groups == 1 and min(outputs, inputs) >= _FP8_CHANNELS and math.prod(kernel) <= _FP8_KERNEL


def siblings(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Layers that read one tensor, such as query, key and value. They share its quantizer, so TensorRT merges them."""
    families = defaultdict(list)
    for layer in layers:
        families[layer.activation, layer.is_convolution].append(layer)
    return list(families.values())


def make_patches(
    graph: Graph, observations: Mapping[Layer, Observation], options: QuantizeOptions, progress: Progress
) -> dict[Layer, Patch]:
    patches = {}
    for family in progress.track(siblings(list(observations)), "Rounding weights"):
        matrices = [layer.matrix(graph) for layer in family]
        activation = _scale_activation(family[0], observations[family[0]], matrices, options)
        shared = Patch(graph)
        quantized_input = _quantize_activation(shared, family[0], activation, options.precision)
        feedback = None
        for layer, matrix in zip(family, matrices, strict=True):
            rows = observations[layer].rows
            if feedback is None or layer.is_convolution:
                feedback = error_feedback(activation.prepare(rows) if activation else rows, layer.groups)
            patches[layer] = patch = Patch(graph, list(shared.nodes), list(shared.tensors), quantized_input)
            weight, drift = _quantize_weight(patch, layer, matrix, rows, activation, feedback, options)
            _apply_layer(patch, layer, quantized_input, weight, drift)
    return patches


def apply_patches(graph: Graph, patches: Mapping[Layer, Patch], layers: Collection[Layer]) -> Graph:
    by_output = {layer.node.output[0]: patches[layer] for layer in layers}
    nodes: dict[str, NodeProto] = {}  # By output, so that a shared quantizer or a replaced Add appears once.
    convolved = {layer.node.output[0] for layer in layers if layer.is_convolution}
    dequantized = {layer.activation: patches[layer].activation for layer in layers if layer.is_convolution}
    for original in graph.body.node:
        patch = by_output.get(original.output[0])
        if original.op_type == "Add" and convolved.intersection(original.input):
            # With its skip connection quantized too, TensorRT fuses the sum, and the next Q, into the convolution.
            skips = {name: each for name, each in dequantized.items() if each in nodes and name not in convolved}
            original = copy_node(original, [skips.get(name, name) for name in original.input], original.output)
        for node in patch.nodes if patch else [original]:
            nodes.setdefault(" ".join(node.output), node)
    return graph.rewritten(list(nodes.values()), (tensor for patch in by_output.values() for tensor in patch.tensors))


def _scale_activation(
    layer: Layer, observation: Observation, matrices: list[Array], options: QuantizeOptions
) -> ActivationScale | None:
    if options.precision is Precision.INT4:
        return None
    grid = GRIDS[options.precision]
    if layer.is_convolution:
        return scale_convolution_input(observation, grid, options)
    return scale_product_input(observation, np.concatenate(matrices, axis=2)[0], grid, options)


def _quantize_activation(patch: Patch, layer: Layer, activation: ActivationScale | None, precision: Precision) -> str:
    value, prefix = layer.activation, f"{layer.node.output[0]}/input"
    if activation is None:
        return value
    if activation.shift is not None:
        value = patch.node("Sub", [value, patch.constant(f"{prefix}_shift", activation.shift)], f"{prefix}_centred")
    if activation.factor is not None:
        value = patch.node("Mul", [value, patch.constant(f"{prefix}_factor", activation.factor)], f"{prefix}_smoothed")
    scale = patch.constant(f"{prefix}_scale", activation.scale)
    zero = patch.constant(f"{prefix}_zero", np.zeros((), GRIDS[precision].dtype))
    if precision is Precision.FP8 and activation.shift is None:
        # ONNX Runtime takes an FP8 zero point for an unsigned one, and deletes the Relu before it.
        value = patch.node(
            "QuantizeLinear", [value, scale], f"{prefix}_quantized", output_dtype=TensorProto.FLOAT8E4M3FN
        )
    else:
        value = patch.node("QuantizeLinear", [value, scale, zero], f"{prefix}_quantized")
    return patch.node("DequantizeLinear", [value, scale, zero], f"{prefix}_dequantized")


def _quantize_weight(
    patch: Patch,
    layer: Layer,
    matrix: Array,
    rows: Array,
    activation: ActivationScale | None,
    feedback: Array,
    options: QuantizeOptions,
) -> tuple[str, Array]:
    """The name of the dequantized weight, and what the bias must add for the output's mean to stay as it was."""
    grid, prefix = GRIDS[options.precision], f"{layer.node.output[0]}/weight"
    mean = rows.mean(axis=0)
    wanted_mean = mean.reshape(layer.groups, 1, -1) @ matrix
    if activation is None:
        scales = scale_blocks(matrix, rows, grid, options.block_size, options.base)
        steps = scales.repeat(options.block_size, axis=1)
        stored_scales = scales[0] if layer.output_axis == 1 else scales[0].T
        attributes = {"axis": 1 - layer.output_axis, "block_size": options.block_size}
    else:
        mean = activation.prepare(mean)
        matrix = matrix if activation.factor is None else matrix / activation.factor[:, np.newaxis]
        steps = grid.scale_for(np.abs(matrix).max(axis=1, keepdims=True), options.base)
        stored_scales, attributes = steps.ravel(), {"axis": layer.output_axis}
    codes = round_weights(matrix, steps, grid, feedback)
    inputs = [
        patch.constant(f"{prefix}_quantized", layer.as_weight(codes).astype(grid.dtype)),
        patch.constant(f"{prefix}_scale", stored_scales),
    ]
    if activation is not None:
        inputs.append(patch.constant(f"{prefix}_zero", np.zeros(stored_scales.shape, grid.dtype)))
    drift = wanted_mean - mean.reshape(layer.groups, 1, -1) @ (codes * steps)
    return patch.node("DequantizeLinear", inputs, f"{prefix}_dequantized", **attributes), drift.ravel()


def _apply_layer(patch: Patch, layer: Layer, activation: str, weight: str, drift: Array) -> None:
    node, output = layer.node, layer.node.output[0]
    values = drift if layer.bias is None else drift + layer.bias.load(patch.graph)
    has_other_bias = layer.bias is None and any(node.input[2:])
    if node.op_type != "MatMul" and not has_other_bias:
        bias = patch.constant(f"{output}/corrected_bias", values)
        patch.nodes.append(copy_node(node, [activation, weight, bias], [output]))
        return
    spatial_axes = [1] * (len(layer.weight.shape) - 2)
    bias = patch.constant(f"{output}/corrected_bias", values.reshape(-1, *spatial_axes))
    patch.nodes.append(copy_node(node, [activation, weight, *node.input[2:]], [f"{output}/product"]))
    patch.node("Add", [f"{output}/product", bias], output if layer.bias_node is None else layer.bias_node.output[0])

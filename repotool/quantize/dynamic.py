"""Dynamic INT8, for ONNX Runtime's integer kernels on a CPU: each batch's activations set their own scale."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, helper

from repotool.graphs.editing import replace_all
from repotool.graphs.graph import ONNX_DOMAINS, Graph, copy_node
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.calibration import Observation
from repotool.quantize.layers import Layer
from repotool.quantize.options import QuantizeOptions
from repotool.quantize.qdq import Patch, siblings
from repotool.quantize.rounding import GRIDS, Grid, error_feedback, round_weights
from repotool.quantize.scales import ActivationScale, scale_product_input
from repotool.tensors.wire import Array

# Without VNNI, a CPU adds two products in 16 bits. Weights of 7 bits can't overflow them, so every CPU agrees.
_WEIGHTS = Grid(np.int8, -64, 64)


def obstacle(layer: Layer) -> str:
    if layer.is_convolution:
        return "a dynamic INT8 convolution is slower than a float one"
    return layer.obstacle or ("its bias is not one value for each channel" if _has_odd_bias(layer) else "")


def _has_odd_bias(layer: Layer) -> bool:
    return layer.bias is None and any(layer.node.input[2:])


def make_patches(
    graph: Graph, observations: Mapping[Layer, Observation], options: QuantizeOptions, progress: Progress
) -> dict[Layer, Patch]:
    patches = {}
    for family in progress.track(siblings(list(observations)), "Rounding weights"):
        observation, matrices = observations[family[0]], [layer.matrix(graph) for layer in family]
        shared = Patch(graph)
        smoothing = scale_product_input(
            observation, np.concatenate(matrices, axis=2)[0], GRIDS[Precision.INT8], options
        )
        value = _smoothed(shared, family[0], smoothing)
        if value is None:
            value, smoothing = family[0].activation, ActivationScale(smoothing.scale)
        parts = [f"{family[0].node.output[0]}/input_{part}" for part in ("quantized", "scale", "zero")]
        shared.nodes.append(helper.make_node("DynamicQuantizeLinear", [value], parts, name=f"{parts[0]}/Quantize"))
        feedback = error_feedback(smoothing.prepare(observation.rows), 1)
        for layer, matrix in zip(family, matrices, strict=True):
            patches[layer] = Patch(graph, list(shared.nodes), list(shared.tensors))
            _multiply(patches[layer], layer, parts, matrix, observation.rows.mean(axis=0), smoothing, feedback)
    return patches


def with_approximate_gelu(graph: Graph) -> Graph:
    """The tanh form takes half the time, and is off by far less than a step of INT8."""
    result = graph.copy()
    for node in result.body.node:
        if node.op_type == "Gelu" and node.domain in ONNX_DOMAINS:
            replace_all(node.attribute, [helper.make_attribute("approximate", "tanh")])
    return result


def _smoothed(patch: Patch, layer: Layer, smoothing: ActivationScale) -> str | None:
    """Only where a normalization can do it in passing, since elsewhere it costs two passes and gains little."""
    graph, prefix = patch.graph, f"{layer.node.output[0]}/input"
    source = next((node for node in graph.body.node if node.output[0] == layer.activation), None)
    constants = {tensor.name: tensor for tensor in graph.body.initializer if list(tensor.dims) == [layer.depth]}
    if source is None or source.op_type != "LayerNormalization" or not constants.keys() >= set(source.input[1:]):
        return None
    gain, bias = [*(graph.array(constants[name]) for name in source.input[1:]), np.zeros(layer.depth, np.float32)][:2]
    gain = gain if smoothing.factor is None else gain * smoothing.factor
    inputs = [patch.constant(f"{prefix}_gain", gain), patch.constant(f"{prefix}_bias", smoothing.prepare(bias))]
    patch.nodes.append(copy_node(source, [source.input[0], *inputs], [f"{prefix}_smoothed"]))
    patch.nodes[-1].name = f"{prefix}_smoothed/{source.op_type}"
    return f"{prefix}_smoothed"


def _multiply(
    patch: Patch,
    layer: Layer,
    parts: list[str],
    matrix: Array,
    mean: Array,
    smoothing: ActivationScale,
    feedback: Array,
) -> None:
    """In the form that ONNX Runtime fuses into one kernel. The bias keeps the output's mean as it was."""
    (quantized, scale, zero), prefix = parts, layer.node.output[0]
    smoothed = matrix if smoothing.factor is None else matrix / smoothing.factor[:, np.newaxis]
    steps = _WEIGHTS.scale_for(np.abs(smoothed).max(axis=1, keepdims=True), Precision.FP32)
    codes = round_weights(smoothed, steps, _WEIGHTS, feedback)
    drift = (mean @ matrix - smoothing.prepare(mean) @ (codes * steps)).ravel()
    bias = drift if layer.bias is None else drift + layer.bias.load(patch.graph)
    weight = patch.constant(f"{prefix}/weight", codes[0].astype(np.int8))
    weight_zero = patch.constant(f"{prefix}/weight_zero", np.zeros((), np.int8))
    sums = patch.node("MatMulInteger", [quantized, weight, zero, weight_zero], f"{prefix}/sums")
    factors = [
        patch.node("Cast", [sums], f"{prefix}/floats", to=TensorProto.FLOAT),
        patch.node("Mul", [scale, patch.constant(f"{prefix}/weight_scale", steps.ravel())], f"{prefix}/scale"),
    ]
    terms = [patch.node("Mul", factors, f"{prefix}/product"), patch.constant(f"{prefix}/corrected_bias", bias)]
    patch.node("Add", terms, prefix if layer.bias_node is None else layer.bias_node.output[0])

"""From an ONNX file and samples to a graph of lower precision, with the gate's verdict on it."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from repotool.errors import RepotoolError
from repotool.graphs.files import load_graph, stored_size, upgrade_opset
from repotool.graphs.graph import Graph, attribute, nested_graphs, stored_tensors
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize import dynamic, qdq
from repotool.quantize.accuracy import Accuracy
from repotool.quantize.classifiers import find_classifiers
from repotool.quantize.half import HALF_TYPES, soften_masks
from repotool.quantize.layer_search import choose_layers
from repotool.quantize.layers import Layer, find_layers
from repotool.quantize.options import QuantizeOptions
from repotool.quantize.reference import Reference
from repotool.quantize.result import layers_json, settings_json, verdict_json
from repotool.quantize.samples import SampleBatch, Samples
from repotool.quantize.source import Source, model_files
from repotool.quantize.variants import Variants
from repotool.quantize.widen import HALVES, Widener
from repotool.runtimes.base import ModelLoadError, ModelRunError, Runtime
from repotool.tensors.spec import format_shape

_QDQ_OPSET, _DYNAMIC_OPSET = 21, 11
_QUANTIZED_OPS = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "MatMulNBits", "QLinearConv"}


class NoReferenceError(RepotoolError):
    """ONNX Runtime can't load the graph, as where it has TensorRT's own operators."""


def quantize_model(
    source: Source, samples: Samples, options: QuantizeOptions, scratch: Path, progress: Progress
) -> tuple[Graph, dict[str, Any], Reference]:
    """The graph, the result as JSON, and the reference. The first and last need the scratch folder."""
    with progress.step("Preparing the graph"):
        original = load_graph(source.path, scratch)
        _refuse_quantized(original, source.path)
        own_type = _own_float_type(original)
        if options.base is Precision.FP32:
            options = replace(options, base=own_type)
        widened = original if own_type is Precision.FP32 else Widener().widen(original, rounding=False)
        graph = _prepare(widened, options, source.path)
    layers = find_layers(graph)
    reasons = _reasons_to_leave(layers, options, source.path)
    candidates = [layer for layer in layers if layer not in reasons]
    classifiers = find_classifiers(original, options.classifiers)
    sets = samples.deal(counts_answers=bool(classifiers))
    # The reference is the graph as it came, so that the gate also covers the change of opset.
    with progress.step("Running the original"):
        runtime = _open_original(widened, source, samples, options)
    reference = Reference(runtime, classifiers, sets.held_out, scratch, progress)
    variants = Variants(graph, layers, candidates, sets.calibration, options, progress)

    def trial(quantized: Sequence[Layer], batches: Sequence[SampleBatch], step: str) -> Accuracy:
        with variants.open(variants.render(quantized)[0], exact=False) as runtime:
            return reference.compare(runtime, batches, step)

    total = sum(layer.weight_count for layer in layers)
    chosen = choose_layers(qdq.siblings(candidates), total, trial, sets, options, progress)
    final, converted = variants.render(chosen)
    with variants.open(final, exact=True) as runtime:
        accuracy = reference.compare(runtime, sets.held_out, "Checking held-out samples")
    reasons |= dict.fromkeys({*candidates} - {*chosen}, "sensitive")
    reasons |= {layer: layer.obstacle or "needs the range of FP32" for layer in {*chosen} - {*converted}}
    result = {
        **settings_json(options, samples, sets),
        **verdict_json(accuracy, options.thresholds, samples),
        **layers_json(layers, reasons),
        "source_bytes": sum(path.stat().st_size for path in model_files(source.signature)),
        "result_bytes": stored_size(final),
    }
    return final, result, reference


def open_reference(
    source: Source, samples: Samples, options: QuantizeOptions, scratch: Path, progress: Progress
) -> Reference:
    """For an engine that is built from the graph as it is."""
    graph = load_graph(source.path, scratch)
    classifiers = find_classifiers(graph, options.classifiers)
    original = _open_original(Widener().widen(graph, rounding=False), source, samples, options)
    return Reference(original, classifiers, samples.deal(counts_answers=False).held_out, scratch, progress)


def _open_original(graph: Graph, source: Source, samples: Samples, options: QuantizeOptions) -> Runtime:
    """The largest sample is tried at once, so that a misfit is told as the data's fault, and early."""
    try:
        runtime = graph.open()
    except ModelLoadError as error:
        raise NoReferenceError(
            f"ONNX Runtime can't load {source.path}, so its accuracy can't be checked: {error.__cause__}",
            "Export it again with standard operators. A TensorRT plugin can be built only as it is, with no precision.",
        ) from error
    largest = samples.largest().load()
    try:
        runtime.run(largest)
    except ModelRunError as error:
        shapes = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in largest.items())
        raise RepotoolError(
            f"{source.path} can't run a sample of {options.calibration or 'the synthetic data'} ({shapes}). {error}",
            "Give real samples with --calibration, whose inputs agree in length and fit the model's limits.",
        ) from error
    return runtime


def _refuse_quantized(graph: Graph, path: Path) -> None:
    found = _QUANTIZED_OPS.intersection(node.op_type for body in nested_graphs(graph.body) for node in body.node)
    if found:
        raise RepotoolError(
            f"{path} is quantized already: it has {min(found)} nodes.",
            "Start from the float model, or give this one to build-engine with no precision flag.",
        )


def coarsest_precision(path: Path) -> Precision:
    """Of the types that a graph computes in. It tells how far two faithful runs of the graph may differ."""
    body = onnx.load(path, load_external_data=False).graph
    nodes = [node for each in nested_graphs(body) for node in each.node]
    types = {tensor.data_type for tensor in stored_tensors(body)}
    types |= {attribute(node, "to") for node in nodes if node.op_type == "Cast"}
    types |= {value.type.tensor_type.elem_type for value in body.input}
    if any("QuantizeLinear" in node.op_type for node in nodes):
        return Precision.FP8 if TensorProto.FLOAT8E4M3FN in types else Precision.INT8
    if any(node.op_type == "DequantizeLinear" for node in nodes):  # Only weights are quantized.
        return Precision.INT4 if TensorProto.INT4 in types else Precision.INT8
    halves = (each for each in (Precision.BF16, Precision.FP16) if HALF_TYPES[each].element_type in types)
    return next(halves, Precision.FP32)


def _own_float_type(graph: Graph) -> Precision:
    """The type that most of the weights have."""
    counts: dict[int, int] = dict.fromkeys((TensorProto.FLOAT, *HALVES), 0)
    for tensor in graph.body.initializer:
        if tensor.data_type in counts:
            counts[tensor.data_type] += len(tensor.dims) > 1 and tensor.dims[0] * tensor.dims[1]
    names = {half.element_type: precision for precision, half in HALF_TYPES.items()}
    return names.get(max(counts, key=counts.__getitem__), Precision.FP32)


def _prepare(graph: Graph, options: QuantizeOptions, path: Path) -> Graph:
    half = HALF_TYPES.get(options.base)
    quantizing = _DYNAMIC_OPSET if options.dynamic else _QDQ_OPSET
    opset = max(quantizing if options.precision.is_quantized else 0, half.opset if half else 0)
    graph = upgrade_opset(graph, opset, path)
    return soften_masks(graph, half) if half else graph


def _reasons_to_leave(layers: list[Layer], options: QuantizeOptions, path: Path) -> dict[Layer, str]:
    reasons = {}
    if options.precision.is_quantized:
        obstacles = (
            (each, dynamic.obstacle(each) if options.dynamic else qdq.obstacle(each, options)) for each in layers
        )
        reasons = {layer: reason for layer, reason in obstacles if reason}
    for pattern in options.exclude:
        matches = [layer for layer in layers if layer.name == pattern or fnmatchcase(layer.name, pattern)]
        if not matches:
            examples = ", ".join(layer.name for layer in layers[:3])
            raise RepotoolError(
                f"--exclude {pattern!r} matches no layer.", f"Use * as a wildcard; layers: {examples}..."
            )
        reasons |= dict.fromkeys(matches, "excluded")
    if options.precision.is_quantized and len(reasons) == len(layers):
        why = "; ".join(dict.fromkeys(reasons.values())) or "it has no MatMul, Gemm or Conv with a weight"
        raise RepotoolError(
            f"No layer of {path} can be quantized to {options.precision.label}: {why}.", "Try another precision."
        )
    return reasons

"""Static INT8 for ONNX Runtime on a CPU, by its own quantizer, which places Q/DQ nodes where its kernels need them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from repotool.errors import RepotoolError
from repotool.graphs.files import needs_data_file, save_graph
from repotool.graphs.graph import Graph
from repotool.output.silence import without_warnings
from repotool.quantize.samples import SampleBatch

_PRODUCTS = ["MatMul", "Gemm"]
_CONVOLUTIONAL = ["Conv", "Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat"]


def quantize_statically(graph: Graph, batches: Sequence[SampleBatch], scratch: Path) -> Path:
    """Between convolutions the tensors stay in INT8. A transformer's matrix products give floats."""
    from onnxruntime import quantization

    source, target = scratch / "float.onnx", scratch / "static.onnx"
    save_graph(graph, source)
    feeds = (batch.load() for batch in batches)
    reader: Any = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    operators = [node.op_type for node in graph.body.node]
    is_convolutional = operators.count("Conv") > operators.count("MatMul")
    try:
        with without_warnings():
            quantization.quantize_static(
                source,
                target,
                reader,
                op_types_to_quantize=_CONVOLUTIONAL if is_convolutional else _PRODUCTS,
                per_channel=True,
                reduce_range=True,  # Or a CPU without VNNI would overflow, and give other answers than one with it.
                activation_type=quantization.QuantType.QUInt8,
                use_external_data_format=needs_data_file(graph),
                extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": _PRODUCTS},
            )
    except Exception as error:  # It raises every kind.
        raise RepotoolError(f"ONNX Runtime's quantizer failed: {error}") from error
    return target

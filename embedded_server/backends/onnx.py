"""Triton's ONNX Runtime backend: its settings as options of the runtime, and its way with scalars."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.settings import ConfigParameters, gpu_of, model_file
from repotool.backends.onnxruntime_settings import (
    ARENA_SHRINKAGE,
    DEVICE_ALLOCATOR,
    NUMBERED_CUDA_OPTIONS,
    TENSORRT_SWITCHES,
    gpu_faults,
)
from repotool.config import ModelConfig, model_config_pb2
from repotool.config.schema import model_dims
from repotool.errors import RepotoolError
from repotool.formats.errors import ModelFileError
from repotool.formats.onnx_graph import WeightlessGraph
from repotool.runtimes.base import ModelRunError
from repotool.runtimes.onnx import OnnxOptions, OnnxRuntime, Optimization
from repotool.tensors.spec import VARIABLE
from repotool.tensors.wire import Array

_log = logging.getLogger(__name__)

_LEVELS: dict[int, Optimization] = {-1: "basic", 1: "extended", 2: "disabled"}
_PLAIN_CUDA_OPTIONS = ("gpu_mem_limit", "do_copy_in_default_stream", "use_tf32")
_TENSORRT_ALIASES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_LARGEST_QUICK_FILE = 1 << 20
# Their work follows from their operands' shapes, and none makes a tensor whose size is another's value.
_FIXED_COST_OPERATORS = {
    "Abs", "Add", "ArgMax", "AveragePool", "BatchNormalization", "Cast", "Clip", "Concat", "Constant", "Conv",
    "DequantizeLinear", "Div", "Dropout", "DynamicQuantizeLinear", "Elu", "Equal", "Erf", "Exp", "Flatten", "Gather",
    "Gelu", "Gemm", "GlobalAveragePool", "Greater", "Identity", "LayerNormalization", "LeakyRelu", "Less",
    "LinearClassifier", "LinearRegressor", "Log", "LogSoftmax", "MatMul", "MatMulInteger", "Max", "MaxPool", "Min",
    "Mul", "Neg", "Normalizer", "Pow", "QuantizeLinear", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "Relu",
    "Reshape", "Scaler", "Shape", "Sigmoid", "Softmax", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose",
    "TreeEnsembleClassifier", "TreeEnsembleRegressor", "Unsqueeze", "Where",
}  # fmt: skip


class ServedOnnxRuntime(OnnxRuntime):
    """The protocol has no scalars, so the config gives each a shape of ones."""

    def __init__(self, path: Path, config: ModelConfig, placement: Placement) -> None:
        super().__init__(path, onnx_options(config, placement))
        scalars = (each for each in config.output if each.name in self.scalar_outputs)
        self._scalar_shapes = {each.name: (1,) * max(1, len(model_dims(each))) for each in scalars}

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        if self.scalar_inputs:
            inputs = {
                name: _scalar(name, each) if name in self.scalar_inputs else each for name, each in inputs.items()
            }
        results = super().run(inputs, outputs)
        for name, array in results.items():
            if not array.ndim:
                if name not in self.scalar_outputs:
                    raise ModelRunError(
                        f"Output '{name}' came out as a scalar, which the model's file doesn't declare.",
                        "Export it with the axis named, as in squeeze(-1): a bare squeeze() drops a batch of one.",
                    )
                results[name] = array.reshape(self._scalar_shapes.get(name, (1,)))
        return results


def _scalar(name: str, array: Array) -> Array:
    first = array.reshape(-1)[:1]
    if array.size > 1 and (array != first).any():  # Triton would give every row the first one's value.
        raise ModelRunError(
            f"Input '{name}' is a scalar in the model's file, and the rows of this batch have different values for it.",
            "Set max_batch_size to 0, or export it with the shape [batch, 1].",
        )
    return first.reshape(())


def open_runtime(source: ModelSource, placement: Placement) -> OnnxRuntime:
    return ServedOnnxRuntime(_graph_file(source, gpu_of(placement)), source.config, placement)


def has_fixed_cost(source: ModelSource) -> bool:
    """Whether it is a small model in which no request can make a row take longer."""
    config, path = source.config, _graph_file(source, None)
    if config.HasField("sequence_batching") or path.stat().st_size > _LARGEST_QUICK_FILE:
        return False
    if any(
        VARIABLE in each.dims or each.optional or each.data_type == model_config_pb2.TYPE_STRING
        for each in config.input
    ):
        return False
    try:
        return all(node.op_type in _FIXED_COST_OPERATORS for node in WeightlessGraph(path).nodes)
    except ModelFileError:
        return False


def _graph_file(source: ModelSource, gpu: int | None) -> Path:
    path = model_file(source, "model.onnx", gpu)
    return path / "model.onnx" if path.is_dir() else path


def onnx_options(config: ModelConfig, placement: Placement) -> OnnxOptions:
    settings = ConfigParameters(config)
    accelerators = config.optimization.execution_accelerators
    if placement.kind == "CPU" and accelerators.cpu_execution_accelerator:
        _log.warning("model '%s': cpu_execution_accelerator is ignored; the CPU provider runs it", config.name)
    options = OnnxOptions(
        gpu=gpu_of(placement),
        intra_op_threads=max(0, settings.integer("intra_op_thread_count", 0)),
        inter_op_threads=max(0, settings.integer("inter_op_thread_count", 0)),
        parallel=settings.integer("execution_mode", 0) == 1,
        optimization=_LEVELS.get(config.optimization.graph.level, "all"),
        shares_cores=sum(max(group.count, 1) * max(len(group.gpus), 1) for group in config.instance_group) > 1,
        memory_arena=settings.flag("enable_mem_arena", True),
        memory_pattern=settings.flag("enable_mem_pattern", True),
        session_entries={key: value for key, value in settings.values.items() if key == DEVICE_ALLOCATOR},
        run_entries={key: value for key, value in settings.values.items() if key == ARENA_SHRINKAGE},
        operator_libraries=list(config.model_operations.op_library_filename),
    )
    if options.gpu is None:  # Triton reads no GPU setting for this instance, so none can be wrong.
        return options
    for fault in gpu_faults(config, None):
        raise RepotoolError(fault.message, fault.help)
    on_gpu = {each.name: dict(each.parameters) for each in accelerators.gpu_execution_accelerator}
    return replace(
        options,
        cuda={**_cuda_options(settings), **on_gpu.get("cuda", {})},
        tensorrt=_tensorrt_options(on_gpu["tensorrt"]) if "tensorrt" in on_gpu else None,
    )


def _cuda_options(settings: ConfigParameters) -> dict[str, str]:
    numbered = NUMBERED_CUDA_OPTIONS.items()
    options = {key: names[settings.integer(key, 0)] for key, names in numbered if key in settings.values}
    options |= {key: settings.values.get(key, "") for key in _PLAIN_CUDA_OPTIONS}
    return {key: {"true": "1", "false": "0"}.get(value.lower(), value) for key, value in options.items() if value}


def _tensorrt_options(parameters: Mapping[str, str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for key, value in parameters.items():
        if key in TENSORRT_SWITCHES:  # The provider's are True or False.
            options[_TENSORRT_ALIASES.get(key, key)] = str(value.lower() in ("1", "true", "on"))
        elif key != "precision_mode":
            options[_TENSORRT_ALIASES.get(key, key)] = value
        elif value != "FP32":
            options[f"trt_{value.lower()}_enable"] = "True"
    return options

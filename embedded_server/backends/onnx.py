"""Triton's ONNX Runtime settings, as options of the runtime."""

import logging
from collections.abc import Mapping

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.settings import ConfigParameters, gpu_of, model_file
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.runtimes.onnx import OnnxOptions, OnnxRuntime, Optimization

_log = logging.getLogger(__name__)

_LEVELS: dict[int, Optimization] = {-1: "basic", 1: "extended", 2: "disabled"}
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
# Triton numbers these CUDA options, where ONNX Runtime names them.
_NUMBERED_CUDA_OPTIONS = {
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
}
_PLAIN_CUDA_OPTIONS = ("gpu_mem_limit", "do_copy_in_default_stream", "use_tf32")
_TENSORRT_PRECISIONS = {"FP32": {}, "FP16": {"trt_fp16_enable": "True"}, "INT8": {"trt_int8_enable": "True"}}
_TENSORRT_ALIASES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}


def open_runtime(source: ModelSource, placement: Placement) -> OnnxRuntime:
    path = model_file(source, "model.onnx", gpu_of(placement))
    return OnnxRuntime(path / "model.onnx" if path.is_dir() else path, onnx_options(source.config, placement))


def onnx_options(config: ModelConfig, placement: Placement) -> OnnxOptions:
    settings = ConfigParameters(config)
    accelerators = config.optimization.execution_accelerators
    on_gpu = {each.name: dict(each.parameters) for each in accelerators.gpu_execution_accelerator}
    if unknown := on_gpu.keys() - {"cuda", "tensorrt"}:
        raise RepotoolError(f"unknown Execution Accelerator '{min(unknown)}' is requested.", "Use tensorrt or cuda.")
    if placement.kind == "CPU" and accelerators.cpu_execution_accelerator:
        _log.warning("model '%s': cpu_execution_accelerator is ignored; the CPU provider runs it", config.name)
    return OnnxOptions(
        gpu=gpu_of(placement),
        intra_op_threads=settings.integer("intra_op_thread_count", 0),
        inter_op_threads=settings.integer("inter_op_thread_count", 0),
        parallel=settings.choice("execution_mode", False, {"0": False, "1": True}),
        optimization=_LEVELS.get(config.optimization.graph.level, "all"),
        shares_cores=sum(max(group.count, 1) * max(len(group.gpus), 1) for group in config.instance_group) > 1,
        memory_arena=settings.flag("enable_mem_arena", True),
        memory_pattern=settings.flag("enable_mem_pattern", True),
        session_entries={key: value for key, value in settings.values.items() if key.startswith("session.")},
        run_entries={key: value for key, value in settings.values.items() if key == _ARENA_SHRINKAGE},
        cuda={**_cuda_options(settings), **on_gpu.get("cuda", {})},
        tensorrt=_tensorrt_options(on_gpu["tensorrt"]) if "tensorrt" in on_gpu else None,
        operator_libraries=list(config.model_operations.op_library_filename),
    )


def _cuda_options(settings: ConfigParameters) -> dict[str, str]:
    options = {key: settings.choice(key, "", names) for key, names in _NUMBERED_CUDA_OPTIONS.items()}
    options |= {key: settings.values.get(key, "") for key in _PLAIN_CUDA_OPTIONS}
    return {key: {"true": "1", "false": "0"}.get(value.lower(), value) for key, value in options.items() if value}


def _tensorrt_options(parameters: Mapping[str, str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for key, value in parameters.items():
        name = _TENSORRT_ALIASES.get(key, key)
        if key == "precision_mode":
            if value not in _TENSORRT_PRECISIONS:
                raise RepotoolError(f"unsupported precision mode '{value}' is requested.", "Use FP32, FP16 or INT8.")
            options |= _TENSORRT_PRECISIONS[value]
        elif not name.startswith("trt_"):
            raise RepotoolError(f"unknown parameter '{key}' is provided for TensorRT Execution Accelerator.")
        elif name.endswith(("_enable", "_calibration_table", "_subgraphs", "_log", "_fallback", "_engine_build")):
            options[name] = str(value.lower() in ("1", "true", "on"))  # The provider's switches are True or False.
        else:
            options[name] = value
    return options

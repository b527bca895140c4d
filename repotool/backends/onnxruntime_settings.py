"""The parameters and accelerators that the ONNX Runtime backend reads, and the values that it takes."""

import re
from collections.abc import Iterator

from repotool.backends.spec import SWITCH, WHOLE_NUMBER, ConfigFault, ParameterValues, leading_integer
from repotool.config import FieldPath, ModelConfig
from repotool.config.schema import parameter
from repotool.spelling import did_you_mean

ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
DEVICE_ALLOCATOR = "session.use_device_allocator_for_initializers"  # The only `session.*` key that is passed on.
_DEVICE_ALLOCATOR_SINCE = "25.02"
_ANY = ParameterValues(".*", "any text")
_THREAD_COUNTS = ("intra_op_thread_count", "inter_op_thread_count")
PARAMETERS = {
    **dict.fromkeys(_THREAD_COUNTS, WHOLE_NUMBER),
    "execution_mode": ParameterValues(r"\s*(\+?0*[01]|-0+)(\D.*)?", "0 (sequential) or 1 (parallel)"),
    "enable_mem_arena": SWITCH,
    "enable_mem_pattern": SWITCH,
    **dict.fromkeys([ARENA_SHRINKAGE, DEVICE_ALLOCATOR], _ANY),
}
# What ONNX Runtime's own API calls them.
_API_NAMES = {
    "intra_op_num_threads": "intra_op_thread_count",
    "inter_op_num_threads": "inter_op_thread_count",
    "enable_cpu_mem_arena": "enable_mem_arena",
}
# Triton numbers these CUDA options, where ONNX Runtime names them.
NUMBERED_CUDA_OPTIONS = {
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
}
_PRECISIONS_SINCE = {"FP32": "", "FP16": "", "INT8": "", "BF16": "26.02"}
TENSORRT_SWITCHES = (
    "int8_use_native_calibration_table", "trt_dla_enable", "trt_engine_cache_enable", "trt_dump_subgraphs",
    "trt_force_sequential_engine_build", "trt_context_memory_sharing_enable", "trt_layer_norm_fp32_fallback",
    "trt_timing_cache_enable", "trt_force_timing_cache", "trt_detailed_build_log", "trt_build_heuristics_enable",
    "trt_sparsity_enable", "trt_cuda_graph_enable", "trt_dump_ep_context_model",
)  # fmt: skip
_TENSORRT_NUMBERS = (
    "max_workspace_size_bytes", "trt_max_partition_iterations", "trt_min_subgraph_size", "trt_dla_core",
    "trt_builder_optimization_level", "trt_auxiliary_streams", "trt_ep_context_embed_mode",
)  # fmt: skip
_TENSORRT_TEXTS = (
    "precision_mode", "int8_calibration_table_name", "trt_engine_cache_path", "trt_engine_cache_prefix",
    "trt_timing_cache_path", "trt_tactic_sources", "trt_extra_plugin_lib_paths", "trt_profile_min_shapes",
    "trt_profile_max_shapes", "trt_profile_opt_shapes", "trt_ep_context_file_path",
)  # fmt: skip
_TENSORRT_VALUES = (
    dict.fromkeys(TENSORRT_SWITCHES, SWITCH)
    | dict.fromkeys(_TENSORRT_NUMBERS, WHOLE_NUMBER)
    | dict.fromkeys(_TENSORRT_TEXTS, _ANY)
)
_ACCELERATORS: FieldPath = ("optimization", "execution_accelerators")


def check_settings(config: ModelConfig, release: str | None) -> Iterator[ConfigFault]:
    kinds = {group.Kind.Name(group.kind) for group in config.instance_group if group.kind in group.Kind.values()}
    may_use_gpu = not kinds or bool(kinds & {"KIND_AUTO", "KIND_GPU"})
    yield from _check_accelerator_names(config, "cpu_execution_accelerator", ("openvino",))
    yield from _check_parameters(config, release)
    yield from _check_shrinkage(config, kinds)
    # Only an instance on a GPU reads these, and KIND_AUTO is one only where the server has a GPU.
    needs_gpu = "KIND_GPU" in kinds or any(group.gpus for group in config.instance_group)
    for fault in gpu_faults(config, release) if may_use_gpu else ():
        yield (
            fault
            if needs_gpu
            else fault._replace(code="refused-on-gpu", message=f"{fault.message} On a GPU, the load fails.")
        )


def gpu_faults(config: ModelConfig, release: str | None) -> Iterator[ConfigFault]:
    yield from _check_accelerator_names(config, "gpu_execution_accelerator", ("tensorrt", "cuda"))
    for key, names in NUMBERED_CUDA_OPTIONS.items():
        if (value := parameter(config, key)) is not None and leading_integer(value) not in range(len(names)):
            listed = " or ".join(f'"{index}" for {name}' for index, name in enumerate(names))
            help = f'Write "{names.index(value)}".' if value in names else f"Write {listed}."
            yield ConfigFault("invalid-parameter", ("parameters", key, "value"), f"{key} is '{value}'.", help)
    if (limit := parameter(config, "gpu_mem_limit")) is not None and not limit.isdecimal():
        where = ("parameters", "gpu_mem_limit", "value")
        yield ConfigFault("invalid-parameter", where, f"gpu_mem_limit is '{limit}'.", "Write a number of bytes.")
    for index, accelerator in enumerate(config.optimization.execution_accelerators.gpu_execution_accelerator):
        for key, value in sorted(accelerator.parameters.items()) if accelerator.name == "tensorrt" else ():
            path = (*_ACCELERATORS, "gpu_execution_accelerator", index, "parameters", key)
            yield from _check_tensorrt_parameter(path, key, value, release)


def _check_accelerator_names(config: ModelConfig, side: str, names: tuple[str, ...]) -> Iterator[ConfigFault]:
    for index, accelerator in enumerate(getattr(config.optimization.execution_accelerators, side)):
        if accelerator.name not in names:
            message = f"ONNX Runtime has no {side} '{accelerator.name}'."
            help = "Write " + " or ".join(f'name: "{name}"' for name in names) + ", or remove the accelerator."
            yield ConfigFault("invalid-parameter", (*_ACCELERATORS, side, index, "name"), message, help)


def _check_tensorrt_parameter(path: FieldPath, key: str, value: str, release: str | None) -> Iterator[ConfigFault]:
    precisions = [name for name, since in _PRECISIONS_SINCE.items() if release is None or release >= since]
    if key not in _TENSORRT_VALUES:
        message = f"The TensorRT accelerator has no parameter '{key}'."
        yield ConfigFault("invalid-parameter", (*path, "key"), message, did_you_mean(key, _TENSORRT_VALUES))
    elif key == "precision_mode" and value not in precisions:
        came = f" It came in {_PRECISIONS_SINCE[value]}." if value in _PRECISIONS_SINCE else ""
        help = f'Write "{value.upper()}".' if value.upper() in precisions else f"Write one of {', '.join(precisions)}."
        yield ConfigFault("invalid-parameter", (*path, "value"), f"precision_mode is '{value}'.{came}", help)
    elif not re.fullmatch(_TENSORRT_VALUES[key].pattern, value, re.DOTALL):
        help = f"Write {_TENSORRT_VALUES[key].description}."
        yield ConfigFault("invalid-parameter", (*path, "value"), f"{key} is '{value}'.", help)


def _check_parameters(config: ModelConfig, release: str | None) -> Iterator[ConfigFault]:
    for key in sorted(config.parameters):
        value, where = parameter(config, key) or "", ("parameters", key, "key")
        ignores = f"The onnxruntime backend ignores the parameter '{key}'"
        if key in _THREAD_COUNTS and not -(2**31) <= (leading_integer(value) or 0) < 2**31:
            message = f"{key} is '{value}', which overflows, and Triton crashes on that."
            yield ConfigFault("invalid-parameter", (*where[:2], "value"), message, "Write at most the number of cores.")
        elif key in _API_NAMES:
            yield ConfigFault("ignored-parameter", where, f"{ignores}.", f"Did you mean '{_API_NAMES[key]}'?")
        elif key == DEVICE_ALLOCATOR and release and release < _DEVICE_ALLOCATOR_SINCE:
            message = f"{ignores} until {_DEVICE_ALLOCATOR_SINCE}."
            yield ConfigFault("ignored-parameter", where, message, "Remove it, or use a newer Triton.")
        elif key.startswith("session.") and key != DEVICE_ALLOCATOR:
            yield ConfigFault("ignored-parameter", where, f"{ignores}: it passes on no such option.", "Remove it.")


def _check_shrinkage(config: ModelConfig, kinds: set[str]) -> Iterator[ConfigFault]:
    """ONNX Runtime reads this with every request, and fails if it names an arena that the session lacks."""
    if not (value := parameter(config, ARENA_SHRINKAGE)):
        return
    has_cpu_arena = (parameter(config, "enable_mem_arena") or "1").lower() not in ("0", "false", "off")
    if not re.fullmatch(r"(cpu|gpu)(:\d+)?(;(cpu|gpu)(:\d+)?)*;?", value):
        fault, help = "which is no list of devices", 'Write "cpu:0", or "cpu:0;gpu:0" for an instance on GPU 0.'
    elif "gpu" in value and "KIND_CPU" in kinds:
        fault, help = "but an instance on the CPU has no GPU arena", 'Write "cpu:0".'
    elif "cpu" in value and not has_cpu_arena:
        fault, help = "but enable_mem_arena turns the CPU's arena off", "Remove one of the two parameters."
    else:
        return
    message = f"{ARENA_SHRINKAGE} is '{value}', {fault}. Every request fails."
    yield ConfigFault("runtime-mismatch", ("parameters", ARENA_SHRINKAGE, "value"), message, help)

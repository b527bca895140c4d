"""Triton's PyTorch settings, as options of the runtime."""

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.settings import ConfigParameters, gpu_of, model_file
from repotool.backends.pytorch import PACKAGE
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.gpus import visible_gpus
from repotool.runtimes.pytorch import TorchOptions, TorchRuntime


def open_runtime(source: ModelSource, placement: Placement) -> TorchRuntime:
    config, settings = source.config, ConfigParameters(source.config)
    if config.runtime.endswith(".py"):
        raise RepotoolError(
            f"Model '{config.name}' asks for the PyTorch backend's Python runtime, which the embedded server lacks.",
            "Save it as TorchScript or `.pt2`, or call it from a Python model.",
        )
    gpu = gpu_of(placement)
    is_archive = config.platform == PACKAGE.platform or config.default_model_filename.endswith(".pt2")
    options = TorchOptions(
        _input_names(config),
        _output_names(config),
        is_archive=is_archive,
        gpu=gpu,
        places_itself=placement.kind == "MODEL" and bool(visible_gpus()),
        cuda_graphs=gpu is not None and config.optimization.cuda.graphs,
        inference_mode=settings.flag("INFERENCE_MODE", True),
        optimized_execution=not settings.flag("DISABLE_OPTIMIZED_EXECUTION", False),
        share_weights=settings.flag("ENABLE_WEIGHT_SHARING", False),
        clean_cache=settings.flag("ENABLE_CACHE_CLEANING", False),
        cudnn=not settings.flag("DISABLE_CUDNN", False),
        intra_op_threads=settings.integer("INTRA_OP_THREAD_COUNT", 0),
        inter_op_threads=settings.integer("INTER_OP_THREAD_COUNT", 0),
    )
    return TorchRuntime(model_file(source, "model.pt2" if is_archive else "model.pt", gpu), options)


def _input_names(config: ModelConfig) -> list[str]:
    sequences = config.sequence_batching
    return [
        *(tensor.name for tensor in config.input),
        *(name for extra in config.batch_input for name in extra.target_name),
        *(control.name for control in sequences.control_input),
        *(state.input_name for state in sequences.state),
    ]


def _output_names(config: ModelConfig) -> list[str]:
    names = [*(each.name for each in config.output), *(each.output_name for each in config.sequence_batching.state)]
    return list(dict.fromkeys(names))  # A state may be an output as well.

"""Triton's OpenVINO settings, as options of the runtime."""

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.settings import ConfigParameters, model_file
from repotool.config.schema import batch_axis, model_dims
from repotool.runtimes.openvino import OpenVinoOptions, OpenVinoRuntime

_PROPERTIES = ("PERFORMANCE_HINT", "INFERENCE_NUM_THREADS", "COMPILATION_NUM_THREADS", "NUM_STREAMS")


def open_runtime(source: ModelSource, placement: Placement) -> OpenVinoRuntime:
    """Always on the CPU: Triton's OpenVINO backend doesn't use NVIDIA GPUs either."""
    config, settings = source.config, ConfigParameters(source.config)
    properties = {key: settings.values[key].upper() for key in _PROPERTIES if key in settings.values}
    if settings.flag("HINT_BF16", False):
        properties["INFERENCE_PRECISION_HINT"] = "bf16"
    reshaped = config.input if settings.flag("RESHAPE_IO_LAYERS", False) else []
    options = OpenVinoOptions(
        properties,
        input_shapes={each.name: (*batch_axis(config), *model_dims(each)) for each in reshaped},
        pad_batches=config.max_batch_size > 0 and settings.flag("ENABLE_BATCH_PADDING", False),
        extension=settings.values.get("CPU_EXTENSION_PATH", ""),
    )
    return OpenVinoRuntime(model_file(source, "model.xml"), options)

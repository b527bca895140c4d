"""Triton's FIL settings, as options of the runtime."""

import logging

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.settings import ConfigParameters, model_file
from repotool.backends.fil import MODEL_TYPES
from repotool.errors import RepotoolError
from repotool.runtimes.forest import OUTPUT, ForestOptions, ForestRuntime

_log = logging.getLogger(__name__)


def open_runtime(source: ModelSource, placement: Placement) -> ForestRuntime:
    config, settings = source.config, ConfigParameters(source.config)
    if others := [tensor.name for tensor in config.output if tensor.name != OUTPUT]:
        raise RepotoolError(f"Model '{config.name}' has the output '{others[0]}'; only {OUTPUT} can be served here.")
    if placement.kind == "GPU":
        _log.warning("model '%s' runs on the CPU: its timings say nothing of FIL on a GPU", config.name)
    model_type = settings.choice("model_type", "xgboost", {name: name for name in MODEL_TYPES})
    options = ForestOptions(
        model_type,
        is_classifier=settings.flag("is_classifier", settings.flag("output_class", False)),
        probabilities=settings.flag("predict_proba", False),
        threshold=settings.number("threshold", 0.5),
        both_classes=all(tensor.dims[-1] != 1 for tensor in config.output),
        allow_unknown_fields=settings.flag("xgboost_allow_unknown_field", False),
    )
    return ForestRuntime(model_file(source, MODEL_TYPES[model_type].filename), options)

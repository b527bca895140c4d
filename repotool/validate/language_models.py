"""One version of a language model: complete its config as its backend does, and check its engine's settings."""

from repotool.backends import tensorrtllm, vllm
from repotool.config import copy_config, normalized
from repotool.repository.folders import exists
from repotool.repository.model import Model, Version
from repotool.validate.rule import Diagnostics
from repotool.validate.rules import language_models, layout
from repotool.validate.rules.tensorrtllm import check_engine_model, check_llm_api, triton_settings
from repotool.validate.rules.vllm import check_vllm


def open_language_model(model: Model, version: Version) -> Diagnostics:
    """Nothing is found for any other model."""
    if model.spec.engine:
        model.open_ended = False
    if model.spec.engine is vllm.ENGINE:
        yield from check_vllm(model, version.file)
        if model.options.auto_complete:
            version.config = normalized(vllm.completed(version.config))
    elif tensorrtllm.runs_engine(model.config):
        yield from check_engine_model(model)
    elif tensorrtllm.uses_llm_api(model.config, version.folder):
        yield from _open_llm_api(model, version)
    elif model.spec.runs_script:
        yield from language_models.check_tokenizer_parameter(model)


def _open_llm_api(model: Model, version: Version) -> Diagnostics:
    path = version.folder / tensorrtllm.ENGINE_FILE
    if not exists(path):
        message = f"Version {version.number} has no {path.name}, which model.py reads the engine's arguments from."
        yield layout.MISSING_MODEL_FILE.at(model, version.folder, message, "`init --backend tensorrtllm` writes one.")
        return
    file, faults = language_models.read_arguments(model, path)
    yield from faults
    if file is None:
        return
    yield from check_llm_api(model, file)
    if (settings := triton_settings(file)) and model.options.auto_complete:
        config = copy_config(version.config)
        config.max_batch_size, config.model_transaction_policy.decoupled = settings
        version.config = normalized(config)

"""TensorRT-LLM: a built engine's parameters, and the model.yaml of the LLM API."""

import re
from pathlib import Path

from repotool.backends import tensorrtllm
from repotool.config.schema import parameter
from repotool.errors import RepotoolError
from repotool.llm import tensorrtllm_arguments as known
from repotool.llm.built_engine import BuiltEngine, read_engine
from repotool.llm.engine_file import EngineFile
from repotool.llm.tenancy import device_lists
from repotool.repository.folders import exists
from repotool.repository.model import Model
from repotool.spelling import is_typo, near_miss
from repotool.units import counted
from repotool.validate.rule import Diagnostics, quoted, setting
from repotool.validate.rules.backend import IGNORED_PARAMETER, INVALID_PARAMETER
from repotool.validate.rules.language_models import (
    CONTINUOUS_BATCHING_OFF,
    DOUBTFUL_ENGINE_ARGUMENT,
    ENGINE_CONFLICT,
    ENGINE_MISUSED,
    INVALID_ENGINE_ARGUMENT,
    INVALID_ENGINE_FILE,
    NO_STREAMING,
    UNKNOWN_ENGINE_ARGUMENT,
    WRONG_FOLDER,
    check_checkpoint,
    check_path,
    gpu_groups,
    is_set,
    local_folder,
)

_POSITIVE = ("max_batch_size", "max_num_tokens", "max_seq_len", "tensor_parallel_size", "pipeline_parallel_size")


def check_engine_model(model: Model) -> Diagnostics:
    config = model.config
    yield from _check_parameters(model)
    yield from _check_batching(model)
    yield from _check_kind(model)
    if config.max_batch_size == 0:
        yield ENGINE_MISUSED.at(model, ("max_batch_size",), "The backend expects a batch axis.", "Write the engine's.")
    if not config.model_transaction_policy.decoupled:
        yield NO_STREAMING.at(model, ("model_transaction_policy",), "The model can't stream.", "Write decoupled: true.")
    text, where = parameter(config, "gpt_model_path") or "", ("parameters", "gpt_model_path", "value")
    if not is_set(text):
        if not is_set(parameter(config, "encoder_model_path")):
            yield WRONG_FOLDER.at(model, where, "gpt_model_path is unset.", "Give it the engine's folder.")
        return
    yield from check_path(model, where, text, "engine", may_be_name=False)
    if folder := local_folder(text):
        try:
            yield from _check_against_engine(model, read_engine(folder))
        except (RepotoolError, OSError) as error:
            yield WRONG_FOLDER.at(model, where, getattr(error, "cause", str(error)), getattr(error, "help", None))


def _check_parameters(model: Model) -> Diagnostics:
    config = model.config
    lacking = [key for key in tensorrtllm.REQUIRED_PARAMETERS[1:] if key not in config.parameters]
    if lacking and not model.spec.runs_script:
        message = f"Current releases of the backend fail to load without the parameters {quoted(lacking)}."
        yield DOUBTFUL_ENGINE_ARGUMENT.at(model, ("backend",), message, 'Add each, with string_value: "" if unused.')
    for key in sorted(config.parameters):
        value = parameter(config, key) or ""
        if key not in known.PARAMETERS and (meant := near_miss(key, known.PARAMETERS, 0.85)):
            message = f"The backend ignores the parameter '{key}'."
            yield IGNORED_PARAMETER.at(model, ("parameters", key, "key"), message, f"Did you mean '{meant}'?")
        elif (
            key in known.PARAMETERS
            and is_set(value)
            and not re.fullmatch(known.PARAMETER_VALUES[key][0], value.strip(), re.DOTALL)
        ):
            message = f"{key} is '{value}', which the backend refuses or takes for its default."
            help = f"Write {known.PARAMETER_VALUES[key][1]}."
            yield DOUBTFUL_ENGINE_ARGUMENT.at(model, ("parameters", key, "value"), message, help)


def _check_batching(model: Model) -> Diagnostics:
    strategy, where = parameter(model.config, "gpt_model_type"), ("parameters", "gpt_model_type", "value")
    help = f'Write "{known.IN_FLIGHT[0]}".'
    if strategy in known.STATIC:
        yield CONTINUOUS_BATCHING_OFF.at(model, where, f"gpt_model_type {strategy} is static batching.", help)
    elif strategy not in known.IN_FLIGHT:
        fault = "is missing" if strategy is None else f"is '{strategy}'"
        yield INVALID_PARAMETER.at(model, where, f"The parameter gpt_model_type {fault}.", help)


def _check_kind(model: Model) -> Diagnostics:
    for where in gpu_groups(model):
        message = "As KIND_GPU, Triton makes an instance for every GPU, and each loads the whole engine."
        yield ENGINE_MISUSED.at(model, where, message, "Write instance_group [ { count: 1, kind: KIND_CPU } ].")


def _check_against_engine(model: Model, engine: BuiltEngine) -> Diagnostics:
    config, where = model.config, ("parameters", "gpt_model_path", "value")
    if engine.max_batch_size == 1 or not engine.batches_in_flight:
        fault = "with max_batch_size 1" if engine.batches_in_flight else "without a paged KV cache or packed inputs"
        help = "Build it again with trtllm-build's defaults."
        yield CONTINUOUS_BATCHING_OFF.at(model, where, f"The engine was built {fault}.", help)
    elif config.max_batch_size > (engine.max_batch_size or config.max_batch_size):
        message = f"The engine runs at most {engine.max_batch_size} sequences, whatever max_batch_size says."
        yield DOUBTFUL_ENGINE_ARGUMENT.at(model, ("max_batch_size",), message, "Lower it, or build a larger engine.")
    for key in ("enable_chunked_context", "enable_kv_cache_reuse"):
        if (parameter(config, key) or "").lower() in ("true", "1") and not engine.chunks_context:
            help = "Build it with --use_paged_context_fmha enable."
            yield DOUBTFUL_ENGINE_ARGUMENT.at(
                model, ("parameters", key, "value"), f"The engine can't honour {key}.", help
            )
    if (parameter(config, "num_nodes") or "1").strip() == "1" or not is_set(parameter(config, "num_nodes")):
        yield from _check_device_lists(model, engine.gpus)


def _check_device_lists(model: Model, span: int) -> Diagnostics:
    text = parameter(model.config, "gpu_device_ids")
    if is_set(text) and any(len(gpus) < span for gpus in device_lists(text) or [[]]):
        message = f"gpu_device_ids is '{text}', and each instance needs {counted(span, 'GPU')}."
        help = 'List those of each instance, as in "0,1;2,3".'
        yield ENGINE_CONFLICT.at(model, ("parameters", "gpu_device_ids", "value"), message, help)


def check_llm_api(model: Model, file: EngineFile) -> Diagnostics:
    yield from _check_triton_settings(model, file)
    yield from _check_arguments(model, file)
    yield from check_checkpoint(model, file, "max_seq_len")
    yield from _check_kind(model)
    yield from _check_helpers(model, file.path.parent)
    yield from _check_device_lists(
        model, (file.count("tensor_parallel_size") or 1) * (file.count("pipeline_parallel_size") or 1)
    )
    count = model.config.instance_group[0].count if model.config.instance_group else 1
    if count > 1 and len(device_lists(parameter(model.config, "gpu_device_ids")) or ()) < count:
        message = f"{count} instances need the parameter gpu_device_ids, with a list for each."
        yield ENGINE_CONFLICT.at(model, ("instance_group", 0, "count"), message, 'Write it as in "0,1;2,3".')


def triton_settings(file: EngineFile) -> tuple[int, bool] | None:
    """The maximum batch and the decoupled mode that model.py gives Triton."""
    table = file.values.get("triton_config")
    if not (
        isinstance(table, dict) and "decoupled" in table and re.fullmatch(r"\d{1,9}", str(table.get("max_batch_size")))
    ):
        return None
    return int(table["max_batch_size"]), bool(table["decoupled"])


def _check_triton_settings(model: Model, file: EngineFile) -> Diagnostics:
    settings, config = triton_settings(file), model.written
    if settings is None:
        message = "model.yaml needs triton_config, with max_batch_size and decoupled."
        help = "Write `triton_config: {max_batch_size: 0, decoupled: true}`."
        yield INVALID_ENGINE_FILE.at(model, file.place("triton_config"), message, help)
        return
    rows, decoupled = settings
    conflicts = {
        "max_batch_size": config.max_batch_size > rows,
        "model_transaction_policy": config.HasField("model_transaction_policy")
        and config.model_transaction_policy.decoupled != decoupled,
    }
    for field in (field for field, differs in conflicts.items() if differs and model.options.auto_complete):
        message = f"{field} contradicts triton_config in model.yaml."
        yield ENGINE_CONFLICT.at(model, (field,), message, "Remove it from the config.", fix=setting((field,), None))
    if rows:
        message = "With a triton_config.max_batch_size above 0, model.py refuses every prompt for its batch axis."
        help = "Write 0. The engine's own limit is the max_batch_size at the top level."
        yield DOUBTFUL_ENGINE_ARGUMENT.at(model, file.place("triton_config"), message, help)
    if not decoupled:
        yield NO_STREAMING.at(model, file.place("decoupled"), "The model can't stream.", "Write decoupled: true.")


def _check_arguments(model: Model, file: EngineFile) -> Diagnostics:
    for key in (key for key in file.values if key not in known.LLM_ARGUMENTS):
        typos = (name for name in sorted(known.LLM_ARGUMENTS) if is_typo(key, name))
        if meant := known.LLM_SYNONYMS.get(key) or next(typos, None):
            message = f"The LLM API has no argument '{key}'."
            yield UNKNOWN_ENGINE_ARGUMENT.at(model, file.place(key), message, f"Did you mean '{meant}'?")
    for key in (key for key in _POSITIVE if file.values.get(key) is not None and not file.count(key)):
        message = f"{key} is {file.values[key]!r}."
        yield INVALID_ENGINE_ARGUMENT.at(model, file.place(key), message, "Write a whole number above 0.")
    cache = file.values.get("kv_cache_config")
    share = cache.get("free_gpu_memory_fraction") if isinstance(cache, dict) else None
    if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
        message, place = f"free_gpu_memory_fraction is {share!r}.", file.place("free_gpu_memory_fraction")
        yield INVALID_ENGINE_ARGUMENT.at(model, place, message, "Write a share from 0 to 1, such as 0.9.")
    if file.count("max_batch_size") == 1:
        message = "max_batch_size is 1, so each request waits for the last token of the one before."
        yield CONTINUOUS_BATCHING_OFF.at(model, file.place("max_batch_size"), message, "Raise it, or remove it.")


def _check_helpers(model: Model, folder: Path) -> Diagnostics:
    script = folder / "model.py"
    imports = exists(script) and re.search(rb"(?m)^(from|import) helpers\b", script.read_bytes())
    if imports and not exists(folder / "helpers.py"):
        message = "model.py imports helpers.py, which is not beside it."
        yield INVALID_ENGINE_FILE.at(model, script, message, "Copy it from the same checkout of TensorRT-LLM.")

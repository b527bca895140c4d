"""Triton's vLLM backend: its config, and the engine arguments of model.json."""

import json
import re
from pathlib import Path

from repotool.backends import vllm
from repotool.config.schema import parameter
from repotool.llm import vllm_arguments as known
from repotool.llm.engine_file import EngineFile
from repotool.llm.tenancy import device_lists
from repotool.repository.folders import exists
from repotool.repository.model import Model
from repotool.spelling import did_you_mean, near_miss
from repotool.units import counted
from repotool.validate.rule import Diagnostics, setting
from repotool.validate.rules.backend import IGNORED_PARAMETER
from repotool.validate.rules.language_models import (
    CONTINUOUS_BATCHING_OFF,
    DOUBTFUL_ENGINE_ARGUMENT,
    ENGINE_CONFLICT,
    INVALID_ENGINE_ARGUMENT,
    INVALID_ENGINE_FILE,
    UNKNOWN_ENGINE_ARGUMENT,
    check_checkpoint,
    check_path,
    gpu_groups,
    read_arguments,
)

_PARAMETERS = ("REPORT_CUSTOM_METRICS", "ENABLE_VLLM_HEALTH_CHECK", "GPU_DEVICE_IDS")
_POSITIVE = ("max_num_seqs", "max_num_batched_tokens", "tensor_parallel_size", "pipeline_parallel_size", "block_size")


def check_vllm(model: Model, path: Path | None) -> Diagnostics:
    """`path` is a version's model.json, where it has one."""
    yield from _check_config(model)
    if path is None:
        return
    file, faults = read_arguments(model, path)
    yield from faults
    if file is None:
        return
    for key, value in file.values.items():
        if key in known.ever_taken():
            yield from _check_release(model, file, key, key)
            yield from _check_value(model, file, key, value)
        else:
            yield from _unknown(model, file, key)
    yield from check_checkpoint(model, file, "max_model_len")
    yield from _check_limits(model, file)
    yield from _check_gpus(model, file)
    if vllm.wants_adapters(file.values):
        yield from _check_adapters(model, file)


def _check_config(model: Model) -> Diagnostics:
    config = model.written
    if config.max_batch_size > 0:
        message = "vLLM batches by itself, and its backend refuses a max_batch_size above 0."
        help = "Write max_batch_size: 0. The engine's own limit is max_num_seqs, in model.json."
        yield ENGINE_CONFLICT.at(model, ("max_batch_size",), message, help, fix=setting(("max_batch_size",), None))
    is_said = config.HasField("model_transaction_policy") or not model.options.auto_complete
    if is_said and not config.model_transaction_policy.decoupled:
        where = ("model_transaction_policy", "decoupled")
        message = "The vLLM backend runs only in decoupled mode."
        yield ENGINE_CONFLICT.at(model, where, message, "Write decoupled: true.", fix=setting(where, True))
    for key in sorted(set(config.parameters) - set(_PARAMETERS)):
        meant = near_miss(key, _PARAMETERS, 0.85)
        if meant or key in known.ever_taken():
            help = f"Did you mean '{meant}'?" if meant else "It is an engine argument: move it to model.json."
            yield IGNORED_PARAMETER.at(model, ("parameters", key, "key"), f"The vllm backend ignores '{key}'.", help)


def _check_release(model: Model, file: EngineFile, key: str, name: str) -> Diagnostics:
    """Only a release whose vLLM is known makes it certain."""
    release = model.options.triton_release
    held = known.version_in(release)
    version = held or known.newest_in_triton()
    if name not in version.takes:
        message = (
            f"vLLM {version.number}, in Triton {release if held else version.releases[-1]}, doesn't take '{name}'."
        )
        refusal = UNKNOWN_ENGINE_ARGUMENT if name == key else INVALID_ENGINE_ARGUMENT
        yield (refusal if held else DOUBTFUL_ENGINE_ARGUMENT).at(
            model, file.place(key), message, known.where_taken(name)
        )


def _unknown(model: Model, file: EngineFile, key: str) -> Diagnostics:
    message, names = f"vLLM has no engine argument '{key}'.", known.newest_in_triton().takes
    meant = known.SYNONYMS.get(key) or near_miss(key.lstrip("-").replace("-", "_"), names, 0.75)
    help = f"Did you mean '{meant}'?" if meant else "Remove it."
    help = "It is a sampling parameter: clients send it with each request." if key in known.SAMPLING else help
    yield UNKNOWN_ENGINE_ARGUMENT.at(model, file.place(key), message, help)


def _check_value(model: Model, file: EngineFile, key: str, value: object) -> Diagnostics:
    if value is None:
        return
    place, message, text = file.place(key), f"{key} is {json.dumps(value)[:80]}.", str(value).lower()
    if expected := _expected(key, value):
        yield INVALID_ENGINE_ARGUMENT.at(model, place, message, expected)
    elif key in known.FLAGS and value == "false":
        help = "Write false without quotes: where vLLM doesn't convert it, any text counts as true."
        yield DOUBTFUL_ENGINE_ARGUMENT.at(model, place, message, help)
    elif f"{key}={text}" in known.ever_taken():
        yield from _check_release(model, file, key, f"{key}={text}")
    elif (choices := _choices(key)) and text not in choices:
        message += " vLLM has no such value, unless a plug-in adds it."
        yield DOUBTFUL_ENGINE_ARGUMENT.at(model, place, message, did_you_mean(text, choices))


def _choices(key: str) -> frozenset[str]:
    listed = (name.partition("=")[2] for name in known.ever_taken() if name.startswith(f"{key}="))
    return known.QUANTIZATIONS if key == "quantization" else frozenset(listed)


def _expected(key: str, value: object) -> str | None:
    """What to write instead. vLLM converts numbers and truth values that are written as text."""
    text = str(value).lower()
    if key in known.FLAGS and text not in ("true", "false", "0", "1"):
        return "Write true or false."
    if key in _POSITIVE and not known.parse_length(value):
        return "Write a whole number above 0."
    if key == "max_model_len" and not (known.parse_length(value) or value == -1):
        return "Write a number of tokens, or -1 for the most that fit."
    if key in known.WHOLE_NUMBERS and not re.fullmatch(r"-?\d+(\.0)?", text):
        return "Write a whole number."
    if key == "gpu_memory_utilization" and not (re.fullmatch(r"\d*\.?\d+", text) and 0 < float(text) <= 1):
        return "Write a share of the GPU's memory, above 0 and at most 1, such as 0.9."
    if key == "dtype" and text not in known.DTYPES:
        return f"Write one of {', '.join(sorted(known.DTYPES))}. FP8 and INT8 go under quantization."
    return None


def _check_limits(model: Model, file: EngineFile) -> Diagnostics:
    sequences, tokens, length = map(file.count, ("max_num_seqs", "max_num_batched_tokens", "max_model_len"))
    if sequences == 1:
        message = "max_num_seqs is 1, so each request waits for the last token of the one before."
        yield CONTINUOUS_BATCHING_OFF.at(model, file.place("max_num_seqs"), message, "Raise it, or remove it.")
    whole_prompts = length if file.values.get("enable_chunked_prefill") is False else None
    for key, least in (("max_num_seqs", sequences), ("max_model_len", whole_prompts)):
        if tokens and least and tokens < least:
            message = f"max_num_batched_tokens is {tokens}, below {key}, {least}."
            help = f"Write at least {least}{', or turn on enable_chunked_prefill' if key == 'max_model_len' else ''}."
            yield INVALID_ENGINE_ARGUMENT.at(model, file.place("max_num_batched_tokens"), message, help)


def _check_gpus(model: Model, file: EngineFile) -> Diagnostics:
    span = (file.count("tensor_parallel_size") or 1) * (file.count("pipeline_parallel_size") or 1)
    for where in gpu_groups(model) if span > 1 else ():
        message = f"model.json spreads the model over {span} GPUs, and the backend refuses that for KIND_GPU."
        yield ENGINE_CONFLICT.at(model, where, message, "Write instance_group [ { count: 1, kind: KIND_MODEL } ].")
    if text := parameter(model.config, "GPU_DEVICE_IDS"):
        (gpus, *more), where = device_lists(text) or [[]], ("parameters", "GPU_DEVICE_IDS", "value")
        if more or not gpus or len(set(gpus)) < len(gpus) or span not in (1, len(gpus)):
            help = f'List {counted(span, "different GPU")}, such as "{",".join(map(str, range(min(span, 8))))}".'
            yield ENGINE_CONFLICT.at(model, where, f"GPU_DEVICE_IDS is '{text}'.", help)


def _check_adapters(model: Model, file: EngineFile) -> Diagnostics:
    path = file.path.with_name(vllm.ADAPTERS_FILE)
    if not exists(path):
        message = f"enable_lora is on, and there is no {vllm.ADAPTERS_FILE} beside model.json."
        yield INVALID_ENGINE_FILE.at(model, file.place("enable_lora"), message, 'Write one: {"NAME": "/path"}.')
        return
    adapters, faults = read_arguments(model, path)
    yield from faults
    for name, location in adapters.values.items() if adapters else ():
        assert adapters is not None
        yield from check_path(model, adapters.place(name), str(location), "adapter")

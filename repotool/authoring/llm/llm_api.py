"""A model on TensorRT-LLM's LLM API: NVIDIA's own Python model, and a model.yaml for it."""

from pathlib import Path

import yaml

from repotool.authoring.drafting import Draft
from repotool.authoring.llm.options import (
    LlmOptions,
    locate_tokenizer,
    location_notes,
    needs_quantizing,
    require_possible,
)
from repotool.backends.tensorrtllm import ENGINE_FILE
from repotool.config import parse_config, read_config_text, rewrite_config
from repotool.errors import RepotoolError
from repotool.llm.checkpoint import Checkpoint
from repotool.precision import Precision
from repotool.repository.model import CONFIG_FILE

_TEMPLATE = Path("all_models/llmapi/tensorrt_llm")
# In a clone of TensorRT-LLM, in one of tensorrtllm_backend, and under /app in NVIDIA's image.
_PARENTS = ("triton_backend", "tensorrt_llm/triton_backend", "")
_CHECKOUT_HELP = (
    "Give --checkout DIR: a clone of https://github.com/NVIDIA/TensorRT-LLM at your Triton image's release, "
    "or /app inside that image."
)
_CACHE_TYPES = {Precision.FP8: "fp8", Precision.FP4: "nvfp4"}


def draft_llm_api(checkpoint: Checkpoint, name: str, options: LlmOptions, checkout: Path | None) -> Draft:
    require_possible(checkpoint, options)
    arguments = _arguments(checkpoint, options)
    template = _find_template(checkout)
    text = read_config_text(template / CONFIG_FILE)
    config = parse_config(text, str(template / CONFIG_FILE))
    config.name = name
    files: dict[str, Path | str] = {script.name: script for script in sorted((template / "1").glob("*.py"))}
    files[ENGINE_FILE] = (
        "# Arguments of tensorrt_llm.LLM, which batches in flight by itself.\n"
        + yaml.safe_dump(arguments, sort_keys=False, allow_unicode=True)
        + "\n# model.py gives these to Triton, so they stay out of config.pbtxt. Streaming needs decoupled mode.\n"
        + yaml.safe_dump({"triton_config": {"max_batch_size": 0, "decoupled": True}}, sort_keys=False)
    )
    notes = (*location_notes(checkpoint), f"The Python files are NVIDIA's, from {template}, under their own licence.")
    return Draft(name, rewrite_config(text, config), files, notes)


def _find_template(checkout: Path | None) -> Path:
    if checkout is None:
        raise RepotoolError(
            "The LLM API layout runs NVIDIA's own model.py, which repotool doesn't ship.", _CHECKOUT_HELP
        )
    for folder in (*(checkout / parent / _TEMPLATE for parent in _PARENTS), checkout):
        if (folder / "1/model.py").is_file() and (folder / CONFIG_FILE).is_file():
            return folder
    raise RepotoolError(f"{checkout} holds no {_TEMPLATE}/1/model.py.", _CHECKOUT_HELP)


def _arguments(checkpoint: Checkpoint, options: LlmOptions) -> dict[str, object]:
    precision, cache = options.precision, options.cache_precision
    if needs_quantizing(checkpoint, precision):
        raise RepotoolError(
            f"TensorRT-LLM takes {precision} weights only from a checkpoint that is already quantized, and "
            f"{checkpoint.location} is not.",
            "Give a checkpoint from NVIDIA's Model Optimizer, or an engine built from one.",
        )
    if cache and cache not in _CACHE_TYPES:
        raise RepotoolError(
            f"The LLM API can't be given a KV cache in {cache}.",
            "Give fp8 or fp4, or leave it out for the model's own type. An INT8 cache needs a built engine.",
        )
    wanted = {
        "model": checkpoint.location,
        "tokenizer": options.tokenizer and locate_tokenizer(options.tokenizer),
        "backend": "pytorch",
        "dtype": precision and precision.torch_name,
        "tensor_parallel_size": options.tensor_parallel or 1,
        "max_seq_len": options.max_length,
        "max_batch_size": options.max_sequences,
        "kv_cache_config": {"free_gpu_memory_fraction": 0.9} | ({"dtype": _CACHE_TYPES[cache]} if cache else {}),
    }
    return {key: value for key, value in wanted.items() if value} | options.typed_settings()

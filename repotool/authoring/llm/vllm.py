"""A model for Triton's vLLM backend."""

import json

from repotool.authoring.drafting import Draft
from repotool.authoring.llm.options import (
    LlmOptions,
    locate_tokenizer,
    location_notes,
    needs_quantizing,
    require_possible,
)
from repotool.backends import vllm
from repotool.config import ModelConfig, model_config_pb2, render_config
from repotool.config.render import Comments
from repotool.errors import RepotoolError
from repotool.llm.checkpoint import Checkpoint
from repotool.llm.vllm_arguments import ever_taken, newest_in_triton, versions, where_taken
from repotool.precision import Precision
from repotool.spelling import did_you_mean

# vLLM refuses to start unless its cache holds one sequence of this length, and many models allow 128,000 tokens.
_DEFAULT_LENGTH = 8192
_CACHE_TYPES = {Precision.FP8: "fp8", Precision.INT8: "int8_per_token_head", Precision.INT4: "int4_per_token_head"}


def draft_vllm(checkpoint: Checkpoint, name: str, options: LlmOptions) -> Draft:
    require_possible(checkpoint, options)
    if unknown := sorted(set(options.settings) - ever_taken()):
        help = did_you_mean(unknown[0], newest_in_triton().takes)
        raise RepotoolError(f"vLLM has no engine argument '{unknown[0]}'.", help)
    own_length = checkpoint.architecture.max_length
    wanted = {
        "model": checkpoint.location,
        "tokenizer": options.tokenizer and locate_tokenizer(options.tokenizer),
        **_precision_arguments(checkpoint, options),
        "max_model_len": options.max_length or (own_length and min(own_length, _DEFAULT_LENGTH)),
        "max_num_seqs": options.max_sequences,
        "tensor_parallel_size": options.tensor_parallel,
        "gpu_memory_utilization": 0.9,
    }
    arguments = {key: value for key, value in wanted.items() if value} | options.typed_settings()
    notes = list(location_notes(checkpoint))
    written = {*arguments, *(f"{key}={value}" for key, value in arguments.items())} & ever_taken()
    limited = sorted(each for each in written if not all(each in version.takes for version in versions()))
    notes += [f"Not every vLLM takes {each}. {where_taken(each)}" for each in limited]
    if own_length and arguments.get("max_model_len") == _DEFAULT_LENGTH < own_length:
        notes.append(f"Sequences are limited to {_DEFAULT_LENGTH} tokens; --max-length allows up to {own_length}.")
    if "auto_map" in checkpoint.config and "trust_remote_code" not in arguments:
        notes.append("The model brings its own code. If vLLM needs it, read it and add --set trust_remote_code=true.")
    if arguments.get("quantization") == "fp8":
        notes.append('"fp8" works on old and new releases of vLLM; new ones would rather have "fp8_per_tensor".')
    text = json.dumps(arguments, indent=2, ensure_ascii=False) + "\n"
    return Draft(name, _config_text(name), {vllm.ENGINE_FILE: text}, tuple(notes))


def _precision_arguments(checkpoint: Checkpoint, options: LlmOptions) -> dict[str, object]:
    precision, cache = options.precision, options.cache_precision
    quantizes = needs_quantizing(checkpoint, precision)
    if quantizes and precision is not Precision.FP8:
        raise RepotoolError(
            f"vLLM takes {precision} weights only from a checkpoint that is already quantized, and "
            f"{checkpoint.location} is not.",
            "Give such a checkpoint (llm-compressor makes them), or --precision fp8, which vLLM applies as it loads.",
        )
    if cache in (Precision.FP32, Precision.FP4):
        raise RepotoolError(f"--kv-precision {cache} is not one of vLLM's.", "Give fp16, bf16, fp8, int8 or int4.")
    return {
        "dtype": precision and precision.torch_name,
        "quantization": "fp8" if quantizes else None,
        "kv_cache_dtype": cache and (cache.torch_name or _CACHE_TYPES[cache]),
    }


def _config_text(name: str) -> str:
    config = ModelConfig(name=name, backend=vllm.SPEC.name)
    config.model_transaction_policy.decoupled = True
    config.instance_group.add(count=1, kind=model_config_pb2.ModelInstanceGroup.KIND_MODEL)
    comments: Comments = {
        (): f"The engine's arguments are in 1/{vllm.ENGINE_FILE}. The backend adds the inputs and outputs.",
        ("max_batch_size",): "vLLM batches continuously by itself, so Triton must not.",
        ("model_transaction_policy",): "Lets a request be answered token by token.",
        ("instance_group",): "vLLM chooses its own GPUs.",
    }
    return render_config(config, comments)

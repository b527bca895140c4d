"""A built TensorRT-LLM engine, between a tokenizer and a detokenizer, in an ensemble that takes text."""

from collections.abc import Mapping
from typing import NamedTuple

from repotool.authoring.drafting import Draft
from repotool.authoring.llm.options import LlmOptions, locate_tokenizer
from repotool.authoring.scaffolds import render_template
from repotool.backends import ENSEMBLE, python, tensorrtllm
from repotool.config import ModelConfig, model_config_pb2, render_config
from repotool.config.render import Comments
from repotool.errors import RepotoolError
from repotool.llm.built_engine import BuiltEngine
from repotool.llm.tensorrtllm_arguments import PARAMETERS
from repotool.precision import precision_named
from repotool.spelling import did_you_mean

_DEFAULT_BATCH = 64


class _DeclaredTensor(NamedTuple):
    data_type: str
    dims: tuple[int, ...] = (1,)
    optional: bool = False


_TEXT = _DeclaredTensor("TYPE_STRING")
_INTEGER = _DeclaredTensor("TYPE_INT32")
_TOKENS = {
    "input_ids": _DeclaredTensor("TYPE_INT32", (-1,)),
    "input_lengths": _INTEGER,
    "end_id": _INTEGER,
    "pad_id": _INTEGER,
}
_GENERATED = {
    "output_ids": _DeclaredTensor("TYPE_INT32", (-1, -1)),
    "sequence_length": _DeclaredTensor("TYPE_INT32", (-1,)),
}
_TEXT_OUTPUT = {"text_output": _DeclaredTensor("TYPE_STRING", (-1,))}
# What clients pass straight to the engine. The ensemble's names are those of NVIDIA's own ensemble.
_ENGINE_NAMES = {
    "max_tokens": "request_output_len",
    "stream": "streaming",
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
}
_CONTROLS = {
    "max_tokens": _INTEGER,
    "stream": _DeclaredTensor("TYPE_BOOL", optional=True),
    **dict.fromkeys(["min_tokens", "top_k"], _DeclaredTensor("TYPE_INT32", optional=True)),
    **dict.fromkeys(
        ["temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty"],
        _DeclaredTensor("TYPE_FP32", optional=True),
    ),
    "seed": _DeclaredTensor("TYPE_UINT64", optional=True),
}


def draft_engine_pipeline(engine: BuiltEngine, name: str, options: LlmOptions) -> list[Draft]:
    """The ensemble comes first."""
    require_as_built(engine, options)
    if options.tokenizer is None:
        raise RepotoolError(
            "An engine holds no tokenizer.", "Give --tokenizer the Hugging Face name or folder that it was built from."
        )
    if unknown := sorted(set(options.settings) - PARAMETERS):
        raise RepotoolError(f"The backend has no parameter '{unknown[0]}'.", did_you_mean(unknown[0], PARAMETERS))
    tokenizer = locate_tokenizer(options.tokenizer)
    rows = options.max_sequences or engine.max_batch_size or _DEFAULT_BATCH
    first = _python_step(f"{name}_tokenizer", rows, {"text_input": _TEXT}, _TOKENS, tokenizer)
    middle = _engine_step(f"{name}_engine", rows, engine, tokenizer, options.settings)
    last = _python_step(f"{name}_detokenizer", rows, _GENERATED, _TEXT_OUTPUT, tokenizer)
    notes = [f"The engine stays in {engine.folder}; the server must see it under that path."]
    if engine.gpus > 1:
        notes.append(f"The engine spans {engine.gpus} GPUs: start Triton with NVIDIA's launch_triton_server.py.")
    comments: Comments = {
        ("max_batch_size",): "The rows in one request. The engine batches requests in flight by itself.",
        ("instance_group",): "KIND_CPU, though it runs on GPUs: the backend places the engine.",
    }
    return [
        Draft(name, render_config(_ensemble(name, rows, [first, middle, last])), {".gitkeep": ""}, tuple(notes)),
        Draft(first.name, render_config(first), {"model.py": render_template("tokenizer.py.jinja")}),
        Draft(middle.name, render_config(middle, comments), {".gitkeep": ""}),
        Draft(last.name, render_config(last), {"model.py": render_template("detokenizer.py.jinja")}),
    ]


def require_as_built(engine: BuiltEngine, options: LlmOptions) -> None:
    weights, cache = (precision_named(each or engine.model.get("dtype")) for each in engine.quantization)
    fixed = {
        "--precision": (options.precision, weights),
        "--kv-precision": (options.cache_precision, cache),
        "--tensor-parallel": (options.tensor_parallel, engine.tensor_parallel),
        "--max-length": (options.max_length, engine.max_length),
    }
    for flag, (wanted, built) in fixed.items():
        if wanted not in (None, built):
            raise RepotoolError(
                f"{flag} is {wanted}, and the engine in {engine.folder} was built with {built}.",
                "Leave the flag out, or build the engine again.",
            )


def _config(
    name: str, rows: int, inputs: Mapping[str, _DeclaredTensor], outputs: Mapping[str, _DeclaredTensor]
) -> ModelConfig:
    config = ModelConfig(name=name, max_batch_size=rows)
    for key, tensor in inputs.items():
        config.input.add(name=key, data_type=tensor.data_type, dims=tensor.dims, optional=tensor.optional)
    for key, tensor in outputs.items():
        config.output.add(name=key, data_type=tensor.data_type, dims=tensor.dims)
    return config


def _on_cpu(config: ModelConfig, backend: str, parameters: Mapping[str, str]) -> ModelConfig:
    config.backend = backend
    config.dynamic_batching.SetInParent()
    config.instance_group.add(count=1, kind=model_config_pb2.ModelInstanceGroup.KIND_CPU)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return config


def _python_step(
    name: str, rows: int, inputs: Mapping[str, _DeclaredTensor], outputs: Mapping[str, _DeclaredTensor], tokenizer: str
) -> ModelConfig:
    return _on_cpu(_config(name, rows, inputs, outputs), python.SPEC.name, {"tokenizer_dir": tokenizer})


def _engine_step(name: str, rows: int, engine: BuiltEngine, tokenizer: str, settings: Mapping[str, str]) -> ModelConfig:
    controls = {_ENGINE_NAMES.get(key, key): tensor for key, tensor in _CONTROLS.items()}
    config = _config(name, rows, _TOKENS | controls, _GENERATED)
    for tensor in config.input:
        if tensor.name == "input_ids":
            tensor.allow_ragged_batch = True
        else:
            tensor.reshape.SetInParent()
    config.model_transaction_policy.decoupled = True
    paged = str(engine.chunks_context).lower()
    parameters = dict.fromkeys(tensorrtllm.REQUIRED_PARAMETERS, "") | {
        "gpt_model_type": "inflight_fused_batching" if engine.batches_in_flight else "v1",
        "gpt_model_path": str(engine.folder),
        "tokenizer_dir": tokenizer,
        "exclude_input_in_output": "true",
        "kv_cache_free_gpu_mem_fraction": "0.9",
        "enable_chunked_context": paged,
        "enable_kv_cache_reuse": paged,
    }
    return _on_cpu(config, tensorrtllm.SPEC.name, parameters | dict(settings))


def _ensemble(name: str, rows: int, members: list[ModelConfig]) -> ModelConfig:
    config = _config(name, rows, {"text_input": _TEXT} | _CONTROLS, _TEXT_OUTPUT)
    config.platform = ENSEMBLE.name
    outer = {inner: key for key, inner in _ENGINE_NAMES.items()}
    for member in members:
        config.ensemble_scheduling.step.add(
            model_name=member.name,
            model_version=-1,
            input_map={tensor.name: outer.get(tensor.name, tensor.name) for tensor in member.input},
            output_map={tensor.name: tensor.name for tensor in member.output},
        )
    return config

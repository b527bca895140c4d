"""A built TensorRT-LLM engine, between a tokenizer and a detokenizer, in an ensemble that takes text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from repotool.authoring.drafting import Draft
from repotool.authoring.llm.options import LlmOptions, locate_tokenizer
from repotool.authoring.scaffolds import render_template
from repotool.backends import ENSEMBLE, python, tensorrtllm
from repotool.config import ModelConfig, model_config_pb2, render_config
from repotool.config.render import Comments
from repotool.errors import RepotoolError
from repotool.llm.built_engine import BuiltEngine
from repotool.llm.tensorrtllm_arguments import PARAMETERS
from repotool.repository.model import KEEP_TEXT
from repotool.spelling import did_you_mean
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec

_DEFAULT_BATCH = 64

_TEXT = [TensorSpec("text_input", DataType.BYTES, (1,))]
_TOKENS = [
    TensorSpec("input_ids", DataType.INT32, (-1,)),
    *(TensorSpec(name, DataType.INT32, (1,)) for name in ("input_lengths", "end_id", "pad_id")),
]
_GENERATED = [TensorSpec("output_ids", DataType.INT32, (-1, -1)), TensorSpec("sequence_length", DataType.INT32, (-1,))]
_TEXT_OUTPUT = [TensorSpec("text_output", DataType.BYTES, (-1,))]
# What clients pass straight to the engine. The ensemble's names are those of NVIDIA's own ensemble.
_ENGINE_NAMES = {
    "max_tokens": "request_output_len",
    "stream": "streaming",
    "top_k": "runtime_top_k",
    "top_p": "runtime_top_p",
}
_CONTROL_TYPES = {
    "max_tokens": DataType.INT32,
    "stream": DataType.BOOL,
    **dict.fromkeys(["min_tokens", "top_k"], DataType.INT32),
    **dict.fromkeys(["temperature", "top_p"], DataType.FP32),
    **dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], DataType.FP32),
    "seed": DataType.UINT64,
}
_CONTROLS = [TensorSpec(name, kind, (1,), optional=name != "max_tokens") for name, kind in _CONTROL_TYPES.items()]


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
    parameters = {"tokenizer_dir": tokenizer}
    first = _on_cpu(_config(f"{name}_tokenizer", rows, _TEXT, _TOKENS), python.SPEC.name, parameters)
    middle = _engine_step(f"{name}_engine", rows, engine, tokenizer, options.settings)
    last = _on_cpu(_config(f"{name}_detokenizer", rows, _GENERATED, _TEXT_OUTPUT), python.SPEC.name, parameters)
    notes = [f"The engine stays in {engine.folder}; the server must see it under that path."]
    if engine.gpus > 1:
        notes.append(f"The engine spans {engine.gpus} GPUs: start Triton with NVIDIA's launch_triton_server.py.")
    comments: Comments = {
        ("max_batch_size",): "The rows in one request. The engine batches requests in flight by itself.",
        ("instance_group",): "KIND_CPU, though it runs on GPUs: the backend places the engine.",
    }
    return [
        Draft(name, render_config(_ensemble(name, rows, [first, middle, last])), {".gitkeep": KEEP_TEXT}, tuple(notes)),
        Draft(first.name, render_config(first), {"model.py": render_template("tokenizer.py.jinja")}),
        Draft(middle.name, render_config(middle, comments), {".gitkeep": KEEP_TEXT}),
        Draft(last.name, render_config(last), {"model.py": render_template("detokenizer.py.jinja")}),
    ]


def require_as_built(engine: BuiltEngine, options: LlmOptions) -> None:
    fixed = {
        "--precision": (options.precision, engine.precision),
        "--kv-precision": (options.cache_precision, engine.cache_precision),
        "--tensor-parallel": (options.tensor_parallel, engine.tensor_parallel),
        "--max-length": (options.max_length, engine.max_length),
    }
    for flag, (wanted, built) in fixed.items():
        if wanted not in (None, built):
            raise RepotoolError(
                f"{flag} is {wanted}, and the engine in {engine.folder} was built with {built}.",
                "Leave the flag out, or build the engine again.",
            )


def _config(name: str, rows: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> ModelConfig:
    config = ModelConfig(name=name, max_batch_size=rows)
    for spec in inputs:
        config.input.add(name=spec.name, data_type=spec.datatype.config_name, dims=spec.shape, optional=spec.optional)
    for spec in outputs:
        config.output.add(name=spec.name, data_type=spec.datatype.config_name, dims=spec.shape)
    return config


def _on_cpu(config: ModelConfig, backend: str, parameters: Mapping[str, str]) -> ModelConfig:
    config.backend = backend
    config.dynamic_batching.SetInParent()
    config.instance_group.add(count=1, kind=model_config_pb2.ModelInstanceGroup.KIND_CPU)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return config


def _engine_step(name: str, rows: int, engine: BuiltEngine, tokenizer: str, settings: Mapping[str, str]) -> ModelConfig:
    controls = [replace(spec, name=_ENGINE_NAMES.get(spec.name, spec.name)) for spec in _CONTROLS]
    config = _config(name, rows, _TOKENS + controls, _GENERATED)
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
    config = _config(name, rows, _TEXT + _CONTROLS, _TEXT_OUTPUT)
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

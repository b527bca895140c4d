"""The vLLM backend."""

from repotool.backends.releases import VLLM_IMAGE
from repotool.backends.spec import BackendSpec, EngineArguments, EngineSpec
from repotool.config import ModelConfig, copy_config

ENGINE_FILE = "model.json"
ADAPTERS_FILE = "multi_lora.json"

ENGINE = EngineSpec(
    EngineArguments(ENGINE_FILE, "max_num_seqs", "max_num_batched_tokens", "max_model_len", chunks_prefill=True),
    package="vllm",
    gpus_parameter="GPU_DEVICE_IDS",
    follows_instance_group=True,
    reserves_memory=True,
)
SPEC = BackendSpec(
    "vllm",
    "vLLM",
    choose_file=lambda config: (ENGINE_FILE, None),
    engine=ENGINE,
    needs_gpu=True,
    images=(VLLM_IMAGE,),
    uses_shared_memory=True,
)

# Each tensor's type and its one dimension. Every input but the first is optional.
INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "image": ("TYPE_STRING", -1),
    "stream": ("TYPE_BOOL", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
    "return_finish_reason": ("TYPE_BOOL", 1),
    "return_cumulative_logprob": ("TYPE_BOOL", 1),
    "return_logprobs": ("TYPE_BOOL", 1),
    "return_num_input_tokens": ("TYPE_BOOL", 1),
    "return_num_output_tokens": ("TYPE_BOOL", 1),
    "embedding_request": ("TYPE_STRING", 1),
}
OUTPUTS = {
    "text_output": ("TYPE_STRING", -1),
    "finish_reason": ("TYPE_STRING", -1),
    "cumulative_logprob": ("TYPE_FP32", -1),
    "logprobs": ("TYPE_STRING", -1),
    "num_input_tokens": ("TYPE_UINT32", 1),
    "num_output_tokens": ("TYPE_UINT32", -1),
}


def completed(config: ModelConfig) -> ModelConfig:
    """A copy in decoupled mode, with each of the backend's tensors that the config doesn't name."""
    config = copy_config(config)
    config.model_transaction_policy.decoupled = True
    inputs, outputs = {entry.name for entry in config.input}, {entry.name for entry in config.output}
    for name, (data_type, size) in INPUTS.items():
        if name not in inputs:
            config.input.add(name=name, data_type=data_type, dims=[size], optional=name != "text_input")
    for name, (data_type, size) in OUTPUTS.items():
        if name not in outputs:
            config.output.add(name=name, data_type=data_type, dims=[size])
    return config


def wants_adapters(arguments: dict[str, object]) -> bool:
    return str(arguments.get("enable_lora")).lower() == "true"

"""TensorRT-LLM's two layouts: a Python model on the LLM API, and a built engine under the `tensorrtllm` backend."""

from pathlib import Path

from repotool.backends import python
from repotool.backends.releases import TENSORRT_LLM_IMAGE
from repotool.backends.spec import BackendSpec, EngineArguments, EngineSpec
from repotool.config import ModelConfig

ENGINE_FILE = "model.yaml"
# The C++ backend reads these without a default, so each must be in the config, if only as an empty string.
REQUIRED_PARAMETERS = ("gpt_model_type", "tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend")
_MOST_SCRIPT_BYTES = 1 << 20

ENGINE = EngineSpec(
    EngineArguments(ENGINE_FILE, "max_batch_size", "max_num_tokens", "max_seq_len", chunks_prefill=False),
    package="tensorrt_llm",
    gpus_parameter="gpu_device_ids",
)
SPEC = BackendSpec(
    "tensorrtllm",
    "TensorRT-LLM",
    engine=ENGINE,
    needs_gpu=True,
    images=(TENSORRT_LLM_IMAGE,),
    built_for_one_release=True,
    uses_shared_memory=True,
)


def uses_llm_api(config: ModelConfig, version_folder: Path) -> bool:
    """Whether this is NVIDIA's Python model for the LLM API, which reads model.yaml."""
    names = {tensor.name for tensor in config.input}
    if config.backend != python.SPEC.name or "text_input" not in names:
        return False
    try:
        with (version_folder / "model.py").open("rb") as file:
            script = file.read(_MOST_SCRIPT_BYTES)
    except OSError:
        return any(name.startswith("sampling_param_") for name in names)
    return b"tensorrt_llm" in script and ENGINE_FILE.encode() in script


def runs_engine(config: ModelConfig) -> bool:
    """NVIDIA's template for an engine also runs under the Python backend."""
    return config.backend == SPEC.name or (config.backend == python.SPEC.name and "gpt_model_type" in config.parameters)

"""Saying what a TensorRT-LLM model needs, where the embedded server can't run it."""

import importlib.util

from repotool.backends import backend_spec
from repotool.backends.tensorrtllm import SPEC, runs_engine
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.llm.requests import repeats_text

_HELP = (
    "Serve it from Triton's image for TensorRT-LLM (tritonserver:YY.MM-trtllm-python-py3), and measure it there with "
    "`--target URL`. To try the same checkpoint here, run `repotool init NAME --backend vllm`."
)


def require_runnable(config: ModelConfig) -> None:
    spec = backend_spec(config.backend)
    if spec is SPEC:
        raise RepotoolError(
            f"Model '{config.name}' needs an NVIDIA GPU and Triton's {SPEC.name} backend, of the TensorRT-LLM release "
            "that built its engine.",
            _HELP,
        )
    is_llm_api = spec.runs_script and repeats_text([tensor.name for tensor in config.input])
    has_own_environment = "EXECUTION_ENV_PATH" in config.parameters
    if (is_llm_api or runs_engine(config)) and not has_own_environment and not importlib.util.find_spec("tensorrt_llm"):
        raise RepotoolError(f"Model '{config.name}' needs an NVIDIA GPU and the package tensorrt_llm.", _HELP)

"""Which backend runs a model."""

from functools import cache

from embedded_server.backends import fil, onnx, openvino, pytorch, tensorrt
from embedded_server.backends.gpu_state import CHOOSING_GPUS
from embedded_server.backends.interface import Backend
from embedded_server.backends.native import NativeBackend
from embedded_server.backends.python.backend import PythonBackend
from embedded_server.backends.tensorrtllm import require_runnable
from embedded_server.backends.vllm.backend import VllmBackend
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.runtimes.onnx import can_use_gpu as onnx_can_use_gpu
from repotool.runtimes.pytorch import can_use_gpu as torch_can_use_gpu

BACKENDS: dict[str, Backend] = {
    "onnxruntime": NativeBackend(onnx.open_runtime, cache(onnx_can_use_gpu), onnx.has_fixed_cost),
    "pytorch": NativeBackend(pytorch.open_runtime, torch_can_use_gpu),
    "tensorrt": NativeBackend(tensorrt.open_runtime),
    "openvino": NativeBackend(openvino.open_runtime),
    "fil": NativeBackend(fil.open_runtime),
    "python": PythonBackend(),
    "vllm": VllmBackend(),
}


def find_backend(config: ModelConfig) -> Backend:
    """`config.backend` has been filled in from the platform or the file's name, where the user left it out."""
    require_runnable(config)
    if config.backend not in BACKENDS:
        raise RepotoolError(
            f"Model '{config.name}' needs the backend '{config.backend or config.platform}', "
            f"and the embedded server has only {', '.join(BACKENDS)}.",
            "Run it on Triton; `--target triton` or `--target URL` measures it there.",
        )
    return BACKENDS[config.backend]


def can_use_gpu(backend: Backend) -> bool:
    with CHOOSING_GPUS:
        return not isinstance(backend, NativeBackend) or backend.can_use_gpu()

"""What Triton's backends expect, one module each. Other code asks `Model.spec` or `backend_spec`, and not the name."""

from repotool.backends import dali, fil, onnxruntime, openvino, python, pytorch, tensorflow, tensorrt, tensorrtllm, vllm
from repotool.backends.spec import BackendSpec

# In the order in which Triton tries them for a config that names none.
_MODULES = (tensorflow, tensorrt, onnxruntime, openvino, pytorch, python, fil, dali, vllm, tensorrtllm)
# Published backends of which repotool knows only the name.
_OTHERS = ("fastertransformer", "hugectr", "hps", "paddle", "armnn_tflite", "identity", "repeat", "square")
_TEST_BACKENDS = ("sequence", "dyna_sequence", "iterative_sequence", "implicit_state", "query")

SPECS: dict[str, BackendSpec] = {module.SPEC.name: module.SPEC for module in _MODULES}
SPECS |= {name: BackendSpec(name) for name in (*_OTHERS, *_TEST_BACKENDS)}
ENSEMBLE = BackendSpec("ensemble", computes_on_gpu=False)  # A platform of Triton's core, and no backend.

INFERRED_KINDS = tuple(kind for spec in SPECS.values() if spec.is_inferred for kind in spec.kinds)
PLATFORM_BACKENDS = {kind.platform: kind.backend for kind in INFERRED_KINDS if kind.platform}


def backend_spec(name: str) -> BackendSpec:
    """A backend of the user's own gets the defaults."""
    return SPECS.get(name) or BackendSpec(name)

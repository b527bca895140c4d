"""What Triton knows about its backends by name."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from repotool.config import ModelConfig
from repotool.config.schema import parameter
from repotool.formats.signature import ModelFormat


@dataclass(frozen=True)
class Kind:
    """A kind of model that Triton recognizes by its file's name."""

    backend: str
    platform: str
    filename: str
    format: ModelFormat


# In the order in which Triton tries them. A backend's first entry is its default.
KINDS = (
    Kind("tensorflow", "tensorflow_savedmodel", "model.savedmodel", ModelFormat.TENSORFLOW),
    Kind("tensorflow", "tensorflow_graphdef", "model.graphdef", ModelFormat.TENSORFLOW),
    Kind("tensorrt", "tensorrt_plan", "model.plan", ModelFormat.TENSORRT),
    Kind("onnxruntime", "onnxruntime_onnx", "model.onnx", ModelFormat.ONNX),
    Kind("openvino", "", "model.xml", ModelFormat.OPENVINO),
    Kind("pytorch", "pytorch_libtorch", "model.pt", ModelFormat.TORCHSCRIPT),
    Kind("pytorch", "torch_aoti", "model.pt2", ModelFormat.TORCH_AOTI),
    Kind("python", "", "model.py", ModelFormat.PYTHON),
)
PLATFORM_BACKENDS = {kind.platform: kind.backend for kind in KINDS if kind.platform}
# FIL's `model_type`: the file that it looks for, and its format where repotool reads it.
FIL_TYPES = {
    "xgboost": ("xgboost.model", None),
    "xgboost_json": ("xgboost.json", ModelFormat.XGBOOST_JSON),
    "xgboost_ubj": ("xgboost.ubj", ModelFormat.XGBOOST_UBJ),
    "lightgbm": ("model.txt", ModelFormat.LIGHTGBM),
    "treelite_checkpoint": ("checkpoint.tl", None),
}
CHECKED_BACKENDS = frozenset({kind.backend for kind in KINDS} | {"fil"})
# Published backends whose model files repotool doesn't read.
OTHER_BACKENDS = frozenset(
    {"dali", "vllm", "tensorrtllm", "fastertransformer", "hugectr", "hps", "paddle", "armnn_tflite", "identity"}
    | {"repeat", "square", "sequence", "dyna_sequence", "iterative_sequence", "implicit_state", "query"}
)
_OTHER_FILES = {"dali": "model.dali", "vllm": "model.json"}
_OPENVINO_FORMATS = {".xml": ModelFormat.OPENVINO, ".onnx": ModelFormat.ONNX}


def kind_of(config: ModelConfig) -> Kind | None:
    kinds = [kind for kind in KINDS if kind.backend == config.backend]
    return next((kind for kind in kinds if kind.platform == config.platform), kinds[0] if kinds else None)


def model_file(config: ModelConfig) -> tuple[str | None, ModelFormat | None]:
    """The name that the backend looks for in a version's folder, and the format to read it as."""
    chosen = config.default_model_filename
    if config.backend == "fil":
        name, file_format = FIL_TYPES.get(parameter(config, "model_type") or "xgboost", (None, None))
        return chosen or name, file_format
    if config.backend in _OTHER_FILES:
        return (chosen if config.backend == "dali" else "") or _OTHER_FILES[config.backend], None
    kind = kind_of(config)
    if kind is None or (config.runtime == "model.py" and config.backend != "python"):
        return None, None  # The backend has a Python runtime, which makes its own choice of file.
    if config.backend == "openvino":
        return chosen or kind.filename, _OPENVINO_FORMATS.get(PurePosixPath(chosen or kind.filename).suffix)
    return chosen or kind.filename, None if kind.format is ModelFormat.TENSORFLOW else kind.format

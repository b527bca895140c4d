"""From a path to a signature. Only the reader that is needed gets imported."""

import importlib
from pathlib import Path

from repotool.formats.opening import open_model_file
from repotool.formats.signature import ModelFormat, Signature

# The module of `repotool.formats` whose `read(file, path)` returns the Signature.
_READERS = {
    ModelFormat.ONNX: "onnx",
    ModelFormat.TENSORRT: "tensorrt_plan",
    ModelFormat.TORCHSCRIPT: "torch_archive",
    ModelFormat.TORCH_EXPORT: "torch_archive",
    ModelFormat.TORCH_AOTI: "torch_archive",
    ModelFormat.OPENVINO: "openvino",
    ModelFormat.XGBOOST_JSON: "trees",
    ModelFormat.XGBOOST_UBJ: "trees",
    ModelFormat.LIGHTGBM: "trees",
    ModelFormat.PYTHON: "python",
    ModelFormat.TENSORFLOW: "tensorflow",
}


def read_signature(path: Path, expected: ModelFormat | None = None) -> Signature:
    """Read a model file without loading weights or running code. Raises a kind of `ModelFileError`."""
    if path.is_dir():
        path = path / "model.onnx"
    with open_model_file(path) as file:
        module = importlib.import_module(f"repotool.formats.{_READERS[expected or ModelFormat.ONNX]}")
        signature: Signature = module.read(file, path)
        return signature

"""From a path to a signature. The content decides the format, and only that format's reader is imported."""

import importlib
import re
from pathlib import Path

from repotool.formats.errors import (
    EXPORT_ADVICE,
    MissingFileError,
    WrongFormatError,
    pickled_weights,
)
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
_HEAD = 4096
_MAGIC = {
    rb"PK\x03\x04": ModelFormat.TORCHSCRIPT,
    rb"[fpv]trt": ModelFormat.TENSORRT,
    rb"(\xef\xbb\xbf)?\s*(<\?xml.*?)?<net\b": ModelFormat.OPENVINO,
    rb'\s*\{\s*("version"\s*:\s*\[[^\]]*\]\s*,\s*)?"learner"': ModelFormat.XGBOOST_JSON,
    rb"\{(L.{8}|[iU].)learner": ModelFormat.XGBOOST_UBJ,
    rb"tree\s+version=": ModelFormat.LIGHTGBM,
}
# Formats that have no magic number, or only an undocumented one: their names vouch for them.
_SUFFIXES = {
    ".onnx": ModelFormat.ONNX,
    ".py": ModelFormat.PYTHON,
    ".plan": ModelFormat.TENSORRT,
    ".engine": ModelFormat.TENSORRT,
    ".trt": ModelFormat.TENSORRT,
    ".pb": ModelFormat.TENSORFLOW,
    ".graphdef": ModelFormat.TENSORFLOW,
}
_WITHOUT_MAGIC = frozenset(_SUFFIXES.values())
_INSIDE_FOLDER = {ModelFormat.ONNX: "model.onnx", ModelFormat.TENSORFLOW: "saved_model.pb"}
_OLD_TORCH_SAVE = rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46"
# What people have at hand in place of a model that Triton can load.
_STRANGERS = {
    rb"\x80[\x02-\x05]": (
        "a Python pickle, which is never loaded here",
        "Save it in its library's own format (save_model for XGBoost and LightGBM), or convert it to ONNX (skl2onnx).",
    ),
    rb'.{4}\0{4}\{\s*"': ("a safetensors file: weights, with no graph to run", EXPORT_ADVICE),
    rb"\x89HDF": ("an HDF5 file, as Keras writes", "Convert it to ONNX with tf2onnx."),
    rb".{4}TFL3": ("a TensorFlow Lite model", "Convert it: `python -m tf2onnx.convert --tflite FILE`."),
    rb".{4}ORTM": ("in ONNX Runtime's .ort format", "Use the .onnx file that it was made from."),
    rb"GGUF": ("a GGUF model, for llama.cpp", "Export the original model to ONNX, or serve it with the vLLM backend."),
    rb"binf": ("in XGBoost's old binary format", "Load it in XGBoost and call save_model('model.json')."),
    rb"\x1f\x8b": ("a gzip archive", "Unpack it first."),
    rb"(?i)\s*<(!doctype html|html)": ("a web page", "The download saved the page about the file. Fetch the raw file."),
}


def read_signature(path: Path, expected: ModelFormat | None = None) -> Signature:
    """As `read_declared_signature`, but that an ONNX file's outputs are as ONNX Runtime reports them."""
    signature = read_declared_signature(path, expected)
    if signature.format is not ModelFormat.ONNX:
        return signature
    from repotool.formats.onnx_session import with_session_outputs

    return with_session_outputs(signature)


def read_declared_signature(path: Path, expected: ModelFormat | None = None) -> Signature:
    """Read a model file, or its folder form, without loading weights or running code.

    Raises a kind of `ModelFileError`. With `expected`, any other format is a `WrongFormatError`, but for one
    difference that the caller must handle: a plain torch export passes for an AOTInductor package.
    """
    if path.is_dir():
        path = _file_in_folder(path, expected)
    with open_model_file(path) as file:
        model_format = _recognise(file.read(_HEAD), path, expected)
        file.seek(0)
        reader = importlib.import_module(f"repotool.formats.{_READERS[model_format]}")
        signature: Signature = reader.read(file, path)
    is_uncompiled = (signature.format, expected) == (ModelFormat.TORCH_EXPORT, ModelFormat.TORCH_AOTI)
    if expected and signature.format is not expected and not is_uncompiled:
        raise _other_format(path, signature.format.label, expected)
    return signature


def _file_in_folder(folder: Path, expected: ModelFormat | None) -> Path:
    names = [name for model_format, name in _INSIDE_FOLDER.items() if expected in (None, model_format)]
    for name in names:
        if (folder / name).exists() or (folder / name).is_symlink():
            return folder / name
    lacking = f" with no {' or '.join(names)} in it" if names else ""
    help = f"Put the model's file in it, named {names[0]}." if len(names) == 1 else "A model file is needed here."
    raise MissingFileError(folder, f"is a folder{lacking}.", help)


def _recognise(head: bytes, path: Path, expected: ModelFormat | None) -> ModelFormat:
    if expected is ModelFormat.PYTHON or (expected is None and path.suffix == ".py"):
        return ModelFormat.PYTHON
    for magic, model_format in _MAGIC.items():
        if re.match(magic, head, re.DOTALL):
            return model_format
    if re.match(_OLD_TORCH_SAVE, head, re.DOTALL):
        raise pickled_weights(path)
    for magic, (description, help) in _STRANGERS.items():
        if re.match(magic, head, re.DOTALL):
            raise WrongFormatError(path, f"is {description}.", help)
    claimed = expected or _SUFFIXES.get(path.suffix.lower())
    # Every ONNX writer begins with the IR version, in field 1, and follows it with another field.
    if claimed is not ModelFormat.TENSORFLOW and re.match(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", head):
        return ModelFormat.ONNX
    if claimed and claimed in _WITHOUT_MAGIC:
        return claimed
    if expected:
        raise _other_format(path, "unknown", expected)
    raise WrongFormatError(
        path,
        "is not a model file in a known format.",
        "Known are ONNX, TensorRT plans, TorchScript, .pt2, OpenVINO IR, XGBoost (JSON, UBJSON), LightGBM and Python.",
    )


def _other_format(path: Path, found: str, expected: ModelFormat) -> WrongFormatError:
    return WrongFormatError(
        path,
        f"is not in the format that was expected, {expected.label}: its format is {found}.",
        "Use the right file, or the backend and file name that go with this one.",
    )

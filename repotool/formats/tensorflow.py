"""TensorFlow models are recognised, so that they can be turned away with advice. Their signatures are not read."""

from pathlib import Path
from typing import BinaryIO

from repotool.formats.opening import file_size
from repotool.formats.signature import ModelFormat, Signature

SAVED_MODEL_FILE = "saved_model.pb"
CONVERSION_ADVICE = (
    "Triton dropped its TensorFlow backend in release 25.03. "
    "Convert the model: `python -m tf2onnx.convert --saved-model DIR --output model.onnx`."
)


def read(file: BinaryIO, path: Path) -> Signature:
    size = file_size(file)
    if path.name == SAVED_MODEL_FILE:
        size += sum(shard.stat().st_size for shard in path.parent.glob("variables/*") if shard.is_file())
    return Signature(path, ModelFormat.TENSORFLOW, inputs_known=False, outputs_known=False, weight_bytes=size)

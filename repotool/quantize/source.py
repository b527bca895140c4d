"""The ONNX model that is to be quantized or built, checked before any long work."""

from dataclasses import dataclass
from pathlib import Path

from repotool.authoring.batch_axis import Batching, choose_batching
from repotool.errors import RepotoolError
from repotool.formats.opening import data_file_faults
from repotool.formats.reading import read_signature
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec


@dataclass(frozen=True)
class Source:
    signature: Signature
    inputs: tuple[TensorSpec, ...]
    batching: Batching

    @property
    def batched(self) -> bool:
        return self.batching.max_batch_size > 0

    @property
    def path(self) -> Path:
        return self.signature.path


def model_files(signature: Signature) -> list[Path]:
    return [signature.path, *(signature.path.parent / each.location for each in signature.data_files)]


def open_source(path: Path, max_batch_size: int | None = None) -> Source:
    signature = read_signature(path, ModelFormat.ONNX)
    for fault in data_file_faults(signature):
        raise fault
    for tensor in (*signature.required_inputs, *signature.outputs):
        if tensor.unsupported or tensor.datatype is DataType.BYTES:
            raise RepotoolError(
                f"{path}: {tensor.name!r} is a {tensor.unsupported or 'string'}, which TensorRT has no type for.",
                "Export the numeric part of the model alone, and do the rest in another step of an ensemble.",
            )
    inputs = tuple(_input_spec(tensor, path) for tensor in signature.required_inputs)
    return Source(signature, inputs, choose_batching(signature, max_batch_size))


def _input_spec(tensor: ModelTensor, path: Path) -> TensorSpec:
    if tensor.datatype is None or tensor.shape is None:
        raise RepotoolError(
            f"{path} doesn't give the type and rank of input {tensor.name!r}, which TensorRT needs.",
            "Export it again with an example input.",
        )
    return TensorSpec(tensor.name, tensor.datatype, tensor.shape)

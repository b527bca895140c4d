"""The ONNX model that is to be quantized or built, checked before any long work."""

from dataclasses import dataclass
from pathlib import Path

from repotool.authoring.batch_axis import DEFAULT_MAX_BATCH_SIZE, Batching, choose_batching
from repotool.errors import RepotoolError
from repotool.formats.opening import data_file_faults
from repotool.formats.ragged import is_ragged
from repotool.formats.reading import read_signature
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.graphs.files import load_graph, save_graph
from repotool.graphs.ragged import Padding, padding_of, with_padded_inputs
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
    return Source(
        signature, inputs, Batching(0) if is_ragged(signature) else choose_batching(signature, max_batch_size)
    )


def without_padding(source: Source, scratch: Path, max_batch_size: int | None = None) -> tuple[Source, Padding | None]:
    """For a ragged model, the encoder inside it, which takes rows as every other model does."""
    if not is_ragged(source.signature):
        return source, None
    (folder := scratch / "encoder").mkdir()
    graph = load_graph(source.path, folder)
    save_graph(with_padded_inputs(graph), folder / source.path.name)
    return open_source(folder / source.path.name, max_batch_size or DEFAULT_MAX_BATCH_SIZE), padding_of(graph)


def _input_spec(tensor: ModelTensor, path: Path) -> TensorSpec:
    if tensor.datatype is None or tensor.shape is None:
        raise RepotoolError(
            f"{path} doesn't give the type and rank of input {tensor.name!r}, which TensorRT needs.",
            "Export it again with an example input.",
        )
    return TensorSpec(tensor.name, tensor.datatype, tensor.shape)

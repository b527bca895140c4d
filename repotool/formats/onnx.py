"""The signature that an ONNX file declares, read from the wire format: no weight is loaded, and no library."""

import itertools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from repotool.formats.errors import DamagedFileError, WrongFormatError
from repotool.formats.onnx_wire import (
    ELEMENT_TYPES,
    EXTERNAL,
    AttributeField,
    GraphField,
    ModelField,
    NodeField,
    TensorField,
    external_entries,
    is_long_list,
    may_hold_weights,
    read_value_info,
    tensor_dims,
)
from repotool.formats.opening import COPY_AGAIN, file_size
from repotool.formats.protobuf_wire import ByteRange, OverrunError, WireError, integer, text
from repotool.formats.signature import ModelFormat, ModelTensor, Signature, WeightsFile

_DEEPEST_SUBGRAPH = 32  # protobuf itself stops at 100 levels of messages, and a subgraph takes three.
_FIRST_IR_WITH_OVERRIDES = 4


@dataclass
class _WeightTotals:
    size: int = 0
    count: int = 0
    sizes_needed: dict[str, int] = field(default_factory=dict)


def read(file: BinaryIO, path: Path) -> Signature:
    model = ByteRange(file, 0, file_size(file))
    try:
        signature = _read_model(model, path)
    except WireError as error:
        if not _looks_like_onnx(file):
            raise _not_onnx(path) from error
        if isinstance(error, OverrunError) and error.end > model.end:
            fault = f"is truncated: it has {model.size:,} bytes, and its content runs on to byte {error.end:,}."
            raise DamagedFileError(path, fault, COPY_AGAIN) from error
        raise DamagedFileError(path, f"is a corrupt ONNX file: {error}.", COPY_AGAIN) from error
    return signature


def _looks_like_onnx(file: BinaryIO) -> bool:
    """ONNX has no magic number, but every writer begins with the IR version, a small number in field 1."""
    file.seek(0)
    head = file.read(2)
    return len(head) == 2 and head[0] == 0x08 and 0 < head[1] < 64


def _not_onnx(path: Path) -> WrongFormatError:
    return WrongFormatError(path, "is not an ONNX model.", "Check that it is the file that the exporter wrote.")


def _read_model(model: ByteRange, path: Path) -> Signature:
    values = model.last_values()
    graph, ir_version = values.get(ModelField.GRAPH), integer(values.get(ModelField.IR_VERSION))
    entries = [entry.last_values() for entry in model.parts(ModelField.OPSET)]
    opsets = {text(entry.get(1)) or "ai.onnx": integer(entry.get(2)) for entry in entries}
    if not isinstance(graph, ByteRange) or not opsets:
        if not _looks_like_onnx(model.file):
            raise _not_onnx(path)
        lacking = "opset" if isinstance(graph, ByteRange) else "graph"
        raise DamagedFileError(path, f"is truncated or incomplete: it has no {lacking}.", COPY_AGAIN)
    weights = _WeightTotals()
    inputs, outputs, initialized = _read_graph(graph, weights)
    if ir_version < _FIRST_IR_WITH_OVERRIDES:  # Until then, every initializer had to be listed as an input.
        inputs = [tensor for tensor in inputs if tensor.name not in initialized]
    producer = f"{text(values.get(ModelField.PRODUCER))} {text(values.get(ModelField.PRODUCER_VERSION))}".strip()
    return Signature(
        path,
        ModelFormat.ONNX,
        inputs=tuple(replace(tensor, optional=tensor.name in initialized) for tensor in inputs),
        outputs=tuple(outputs),
        weight_bytes=weights.size,
        parameter_count=weights.count,
        data_files=tuple(WeightsFile(*entry) for entry in weights.sizes_needed.items()),
        ir_version=ir_version,
        opsets=opsets,
        details={"producer": producer} if producer else {},
    )


def _read_graph(
    graph: ByteRange, weights: _WeightTotals, depth: int = 0
) -> tuple[list[ModelTensor], list[ModelTensor], set[str]]:
    """The inputs, the outputs and the initializers' names. The weights found are added to `weights`."""
    if depth > _DEEPEST_SUBGRAPH:
        raise WireError(f"its subgraphs are nested more than {_DEEPEST_SUBGRAPH} deep")
    inputs, outputs, initialized = [], [], set()
    for number, value in graph.fields():
        if not isinstance(value, ByteRange):
            continue
        if number == GraphField.NODE and may_hold_weights(value):
            _weigh_node(value, weights, depth)
        elif number == GraphField.INITIALIZER:
            initialized.add(_weigh_tensor(value, weights))
        elif number == GraphField.SPARSE_INITIALIZER:
            initialized.update(_weigh_tensor(values, weights) for values in value.parts(1))
        elif number == GraphField.INPUT:
            inputs.append(read_value_info(value))
        elif number == GraphField.OUTPUT:
            outputs.append(read_value_info(value))
    return inputs, outputs, initialized


def _weigh_node(node: ByteRange, weights: _WeightTotals, depth: int) -> None:
    for attribute in itertools.filterfalse(is_long_list, node.parts(NodeField.ATTRIBUTE)):
        for number, value in attribute.fields():
            if isinstance(value, ByteRange) and number in (AttributeField.TENSOR, AttributeField.TENSORS):
                _weigh_tensor(value, weights)
            elif isinstance(value, ByteRange) and number in (AttributeField.GRAPH, AttributeField.GRAPHS):
                _read_graph(value, weights, depth + 1)


def _weigh_tensor(tensor: ByteRange, weights: _WeightTotals) -> str:
    """Add a TensorProto to `weights`, and return its name."""
    values, dims = tensor.last_values(), tensor_dims(tensor)
    count = math.prod(dims)
    _, bits = ELEMENT_TYPES.get(integer(values.get(TensorField.TYPE)), ("", 0))
    size = (count * bits + 7) // 8 if bits else tensor.size
    if size >> 63:
        raise WireError(f"the tensor at byte {tensor.start:,} has an impossible size")
    weights.count += count
    weights.size += size
    if values.get(TensorField.DATA_LOCATION) == EXTERNAL:
        external = external_entries(tensor)
        try:
            end = int(external.get("offset") or 0) + int(external.get("length") or size)
        except ValueError:
            raise WireError(f"the tensor at byte {tensor.start:,} has an offset that is no number") from None
        location = external.get("location", "")
        weights.sizes_needed[location] = max(end, weights.sizes_needed.get(location, 0))
    return text(values.get(TensorField.NAME))

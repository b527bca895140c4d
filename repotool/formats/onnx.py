"""An ONNX file's signature, read from the wire format: no weight is loaded, and `onnx` is seldom imported.

The numbers are the field numbers of onnx.proto, which never change.
"""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO

from repotool.formats.errors import DamagedFileError, WrongFormatError
from repotool.formats.opening import COPY_AGAIN, file_size
from repotool.formats.protobuf_wire import OverrunError, Span, WireError, integer, integers, text
from repotool.formats.signature import DataFile, ModelFormat, ModelTensor, Signature
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE

ModelField = IntEnum("ModelField", {"IR_VERSION": 1, "PRODUCER": 2, "PRODUCER_VERSION": 3, "GRAPH": 7, "OPSET": 8})
GraphField = IntEnum("GraphField", {"NODE": 1, "INITIALIZER": 5, "INPUT": 11, "OUTPUT": 12, "SPARSE_INITIALIZER": 15})
NodeField = IntEnum("NodeField", {"ATTRIBUTE": 5})
AttributeField = IntEnum("AttributeField", {"TENSOR": 5, "GRAPH": 6, "TENSORS": 10, "GRAPHS": 11})
TensorField = IntEnum("TensorField", {"DIMS": 1, "TYPE": 2, "NAME": 8, "EXTERNAL_DATA": 13, "DATA_LOCATION": 14})

# TensorProto.DataType: its name, and the bits in one element.
_ELEMENT_TYPES = {
    1: ("FP32", 32), 2: ("UINT8", 8), 3: ("INT8", 8), 4: ("UINT16", 16), 5: ("INT16", 16), 6: ("INT32", 32),
    7: ("INT64", 64), 8: ("BYTES", 0), 9: ("BOOL", 8), 10: ("FP16", 16), 11: ("FP64", 64), 12: ("UINT32", 32),
    13: ("UINT64", 64), 14: ("complex64", 64), 15: ("complex128", 128), 16: ("BF16", 16), 17: ("float8e4m3fn", 8),
    18: ("float8e4m3fnuz", 8), 19: ("float8e5m2", 8), 20: ("float8e5m2fnuz", 8), 21: ("uint4", 4), 22: ("int4", 4),
    23: ("float4e2m1", 4), 24: ("float8e8m0", 8), 25: ("uint2", 2), 26: ("int2", 2),
}  # fmt: skip
_TENSOR_TYPE = 1
_OTHER_TYPES = {4: "sequence", 5: "map", 7: "opaque", 8: "sparse tensor", 9: "optional"}
EXTERNAL = 1
_SMALL_NODE = 1024
_DEEPEST_SUBGRAPH = 32  # protobuf itself stops at 100 levels of messages, and a subgraph takes three.
_HIGHEST_RANK = 64
_FIRST_IR_WITH_OVERRIDES = 4


@dataclass
class _Weights:
    size: int = 0
    count: int = 0
    sizes_needed: dict[str, int] = field(default_factory=dict)


def read(file: BinaryIO, path: Path) -> Signature:
    model = Span(file, 0, file_size(file))
    try:
        signature = _read_model(model, path)
    except WireError as error:
        if not _looks_like_onnx(file):
            raise _not_onnx(path) from error
        if isinstance(error, OverrunError) and error.end > model.end:
            fault = f"is truncated: it has {model.size:,} bytes, and its content runs on to byte {error.end:,}."
            raise DamagedFileError(path, fault, COPY_AGAIN) from error
        raise DamagedFileError(path, f"is a corrupt ONNX file: {error}.", COPY_AGAIN) from error
    if _outputs_are_vague(signature):
        from repotool.formats.onnx_shapes import with_inferred_outputs

        return with_inferred_outputs(signature, file)
    return signature


def _looks_like_onnx(file: BinaryIO) -> bool:
    """ONNX has no magic number, but every writer begins with the IR version, a small number in field 1."""
    file.seek(0)
    head = file.read(2)
    return len(head) == 2 and head[0] == 0x08 and 0 < head[1] < 64


def _outputs_are_vague(signature: Signature) -> bool:
    """Whether an output has a variable axis that no input accounts for.

    Exporters write names such as `Addlogits_dim_1` for sizes that they didn't work out. ONNX Runtime does work them
    out, and Triton holds the config to what ONNX Runtime reports.
    """
    variable = {
        tensor.axis_name(axis) or axis
        for tensor in signature.inputs
        for axis, size in enumerate(tensor.shape or ())
        if size == VARIABLE
    }
    if any(tensor.shape and tensor.shape[0] == VARIABLE for tensor in signature.inputs):
        variable.add(0)
    return any(
        tensor.shape is None
        or any(
            size == VARIABLE and variable.isdisjoint((axis, tensor.axis_name(axis)))
            for axis, size in enumerate(tensor.shape)
        )
        for tensor in signature.outputs
        if not tensor.unsupported
    )


def _not_onnx(path: Path) -> WrongFormatError:
    return WrongFormatError(path, "is not an ONNX model.", "Check that it is the file that the exporter wrote.")


def _read_model(model: Span, path: Path) -> Signature:
    values = model.last_values()
    graph, ir_version = values.get(ModelField.GRAPH), integer(values.get(ModelField.IR_VERSION))
    entries = [entry.last_values() for entry in model.parts(ModelField.OPSET)]
    opsets = {text(entry.get(1)) or "ai.onnx": integer(entry.get(2)) for entry in entries}
    if not isinstance(graph, Span) or not opsets:
        if not _looks_like_onnx(model.file):
            raise _not_onnx(path)
        lacking = "opset" if isinstance(graph, Span) else "graph"
        raise DamagedFileError(path, f"is truncated or incomplete: it has no {lacking}.", COPY_AGAIN)
    weights = _Weights()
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
        data_files=tuple(DataFile(*entry) for entry in weights.sizes_needed.items()),
        ir_version=ir_version,
        opsets=opsets,
        details={"producer": producer} if producer else {},
    )


def _read_graph(
    graph: Span, weights: _Weights, depth: int = 0
) -> tuple[list[ModelTensor], list[ModelTensor], set[str]]:
    """The inputs, the outputs and the initializers' names. The weights found are added to `weights`."""
    if depth > _DEEPEST_SUBGRAPH:
        raise WireError(f"its subgraphs are nested more than {_DEEPEST_SUBGRAPH} deep")
    inputs, outputs, initialized = [], [], set()
    for number, value in graph.fields():
        if not isinstance(value, Span):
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


def may_hold_weights(node: Span) -> bool:
    """Nearly all nodes are small and name no external file. Passing over them is several times faster."""
    return node.size >= _SMALL_NODE or b"location" in node.read()


def _weigh_node(node: Span, weights: _Weights, depth: int) -> None:
    for attribute in node.parts(NodeField.ATTRIBUTE):
        for number, value in attribute.fields():
            if isinstance(value, Span) and number in (AttributeField.TENSOR, AttributeField.TENSORS):
                _weigh_tensor(value, weights)
            elif isinstance(value, Span) and number in (AttributeField.GRAPH, AttributeField.GRAPHS):
                _read_graph(value, weights, depth + 1)


def _weigh_tensor(tensor: Span, weights: _Weights) -> str:
    """Add a TensorProto to `weights`, and return its name."""
    dims: list[int] = []
    values: dict[int, int | Span] = {}
    external: dict[str, str] = {}
    for number, value in tensor.fields():
        values[number] = value
        if number == TensorField.DIMS:
            dims += integers(value)
        elif number == TensorField.EXTERNAL_DATA and isinstance(value, Span):
            entry = value.last_values()
            external[text(entry.get(1))] = text(entry.get(2))
    if len(dims) > _HIGHEST_RANK or any(size < 0 for size in dims):
        raise WireError(f"the tensor at byte {tensor.start:,} has an impossible shape")
    count = math.prod(dims)
    _, bits = _ELEMENT_TYPES.get(integer(values.get(TensorField.TYPE)), ("", 0))
    size = (count * bits + 7) // 8 if bits else tensor.size
    if size >> 63:
        raise WireError(f"the tensor at byte {tensor.start:,} has an impossible size")
    weights.count += count
    weights.size += size
    if values.get(TensorField.DATA_LOCATION) == EXTERNAL:
        try:
            end = int(external.get("offset") or 0) + int(external.get("length") or size)
        except ValueError:
            raise WireError(f"the tensor at byte {tensor.start:,} has an offset that is no number") from None
        location = external.get("location", "")
        weights.sizes_needed[location] = max(end, weights.sizes_needed.get(location, 0))
    return text(values.get(TensorField.NAME))


def read_value_info(value_info: Span) -> ModelTensor:
    values = value_info.last_values()
    name, type_proto = text(values.get(1)), values.get(2)
    kinds = type_proto.last_values() if isinstance(type_proto, Span) else {}
    tensor_type = kinds.get(_TENSOR_TYPE)
    if not isinstance(tensor_type, Span):
        return ModelTensor(name, unsupported=next((_OTHER_TYPES[kind] for kind in kinds if kind in _OTHER_TYPES), ""))
    values = tensor_type.last_values()
    code, shape = integer(values.get(1)), values.get(2)
    type_name, _ = _ELEMENT_TYPES.get(code, (f"element type {code}" if code else "", 0))
    datatype = DataType.__members__.get(type_name)
    tensor = ModelTensor(name, datatype, unsupported="" if datatype else type_name)
    if not isinstance(shape, Span):
        return tensor
    axes = [axis.last_values() for axis in shape.parts(1)]
    sizes = tuple(max(integer(axis.get(1, VARIABLE)), VARIABLE) for axis in axes)
    return replace(tensor, shape=sizes, axis_names=tuple(text(axis.get(2)) for axis in axes))

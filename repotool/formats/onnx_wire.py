"""ONNX's messages in the wire format. The numbers are the field numbers of onnx.proto, which never change."""

from dataclasses import replace
from enum import IntEnum

from repotool.formats.protobuf_wire import ByteRange, WireError, encode_field, integer, integers, text
from repotool.formats.signature import ModelTensor
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape

ModelField = IntEnum("ModelField", {"IR_VERSION": 1, "PRODUCER": 2, "PRODUCER_VERSION": 3, "GRAPH": 7, "OPSET": 8})
GraphField = IntEnum(
    "GraphField", {"NODE": 1, "INITIALIZER": 5, "INPUT": 11, "OUTPUT": 12, "VALUE_INFO": 13, "SPARSE_INITIALIZER": 15}
)
NodeField = IntEnum("NodeField", {"INPUT": 1, "OUTPUT": 2, "OP_TYPE": 4, "ATTRIBUTE": 5})
AttributeField = IntEnum(
    "AttributeField", {"NAME": 1, "INT": 3, "TENSOR": 5, "GRAPH": 6, "INTS": 8, "TENSORS": 10, "GRAPHS": 11}
)
TensorField = IntEnum(
    "TensorField",
    {"DIMS": 1, "TYPE": 2, "FLOAT_DATA": 4, "INT32": 5, "INT64": 7, "NAME": 8, "RAW_DATA": 9, "EXTERNAL_DATA": 13,
     "DATA_LOCATION": 14},
)  # fmt: skip

# TensorProto.DataType: its name, and the bits in one element.
ELEMENT_TYPES = {
    1: ("FP32", 32), 2: ("UINT8", 8), 3: ("INT8", 8), 4: ("UINT16", 16), 5: ("INT16", 16), 6: ("INT32", 32),
    7: ("INT64", 64), 8: ("BYTES", 0), 9: ("BOOL", 8), 10: ("FP16", 16), 11: ("FP64", 64), 12: ("UINT32", 32),
    13: ("UINT64", 64), 14: ("complex64", 64), 15: ("complex128", 128), 16: ("BF16", 16), 17: ("float8e4m3fn", 8),
    18: ("float8e4m3fnuz", 8), 19: ("float8e5m2", 8), 20: ("float8e5m2fnuz", 8), 21: ("uint4", 4), 22: ("int4", 4),
    23: ("float4e2m1", 4), 24: ("float8e8m0", 8), 25: ("uint2", 2), 26: ("int2", 2),
}  # fmt: skip
_RUNTIME_NAMES = {"FP16": "float16", "FP32": "float", "FP64": "double", "BF16": "bfloat16", "BYTES": "string"}
RUNTIME_TYPES = {f"tensor({_RUNTIME_NAMES.get(each.name, each.name.lower())})": each for each in DataType}
_HIGHEST_RANK = 64
_TENSOR_TYPE = 1
_OTHER_TYPES = {4: "sequence", 5: "map", 7: "opaque", 8: "sparse tensor", 9: "optional"}
EXTERNAL = 1
_SMALL_NODE = 1024
_LIST_FIELDS = (7, 8, 9)  # An attribute's floats, integers and strings.


def may_hold_weights(node: ByteRange) -> bool:
    """Nearly all nodes are small and name no external file. Passing over them is several times faster."""
    return node.size >= _SMALL_NODE or b"location" in node.read()


def is_long_list(attribute: ByteRange) -> bool:
    """Such as a forest's thresholds. Each of its millions of values is a field, so it must not be walked."""
    if attribute.size < _SMALL_NODE:
        return False
    name = next(attribute.parts(AttributeField.NAME), None)
    tag = attribute._replace(start=name.end, end=min(name.end + 1, attribute.end)).read() if name else b""
    return any(byte >> 3 in _LIST_FIELDS for byte in tag)


def tensor_dims(tensor: ByteRange) -> Shape:
    dims = tuple(size for number, value in tensor.fields() if number == TensorField.DIMS for size in integers(value))
    if len(dims) > _HIGHEST_RANK or any(size < 0 for size in dims):
        raise WireError(f"the tensor at byte {tensor.start:,} has an impossible shape")
    return dims


def external_entries(tensor: ByteRange) -> dict[str, str]:
    """Where a tensor's external data is: "location", "offset" and "length"."""
    entries = (entry.last_values() for entry in tensor.parts(TensorField.EXTERNAL_DATA))
    return {text(entry.get(1)): text(entry.get(2)) for entry in entries}


def encode_value_info(name: str, element_type: int = 0, shape: Shape = ()) -> bytes:
    """Without an element type, only the name is declared."""
    axes = b"".join(encode_field(1, encode_field(1, size)) for size in shape)
    tensor_type = encode_field(_TENSOR_TYPE, encode_field(1, element_type) + encode_field(2, axes))
    return encode_field(1, name.encode()) + (encode_field(2, tensor_type) if element_type else b"")


def read_value_info(value_info: ByteRange) -> ModelTensor:
    values = value_info.last_values()
    name, type_proto = text(values.get(1)), values.get(2)
    kinds = type_proto.last_values() if isinstance(type_proto, ByteRange) else {}
    tensor_type = kinds.get(_TENSOR_TYPE)
    if not isinstance(tensor_type, ByteRange):
        return ModelTensor(name, unsupported=next((_OTHER_TYPES[kind] for kind in kinds if kind in _OTHER_TYPES), ""))
    values = tensor_type.last_values()
    code, shape = integer(values.get(1)), values.get(2)
    type_name, _ = ELEMENT_TYPES.get(code, (f"element type {code}" if code else "", 0))
    datatype = DataType.__members__.get(type_name)
    tensor = ModelTensor(name, datatype, unsupported="" if datatype else type_name)
    if not isinstance(shape, ByteRange):
        return tensor
    axes = [axis.last_values() for axis in shape.parts(1)]
    sizes = tuple(max(integer(axis.get(1, VARIABLE)), VARIABLE) for axis in axes)
    return replace(tensor, shape=sizes, axis_names=tuple(text(axis.get(2)) for axis in axes))

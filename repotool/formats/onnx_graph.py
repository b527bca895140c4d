"""An ONNX model without its weights: enough for ONNX Runtime to work out its shapes, and to follow a tensor's path.

Each large tensor becomes an input of the same type and shape, so the model is still whole, and refers to no file.
"""

import math
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from repotool.formats.errors import DamagedFileError, ModelFileError, SignatureUnavailableError
from repotool.formats.onnx_wire import (
    ELEMENT_TYPES,
    EXTERNAL,
    AttributeField,
    GraphField,
    ModelField,
    NodeField,
    TensorField,
    encode_value_info,
    external_entries,
    is_long_list,
    tensor_dims,
)
from repotool.formats.opening import COPY_AGAIN, file_size, is_inside_folder, open_model_file
from repotool.formats.protobuf_wire import ByteRange, WireError, encode_field, in_memory, integer, integers, text
from repotool.tensors.spec import Shape, format_shape

_LARGEST_KEPT_TENSOR = 4096  # Bytes. Shapes, axes and offsets are far smaller, and inference needs their values.
_LONGEST_FETCHED_TENSOR = 16  # Elements, of a tensor in external data.
_LARGEST_GRAPH = 256 << 20
_LARGEST_PLAIN_NODE = 1 << 16
# Operators that pick rows by their values.
SELECTING = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
_LISTED_VALUES = (4, 5, 6, 7, 10, 11)  # TensorProto's float_data, int32_data and the like.
_STRUCT_CODES = {"FP32": "f", "INT32": "i", "INT64": "q"}
# Nodes that may hold tensors or graphs. The others are copied unread, which is several times faster.
_CONSTANT = encode_field(NodeField.OP_TYPE, b"Constant")
_WITH_SUBGRAPHS = (b"then_branch", b"body", b"decoder", b"location")


@dataclass(frozen=True)
class GraphNode:
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, list[int]]  # Only integers, and no long list.

    def attribute(self, name: str, default: int) -> int:
        return next(iter(self.attributes.get(name, ())), default)


class WeightlessGraph:
    """Raises a kind of `ModelFileError`."""

    def __init__(self, path: Path) -> None:
        self.stored_shapes: dict[str, Shape] = {}  # Of every initializer and constant, those of subgraphs too.
        self._path = path
        self._size = 0
        self._small_tensors: dict[str, bytes] = {}
        self._stand_ins: dict[str, bytes] = {}
        self._nodes: list[bytes] = []
        self._inner_nodes: list[bytes] = []
        self._header = b""
        self._fields: list[tuple[int, bytes]] = []
        with open_model_file(path) as file:
            try:
                for number, value in ByteRange(file, 0, file_size(file)).fields():
                    if number == ModelField.GRAPH and isinstance(value, ByteRange):
                        self._fields += self._strip_graph(value, is_main=True)
                    else:
                        self._header += encode_field(number, self._copy(value))
            except (WireError, RecursionError) as error:
                raise DamagedFileError(path, f"is a corrupt ONNX file: {error}.", COPY_AGAIN) from error

    @cached_property
    def nodes(self) -> list[GraphNode]:
        """Those of the main graph."""
        return self._decode(self._nodes)

    @property
    def node_count(self) -> int:
        return len(self._nodes)

    def has_bare_squeeze(self) -> bool:
        """One that names no axis drops every axis of size 1. On a shape, where PyTorch puts one, that is harmless."""
        bare = [node for node in self.find_nodes("Squeeze") if not any(node.inputs[1:]) and not node.attributes]
        shapes = {name for node in self.find_nodes("Shape") for name in node.outputs} if bare else set()
        return any(shapes.isdisjoint(node.inputs) for node in bare)

    def selected_by_constants(self) -> set[str]:
        """The tensors whose sizes may follow from a constant's values, as in `x[:, mask]`."""
        constants, selected = set(self.stored_shapes), set[str]()
        for node in self.nodes if any(map(self.find_nodes, SELECTING)) else ():
            is_constant = constants.issuperset(filter(None, node.inputs))
            if (is_constant and node.op_type in SELECTING) or not selected.isdisjoint(node.inputs):
                selected.update(node.outputs)
            constants.update(node.outputs if is_constant else ())
        return selected

    def all_nodes(self) -> list[GraphNode]:
        return self.nodes + self._decode(self._inner_nodes)

    def find_nodes(self, op_type: str) -> list[GraphNode]:
        mark = encode_field(NodeField.OP_TYPE, op_type.encode())
        found = self._decode([node for node in (*self._nodes, *self._inner_nodes) if mark in node])
        return [node for node in found if node.op_type == op_type]

    def integer_values(self, name: str) -> list[int] | None:
        """The values of a small constant, or None where they are not at hand."""
        try:
            tensor = in_memory(self._small_tensors[name])
            code = _STRUCT_CODES[ELEMENT_TYPES[integer(tensor.last_values().get(TensorField.TYPE))][0]]
            packed = b"".join(part.read() for part in tensor.parts(TensorField.RAW_DATA, TensorField.FLOAT_DATA))
            listed = (value for number, value in tensor.fields() if number in (TensorField.INT32, TensorField.INT64))
            unpacked = [int(value) for (value,) in struct.iter_unpack(f"<{code}", packed)]
            return unpacked or [number for value in listed for number in integers(value)]
        except (KeyError, ValueError, OverflowError, struct.error):
            return None

    def encode(self, inputs: Mapping[str, Shape] | None = None, more_outputs: Collection[str] = ()) -> bytes:
        """A ModelProto. With `inputs`, those get these shapes, and the shapes that the file declares are left out."""
        fields = list(self._with_inputs(inputs)) if inputs else list(self._fields)
        listed = {
            side: {_name(content) for number, content in fields if number == side}
            for side in (GraphField.INPUT, GraphField.OUTPUT)
        }
        stand_ins = (value for name, value in self._stand_ins.items() if name not in listed[GraphField.INPUT])
        fields += [(GraphField.INPUT, value) for value in stand_ins]
        outputs = (name for name in more_outputs if name not in listed[GraphField.OUTPUT])
        fields += [(GraphField.OUTPUT, encode_value_info(name)) for name in outputs]
        return self._header + encode_field(ModelField.GRAPH, _joined(fields))

    def _with_inputs(self, inputs: Mapping[str, Shape]) -> Iterator[tuple[int, bytes]]:
        for number, content in self._fields:
            if number == GraphField.INPUT and (name := _name(content)) in inputs:
                types = (tensor for proto in in_memory(content).parts(2) for tensor in proto.parts(1))
                element_type = next((integer(tensor.last_values().get(1)) for tensor in types), 0)
                yield number, encode_value_info(name, element_type, inputs[name])
            elif number == GraphField.OUTPUT:
                yield number, encode_value_info(_name(content))
            elif number != GraphField.VALUE_INFO:
                yield number, content

    def _decode(self, nodes: list[bytes]) -> list[GraphNode]:
        try:
            return [_read_node(in_memory(node)) for node in nodes]
        except WireError as error:
            raise DamagedFileError(self._path, f"is a corrupt ONNX file: in a node, {error}.", COPY_AGAIN) from error

    def _copy(self, value: int | ByteRange) -> int | bytes:
        return value if isinstance(value, int) else self._read(value)

    def _read(self, value: ByteRange) -> bytes:
        self._size += value.size
        if self._size > _LARGEST_GRAPH:
            raise SignatureUnavailableError(self._path, "has a graph of more than 256 MiB beside its weights.")
        return value.read()

    def _strip_graph(self, graph: ByteRange, *, is_main: bool) -> list[tuple[int, bytes]]:
        fields: list[tuple[int, bytes]] = []
        dropped: dict[str, int] = {}  # With their element types.
        for number, value in graph.fields():
            if not isinstance(value, ByteRange):
                continue
            if number == GraphField.INITIALIZER:
                content = self._strip_tensor(text(value.last_values().get(TensorField.NAME)), value, dropped)
            elif number == GraphField.NODE:
                content = self._strip_node(value, dropped)
                (self._nodes if is_main else self._inner_nodes).append(content)
            else:
                content = self._read(value)
            if content:
                fields.append((number, content))
        for name, element_type in dropped.items():
            # Two subgraphs may use one name, so theirs are fed from inputs with other names.
            source = name if is_main else f"{name}, stand-in {len(self._stand_ins)}"
            self._stand_ins[source] = encode_value_info(source, element_type, self.stored_shapes[name])
            if not is_main:
                names = {NodeField.INPUT: source, NodeField.OUTPUT: name, NodeField.OP_TYPE: "Identity"}
                fields.insert(0, (GraphField.NODE, _joined([(key, each.encode()) for key, each in names.items()])))
        return fields

    def _strip_node(self, node: ByteRange, dropped: dict[str, int]) -> bytes:
        if node.size <= _LARGEST_PLAIN_NODE:
            content = self._read(node)
            if _CONSTANT not in content and not any(word in content for word in _WITH_SUBGRAPHS):
                return content
        values = node.last_values()
        is_constant = text(values.get(NodeField.OP_TYPE)) == "Constant"
        fields = []
        for number, value in node.fields():
            if not isinstance(value, ByteRange):
                continue
            if number != NodeField.ATTRIBUTE or is_long_list(value):
                fields.append((number, self._read(value)))
                continue
            attribute = value.last_values()
            tensor, graph = attribute.get(AttributeField.TENSOR), attribute.get(AttributeField.GRAPH)
            if isinstance(tensor, ByteRange) and is_constant:
                key, inner = (
                    AttributeField.TENSOR,
                    self._strip_tensor(text(values.get(NodeField.OUTPUT)), tensor, dropped),
                )
                if not inner:
                    return b""
            elif isinstance(graph, ByteRange):
                key, inner = AttributeField.GRAPH, _joined(self._strip_graph(graph, is_main=False))
            else:
                fields.append((number, self._read(value)))
                continue
            rest = (encode_field(each, self._copy(part)) for each, part in attribute.items() if each != key)
            fields.append((number, b"".join(rest) + encode_field(key, inner)))
        return _joined(fields)

    def _strip_tensor(self, name: str, tensor: ByteRange, dropped: dict[str, int]) -> bytes:
        """Empty for one that is dropped."""
        values = tensor.last_values()
        shape = self.stored_shapes[name] = tensor_dims(tensor)
        element_type = integer(values.get(TensorField.TYPE))
        if values.get(TensorField.DATA_LOCATION) != EXTERNAL:
            if _lacks_values(tensor, values, math.prod(shape)):
                fault = f"has a weight {name!r} of shape {format_shape(shape)}, without the values for it."
                raise DamagedFileError(self._path, fault, "Export it again, with its weights.")
            content = self._read(tensor) if tensor.size <= _LARGEST_KEPT_TENSOR else b""
        elif data := self._fetch(tensor, math.prod(shape), element_type):
            fields = [*((TensorField.DIMS, size) for size in shape), (TensorField.TYPE, element_type)]
            content = b"".join(encode_field(number, value) for number, value in fields)
            content += _joined([(TensorField.NAME, name.encode()), (TensorField.RAW_DATA, data)])
        else:
            content = b""
        if content:
            self._small_tensors[name] = content
        else:
            dropped[name] = element_type
        return content

    def _fetch(self, tensor: ByteRange, count: int, element_type: int) -> bytes:
        """A few values from external data, which may be a shape. Empty where they can't be had."""
        entries, size = external_entries(tensor), count * ELEMENT_TYPES.get(element_type, ("", 0))[1] // 8
        if not 0 < count <= _LONGEST_FETCHED_TENSOR or not is_inside_folder(entries.get("location", "")):
            return b""
        try:
            with open_model_file(self._path.parent / entries.get("location", "")) as file:
                file.seek(int(entries.get("offset") or 0))
                data = file.read(size)
        except (ModelFileError, OSError, ValueError, OverflowError):
            return b""
        return data if len(data) == size else b""


def _lacks_values(tensor: ByteRange, values: Mapping[int, int | ByteRange], count: int) -> bool:
    _, bits = ELEMENT_TYPES.get(integer(values.get(TensorField.TYPE)), ("", 0))
    if isinstance(raw := values.get(TensorField.RAW_DATA), ByteRange):
        return raw.size * 8 < count * bits
    # Floats that are not packed don't show among `values`, and take five bytes each.
    return values.keys().isdisjoint(_LISTED_VALUES) and tensor.size < 5 * count + len(
        text(values.get(TensorField.NAME))
    )


def _joined(fields: list[tuple[int, bytes]]) -> bytes:
    return b"".join(encode_field(number, content) for number, content in fields)


def _name(value_info: bytes) -> str:
    return text(in_memory(value_info).last_values().get(1))


def _read_node(node: ByteRange) -> GraphNode:
    names: dict[int, list[str]] = {NodeField.INPUT: [], NodeField.OUTPUT: [], NodeField.OP_TYPE: []}
    attributes = {}
    for number, value in node.fields():
        if number in names:
            names[number].append(text(value))
        elif number == NodeField.ATTRIBUTE and isinstance(value, ByteRange) and not is_long_list(value):
            fields = list(value.fields())
            numbers = (part for key, part in fields if key in (AttributeField.INT, AttributeField.INTS))
            attributes[text(dict(fields).get(1))] = [each for part in numbers for each in integers(part)]
    return GraphNode(
        "".join(names[NodeField.OP_TYPE][-1:]), names[NodeField.INPUT], names[NodeField.OUTPUT], attributes
    )

"""An OpenVINO IR's signature, from the Parameter and Result layers of its XML."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO
from xml.parsers import expat

from repotool.formats.errors import DamagedFileError, WrongFormatError
from repotool.formats.opening import COPY_AGAIN
from repotool.formats.signature import ModelFormat, ModelTensor, ShapeRange, Signature, WeightsFile
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE

_PRECISIONS = {
    **{name: DataType[name] for name in ("FP16", "FP32", "FP64", "BF16", "BOOL")},
    **{f"I{bits}": DataType[f"INT{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DataType[f"UINT{bits}"] for bits in (8, 16, 32, 64)},
    "STRING": DataType.BYTES,
}
_LAYER = ["net", "layers", "layer"]
_PORT = [*_LAYER, "output", "port"]
_DEEPEST_ELEMENT = 100


@dataclass
class _Port:
    attributes: Mapping[str, str]
    sizes: list[str] = field(default_factory=list)


@dataclass
class _IrLayer:
    attributes: Mapping[str, str]
    data: Mapping[str, str] = field(default_factory=dict)
    ports: list[_Port] = field(default_factory=list)


class _Network:
    """Collects the top graph from expat's events, which is far lighter than a tree of the whole file."""

    def __init__(self) -> None:
        self.version = ""
        self.layers: dict[str, _IrLayer] = {}
        self.sources: dict[str, tuple[str, str]] = {}
        self.constants: dict[int, Mapping[str, str]] = {}  # By offset, since equal constants share their bytes.
        self._open: list[str] = []
        self._layer = _IrLayer({})

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._open.append(tag)
        if len(self._open) > _DEEPEST_ELEMENT:
            raise ValueError(f"its elements are nested more than {_DEEPEST_ELEMENT} deep")
        if tag == "data" and "offset" in attributes and "size" in attributes:
            self.constants[int(attributes["offset"])] = attributes
        if self._open == ["net"]:
            self.version = attributes.get("version", "")
        elif self._open == _LAYER:
            self._layer = self.layers[attributes["id"]] = _IrLayer(attributes)
        elif self._open == [*_LAYER, "data"]:
            self._layer.data = attributes
        elif self._open == _PORT:
            self._layer.ports.append(_Port(attributes))
        elif self._open == [*_PORT, "dim"]:
            self._layer.ports[-1].sizes.append("")
        elif self._open == ["net", "edges", "edge"]:
            self.sources[attributes["to-layer"]] = (attributes["from-layer"], attributes["from-port"])

    def end(self, _tag: str) -> None:
        self._open.pop()

    def text(self, content: str) -> None:
        if self._open[-1:] == ["dim"] and self._open[:-1] == _PORT:
            self._layer.ports[-1].sizes[-1] += content

    def of_type(self, kind: str) -> list[_IrLayer]:
        return [layer for layer in self.layers.values() if layer.attributes.get("type") == kind]


def read(file: BinaryIO, path: Path) -> Signature:
    try:
        network = _parse(file)
        if not network.version:
            raise WrongFormatError(path, "is XML, but not an OpenVINO IR.", "Save the model with openvino.save_model.")
        parameters = network.of_type("Parameter")
        inputs = tuple(_input(layer) for layer in parameters)
        size = max((offset + int(data["size"]) for offset, data in network.constants.items()), default=0)
        shapes = (data.get("shape", "").split(",") for data in network.constants.values())
        return Signature(
            path,
            ModelFormat.OPENVINO,
            inputs,
            outputs=tuple(_output(network, layer) for layer in network.of_type("Result")),
            weight_bytes=size,
            parameter_count=sum(math.prod(int(axis) for axis in shape if axis.strip()) for shape in shapes),
            data_files=(WeightsFile(path.with_suffix(".bin").name, size),) if size else (),
            profiles=({tensor.name: _bounds(layer) for tensor, layer in zip(inputs, parameters, strict=True)},),
            details={"IR version": network.version},
        )
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise DamagedFileError(path, f"is a truncated or corrupt OpenVINO IR ({error}).", COPY_AGAIN) from error


def _parse(file: BinaryIO) -> _Network:
    def refuse_entity(*_: object) -> None:
        raise ValueError("it declares XML entities, which can expand without bound")

    network, parser = _Network(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = network.start, network.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = network.text, refuse_entity
    parser.ParseFile(file)
    return network


def _input(layer: _IrLayer) -> ModelTensor:
    tensor = _tensor(layer.ports[0], layer.attributes["name"])
    return replace(tensor, shape=None) if layer.data.get("shape") == "..." else tensor


def _output(network: _Network, result: _IrLayer) -> ModelTensor:
    layer_id, port_id = network.sources[result.attributes["id"]]
    source = network.layers[layer_id]
    port = {port.attributes["id"]: port for port in source.ports}[port_id]
    return _tensor(port, source.attributes["name"], result.attributes.get("output_names", ""))


def _tensor(port: _Port, layer_name: str, own_names: str = "") -> ModelTensor:
    listed = f"{own_names},{port.attributes.get('names', '')}".replace("\\,", "\0")
    names = list(dict.fromkeys(name.replace("\0", ",") for name in listed.split(",") if name))
    # Converters keep the framework's numbered values as further names; the one that a person chose comes first.
    names.sort(key=lambda name: (name != layer_name, name.isdecimal()))
    precision = port.attributes.get("precision", "")
    datatype = _PRECISIONS.get(precision)
    return ModelTensor(
        names[0] if names else "",
        datatype,
        tuple(max(int(size), VARIABLE) for size in port.sizes),
        unsupported="" if datatype or precision in ("", "UNSPECIFIED") else precision.lower(),
        aliases=tuple(names[1:]),
    )


def _bounds(parameter: _IrLayer) -> ShapeRange:
    """An axis is written as `8`, `?`, `1..8`, `..8` or `1..`."""
    least, most = [], []
    for axis in filter(None, parameter.data.get("shape", "").replace("...", "").replace(" ", "").split(",")):
        low, is_range, high = axis.replace("?", "..").replace("-1", "..").partition("..")
        least.append(max(int(low or 1), 1))
        most.append(int(high or VARIABLE) if is_range else int(low))
    return ShapeRange(tuple(least), tuple(least), tuple(most))

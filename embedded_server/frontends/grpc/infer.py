"""`ModelInferRequest` to a request, and responses to `ModelInferResponse`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from embedded_server.errors import ServerError, Status, invalid
from embedded_server.frontends.inference import (
    Delivery,
    apply_parameters,
    check_shape,
    input_type,
    read_input,
    repeated_input,
    wire_type,
)
from embedded_server.frontends.service import Service
from embedded_server.messages import Parameters, Request, Response
from embedded_server.scheduling.ordering import Respond
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array, encode_tensor

_CONTENTS_FIELDS = {
    DataType.BOOL: "bool_contents",
    **dict.fromkeys([DataType.INT8, DataType.INT16, DataType.INT32], "int_contents"),
    DataType.INT64: "int64_contents",
    **dict.fromkeys([DataType.UINT8, DataType.UINT16, DataType.UINT32], "uint_contents"),
    DataType.UINT64: "uint64_contents",
    DataType.FP32: "fp32_contents",
    DataType.FP64: "fp64_contents",
    DataType.BYTES: "bytes_contents",
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise ServerError(Status.INTERNAL, f"Unable to parse request: {error}") from None


def read_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: getattr(value, value.WhichOneof("parameter_choice") or "string_param")
        for name, value in parameters.items()
    }


def _write_parameters(parameters: Parameters) -> dict[str, dict[str, Any]]:
    return {
        name: {"uint64_param" if isinstance(value, int) and value >= 2**63 else _PARAMETER_FIELDS[type(value)]: value}
        for name, value in parameters.items()
    }


class Inference:
    """Reads one request, and remembers how its responses are to be written."""

    __slots__ = ("_deliveries", "_id", "_service", "model", "wants_empty_final")

    def __init__(self, service: Service, message: Any) -> None:
        self.model = service.find(message.model_name, message.model_version)
        self.wants_empty_final = False
        self._service = service
        self._id = message.id
        self._deliveries: dict[str, Delivery] = {}

    def read(self, message: Any, respond: Respond) -> Request:
        request = Request(self.model.name, self._read_inputs(message), respond, "", self._id)
        if message.parameters:
            parameters = read_parameters(message.parameters)
            self.wants_empty_final = bool(parameters.pop("triton_enable_empty_final_response", False))
            apply_parameters(request, parameters)
        if outputs := message.outputs:
            request.outputs = tuple([self._read_output(output) for output in outputs])
        return request

    def write(self, response: Response, extra: Parameters | None = None) -> bytes:
        """The serialized `ModelInferResponse`."""
        layout, contents = [], []
        for name, array in response.outputs.items():
            delivery = self._deliveries.get(name)
            if delivery:
                array = delivery.apply(self.model, name, array)
            layout.append((name, array.dtype, array.shape))
            contents.append(b"" if delivery and delivery.region is not None else encode_tensor(array))
        message = service_pb2.ModelInferResponse(id=self._id, raw_output_contents=contents)
        if response.parameters or extra:
            parameters = _write_parameters({**(response.parameters or {}), **(extra or {})})
            message.MergeFrom(service_pb2.ModelInferResponse(parameters=parameters))
        # Serialized messages merge when they are joined.
        serialized: bytes = message.SerializeToString()
        return _describe_outputs(self.model.name, self.model.version, tuple(layout)) + serialized

    def _read_inputs(self, message: Any) -> dict[str, Array]:
        model = self.model
        inputs: dict[str, Array] = {}
        raw = message.raw_input_contents[:]
        unread = iter(raw)
        for tensor in message.inputs:
            name, shape = tensor.name, tensor.shape[:]
            datatype = input_type(model, name, tensor.datatype)
            if name in inputs:
                raise repeated_input(name)
            if "shared_memory_region" in tensor.parameters:
                region = self._service.shared_memory.view(read_parameters(tensor.parameters))
                inputs[name] = read_input(model, name, datatype, shape, region)
            elif tensor.HasField("contents"):
                if raw:
                    raise invalid(
                        f"contents field must not be specified when using raw_input_contents for '{name}' "
                        f"for model '{model.name}'"
                    )
                inputs[name] = _read_contents(name, datatype, shape, tensor.contents)
            elif (data := next(unread, None)) is not None:
                inputs[name] = read_input(model, name, datatype, shape, data)
            else:
                raise invalid(f"unable to find data for input tensor '{name}' for model '{model.name}' in request.")
        return inputs

    def _read_output(self, output: Any) -> str:
        name: str = output.name
        parameters = output.parameters
        if parameters and (delivery := Delivery.asked(read_parameters(parameters), self._service.shared_memory)):
            self._deliveries[name] = delivery
        return name


def _read_contents(name: str, datatype: DataType, shape: list[int], contents: Any) -> Array:
    if datatype not in _CONTENTS_FIELDS:
        raise invalid(f"input '{name}' is {datatype}, which must be sent in raw_input_contents")
    check_shape(name, shape)
    field = _CONTENTS_FIELDS[datatype]
    try:
        return np.array(getattr(contents, field)[:], datatype.dtype).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise invalid(f"the {field} of input '{name}' are not a {datatype} tensor of shape {shape}: {error}") from None


@lru_cache(maxsize=1024)
def _describe_outputs(model: str, version: str, layout: tuple[tuple[str, np.dtype[Any], Shape], ...]) -> bytes:
    """The part of a response that repeats from one request to the next, and costs the most to build."""
    outputs = [{"name": name, "datatype": wire_type(dtype).value, "shape": shape} for name, dtype, shape in layout]
    message = service_pb2.ModelInferResponse(model_name=model, model_version=version, outputs=outputs)
    serialized: bytes = message.SerializeToString()
    return serialized

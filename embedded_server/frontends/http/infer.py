"""`POST /v2/models/NAME/infer`, with JSON, binary or raw tensors."""

import math
from typing import Any

import numpy as np
import orjson

from embedded_server.errors import ServerError, Status, invalid
from embedded_server.frontends.http.bodies import compress, malformed, member, parse_object, read_body
from embedded_server.frontends.http.connection import HEADER_LENGTH, JSON, Exchange
from embedded_server.frontends.http.json_tensors import from_json, to_json
from embedded_server.frontends.inference import (
    Delivery,
    apply_parameters,
    input_type,
    read_input,
    repeated_input,
    wire_type,
)
from embedded_server.frontends.service import Service
from embedded_server.messages import Request, Response
from embedded_server.scheduling.model import ServedModel
from repotool.tensors.spec import VARIABLE
from repotool.tensors.wire import Array, encode_tensor

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_NONE: dict[str, Any] = {}
_JUST_INTEGERS = {int}


def infer(service: Service, exchange: Exchange, name: str, version: str) -> None:
    model = service.find(name, version)
    if model.decoupled:
        raise ServerError(Status.UNSUPPORTED, "HTTP end point doesn't support models with decoupled transaction policy")
    request = _Inference(service, model, exchange).read()
    exchange.on_hang_up = request.cancel
    model.submit(request)


class _Inference:
    """Reads one request, and remembers how its response is to be written."""

    __slots__ = ("_binary", "_binary_default", "_deliveries", "_exchange", "_id", "_model", "_service")

    def __init__(self, service: Service, model: ServedModel, exchange: Exchange) -> None:
        self._service = service
        self._model = model
        self._exchange = exchange
        self._id = ""
        self._binary_default = False
        self._binary: dict[str, bool] = {}
        self._deliveries: dict[str, Delivery] = {}

    def read(self) -> Request:
        limit = self._service.limits.input_bytes
        body = memoryview(read_body(self._exchange, limit))
        json_size = self._json_size(len(body))
        if json_size == 0 and HEADER_LENGTH in self._exchange.headers:
            self._binary_default = True
            return Request(self._model.name, self._read_raw(body), self._respond)
        content = parse_object(body[:json_size], limit)
        inputs = self._read_inputs(member(content, "inputs", list), body[json_size:])
        self._id = member(content, "id", str, "")
        request = Request(self._model.name, inputs, self._respond, "", self._id)
        if "parameters" in content:
            parameters = member(content, "parameters", dict)
            self._binary_default = member(parameters, "binary_data_output", bool, False)
            parameters.pop("binary_data_output", None)
            apply_parameters(request, parameters)
        if "outputs" in content:
            for output in member(content, "outputs", list):
                self._read_output(output)
            request.outputs = tuple(self._binary)
        return request

    def _json_size(self, body_size: int) -> int:
        stated = self._exchange.headers.get(HEADER_LENGTH)
        if stated is None:
            return body_size
        if len(stated) > 20 or not stated.strip().isdigit() or int(stated) > body_size:
            raise invalid(f"Inference-Header-Content-Length must be a number from 0 to the body's size, {body_size}")
        return int(stated)

    def _read_inputs(self, described: list[Any], binary: memoryview) -> dict[str, Array]:
        model = self._model
        inputs: dict[str, Array] = {}
        offset = 0
        for tensor in described:
            name, shape = member(tensor, "name", str), member(tensor, "shape", list)
            datatype = input_type(model, name, member(tensor, "datatype", str))
            parameters = member(tensor, "parameters", dict, _NONE)
            if not _JUST_INTEGERS.issuperset(map(type, shape)) or (shape and min(shape) < 0):
                raise malformed("Unable to parse 'shape': expected non-negative integers")
            if name in inputs:
                raise repeated_input(name)
            if "binary_data_size" in parameters:
                start, offset = offset, offset + member(parameters, "binary_data_size", int)
                if not start <= offset <= len(binary):
                    raise invalid(
                        f"unexpected size for input '{name}', expecting {offset - start} additional bytes "
                        f"for model '{model.name}'"
                    )
                inputs[name] = read_input(model, name, datatype, shape, binary[start:offset])
            elif "shared_memory_region" in parameters:
                inputs[name] = read_input(model, name, datatype, shape, self._service.shared_memory.view(parameters))
            else:
                inputs[name] = from_json(name, datatype, shape, member(tensor, "data", list))
        if offset != len(binary):
            raise invalid(f"unexpected additional input data for model '{model.name}'")
        return inputs

    def _read_raw(self, body: memoryview) -> dict[str, Array]:
        """The whole body is one row of the model's only input."""
        model = self._model
        if len(model.admission.inputs) != 1:
            raise invalid(f"Raw request must only have 1 input, and model '{model.name}' has more")
        (spec,) = model.admission.inputs.values()
        shape = (1, *spec.shape[1:]) if model.batched else spec.shape
        size = spec.datatype.element_size
        if size is None:
            if math.prod(shape) != 1 or VARIABLE in shape:
                raise invalid(f"For BYTE datatype raw input '{spec.name}', the model must have input shape [1]")
            return {spec.name: np.array([bytes(body)], object).reshape(shape)}
        if shape.count(VARIABLE) > 1:
            raise invalid(f"The shape of the raw input '{spec.name}' can't be deduced: it has several variable sizes")
        rest = len(body) // (size * abs(math.prod(shape)))
        deduced = [rest if dim == VARIABLE else dim for dim in shape]
        return {spec.name: read_input(model, spec.name, spec.datatype, deduced, body)}

    def _read_output(self, output: Any) -> None:
        name, parameters = member(output, "name", str), member(output, "parameters", dict, _NONE)
        self._binary[name] = member(parameters, "binary_data", bool, self._binary_default)
        if delivery := Delivery.asked(parameters, self._service.shared_memory):
            self._deliveries[name] = delivery

    def _respond(self, response: Response) -> None:
        exchange = self._exchange
        if response.error is not None:
            exchange.fail(response.error)
            return
        try:
            body, headers = self._write(response)
        except Exception as error:
            exchange.fail(error)
            return
        if accepted := exchange.headers.get(b"accept-encoding"):
            body, encoding = compress(body, accepted)
            headers += encoding
        exchange.reply(200, body, headers)

    def _write(self, response: Response) -> tuple[bytes, bytes]:
        content: dict[str, Any] = {"id": self._id} if self._id else {}
        content["model_name"] = self._model.name
        content["model_version"] = self._model.version
        if response.parameters:
            content["parameters"] = response.parameters
        outputs = content["outputs"] = []
        binary = []
        for name, array in response.outputs.items():
            delivery = self._deliveries.get(name)
            if delivery:
                array = delivery.apply(self._model, name, array)
            output: dict[str, Any] = {"name": name, "datatype": wire_type(array.dtype), "shape": array.shape}
            outputs.append(output)
            if delivery and delivery.region is not None:
                continue
            if self._binary.get(name, self._binary_default):
                binary.append(encode_tensor(array))
                output["parameters"] = {"binary_data_size": len(binary[-1])}
            else:
                output["data"] = to_json(name, array)
        text = orjson.dumps(content)
        return (b"".join([text, *binary]), _BINARY % len(text)) if binary else (text, JSON)

"""`POST /v2/models/NAME/infer`, with JSON, binary or raw tensors."""

import math
import re
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import orjson

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.delivery import Delivery, wire_type
from embedded_server.frontends.http.bodies import compress, malformed, member, parse_object
from embedded_server.frontends.http.exchange import HEADER_LENGTH, JSON, Exchange
from embedded_server.frontends.http.json_tensors import from_json, to_json
from embedded_server.frontends.inference import KEPT_FORMS, MAX_KEPT_FORM_BYTES, RequestForm
from embedded_server.frontends.limits import SMALL_BYTES, check_entries, check_rank
from embedded_server.frontends.service import Service
from embedded_server.messages import Response
from embedded_server.scheduling.model import ServedModel
from repotool.tensors.spec import VARIABLE, Shape
from repotool.tensors.wire import encode_tensor

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
# Triton's clients put the id first, and it is all that differs between their requests' JSON.
_LEADING_ID = re.compile(rb'\{"id":"([ !#-\[\]-~]+)"(?=,)')


@dataclass(slots=True)
class _HttpForm(RequestForm):
    binary_size: int = 0
    binary_by_default: bool = False
    binary_outputs: dict[str, bool] = field(default_factory=dict)


def infer(service: Service, exchange: Exchange, name: str, version: str) -> Coroutine[Any, Any, None] | None:
    model = _find(service, name, version)
    body = exchange.body
    stated = exchange.headers.get(HEADER_LENGTH)
    json_size = len(body) if stated is None else _json_size(stated, len(body))
    if json_size > SMALL_BYTES:
        return _infer_large(service, exchange, name, version, json_size)
    if stated is not None and not json_size:
        form, request_id = _raw_form(model, body), ""
    elif json_size < len(body) and json_size <= MAX_KEPT_FORM_BYTES:
        if leading := _LEADING_ID.match(body, 0, json_size):
            form = _kept_form(b'{"id":""' + body[leading.end() : json_size])
            request_id = form.id or leading[1].decode()
        else:
            form = _kept_form(body[:json_size])
            request_id = form.id
    else:
        form = _read_form(body[:json_size])
        request_id = form.id
    _submit(service, exchange, model, form, request_id, json_size)
    return None


async def _infer_large(service: Service, exchange: Exchange, name: str, version: str, json_size: int) -> None:
    form = await exchange.while_connected(service.reader.read(_read_form, exchange.body[:json_size]))
    _submit(service, exchange, _find(service, name, version), form, form.id, json_size)  # It may have been swapped.


def _find(service: Service, name: str, version: str) -> ServedModel:
    model = service.find(name, version)
    if model.decoupled:
        raise ServerError(
            ErrorStatus.UNSUPPORTED, "HTTP end point doesn't support models with decoupled transaction policy"
        )
    return model


def _submit(
    service: Service, exchange: Exchange, model: ServedModel, form: _HttpForm, request_id: str, json_size: int
) -> None:
    name = model.name
    binary = memoryview(exchange.body)[json_size:]
    if len(binary) != form.binary_size:
        raise invalid(
            f"unexpected size of the binary input data for model '{name}': "
            f"expecting {form.binary_size} additional bytes after the JSON, got {len(binary)}"
        )
    respond = partial(_respond, exchange, model, form, request_id, form.deliveries(service.shared_memory))
    request = form.fill(name, binary, service.shared_memory, request_id, respond)
    exchange.on_hang_up = request.cancel
    model.submit(request)


def _json_size(stated: bytes, body_size: int) -> int:
    try:
        size = int(stated)
    except ValueError:
        size = -1
    if not 0 <= size <= body_size:
        raise invalid(f"Inference-Header-Content-Length must be a number from 0 to the body's size, {body_size}")
    return size


def _read_form(text: bytes) -> _HttpForm:
    content = parse_object(text)
    form = _HttpForm(id=member(content, "id", str, ""))
    form.parameters = form.checked(member(content, "parameters", dict, {}))
    form.binary_by_default = member(form.parameters, "binary_data_output", bool, False)
    form.parameters.pop("binary_data_output", None)
    inputs, outputs = member(content, "inputs", list), member(content, "outputs", list, [])
    check_entries(len(inputs) + len(outputs))
    for tensor in inputs:
        _read_input(form, tensor)
    for output in outputs:
        name, parameters = member(output, "name", str), member(output, "parameters", dict, {})
        form.add_output(name, parameters)
        form.binary_outputs[name] = member(parameters, "binary_data", bool, form.binary_by_default)
    return form


_kept_form = lru_cache(maxsize=KEPT_FORMS)(_read_form)


def _read_input(form: _HttpForm, tensor: Any) -> None:
    name, shape = member(tensor, "name", str), member(tensor, "shape", list)
    check_rank(name, len(shape))
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise malformed("Unable to parse 'shape': expected non-negative integers")
    added = form.add_input(name, member(tensor, "datatype", str), shape)
    parameters = member(tensor, "parameters", dict, {})
    if "binary_data_size" in parameters:
        if (size := member(parameters, "binary_data_size", int)) < 0:
            raise malformed("Unable to parse 'binary_data_size': expected a non-negative integer")
        added.place = slice(form.binary_size, form.binary_size + size)
        form.binary_size += size
    elif "shared_memory_region" in parameters:
        added.region = form.checked(parameters)
    else:
        added.array = from_json(name, added.datatype, shape, member(tensor, "data", list))


def _raw_form(model: ServedModel, body: bytes) -> _HttpForm:
    """The whole body is one row of the model's only input."""
    if len(model.admission.inputs) != 1:
        raise invalid(f"Raw request must only have 1 input, and model '{model.name}' has more")
    (spec,) = model.admission.inputs.values()
    shape = (1, *spec.shape[1:]) if model.batched else spec.shape
    form = _HttpForm(binary_size=len(body), binary_by_default=True)
    size = spec.datatype.element_size
    if size is None:
        if set(shape) != {1}:
            raise invalid(f"For BYTE datatype raw input '{spec.name}', the model must have input shape [1]")
        form.add_input(spec.name, spec.datatype, shape).array = np.array([body], object).reshape(shape)
        return form
    if shape.count(VARIABLE) > 1:
        raise invalid(f"The shape of the raw input '{spec.name}' can't be deduced: it has several variable sizes")
    rest = len(body) // (size * abs(math.prod(shape)))
    form.add_input(spec.name, spec.datatype, [rest if dim == VARIABLE else dim for dim in shape]).place = slice(None)
    return form


def _respond(
    exchange: Exchange,
    model: ServedModel,
    form: _HttpForm,
    request_id: str,
    special: dict[str, Delivery],
    response: Response,
) -> None:
    if response.error is not None:
        exchange.fail(response.error)
        return
    try:
        body, headers = _write(model, form, request_id, special, response)
    except Exception as error:
        exchange.fail(error)
        return
    if accepted := exchange.headers.get(b"accept-encoding"):
        body, encoding = compress(body, accepted)
        headers += encoding
    exchange.reply(200, body, headers)


def _write(
    model: ServedModel, form: _HttpForm, request_id: str, special: dict[str, Delivery], response: Response
) -> tuple[bytes, bytes]:
    outputs, binary = [], []
    for name, array in response.outputs.items():
        delivery = special.get(name)
        if delivery:
            array = delivery.apply(model, name, array)
        if delivery and delivery.region is not None:
            outputs.append(_describe(name, array.dtype, array.shape, None) + b"}")
        elif form.binary_outputs.get(name, form.binary_by_default):
            binary.append(data := encode_tensor(array))
            outputs.append(_describe(name, array.dtype, array.shape, len(data)) + b"}")
        else:
            outputs.append(b'%b,"data":%b}' % (_describe(name, array.dtype, array.shape, None), to_json(name, array)))
    fields = _name_model(model.name, model.version)
    if request_id:
        fields = b'"id":%b,%b' % (orjson.dumps(request_id), fields)
    if response.parameters:
        fields += b',"parameters":%b' % orjson.dumps(response.parameters)
    text = b'{%b,"outputs":[%b]}' % (fields, b",".join(outputs))
    return (b"".join([text, *binary]), _BINARY % len(text)) if binary else (text, JSON)


@lru_cache(maxsize=KEPT_FORMS)
def _name_model(name: str, version: str) -> bytes:
    return orjson.dumps({"model_name": name, "model_version": version})[1:-1]


@lru_cache(maxsize=KEPT_FORMS)
def _describe(name: str, dtype: np.dtype[Any], shape: Shape, binary_size: int | None) -> bytes:
    """An output's JSON object, without its closing brace."""
    output: dict[str, Any] = {"name": name, "datatype": wire_type(dtype), "shape": shape}
    if binary_size is not None:
        output["parameters"] = {"binary_data_size": binary_size}
    return orjson.dumps(output)[:-1]

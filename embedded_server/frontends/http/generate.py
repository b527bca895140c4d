"""`generate` and `generate_stream`: a flat JSON object in, whose keys name inputs or else parameters, and one out."""

import math
from typing import Any

import orjson

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.http.bodies import member, parse_object, read_body
from embedded_server.frontends.http.exchange import JSON, Exchange
from embedded_server.frontends.http.json_tensors import flatten, from_json, to_json
from embedded_server.frontends.inference import apply_parameters
from embedded_server.frontends.service import Service
from embedded_server.messages import Request, Response
from embedded_server.scheduling.model import ServedModel
from repotool.tensors.spec import VARIABLE, TensorSpec
from repotool.tensors.wire import Array

_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"


def generate(service: Service, exchange: Exchange, name: str, version: str) -> None:
    _GenerateCall(service, exchange, service.find(name, version), streams=False).start()


def generate_stream(service: Service, exchange: Exchange, name: str, version: str) -> None:
    _GenerateCall(service, exchange, service.find(name, version), streams=True).start()


def _tensor(spec: TensorSpec, value: Any) -> Array:
    """The innermost variable axis takes the elements that the fixed ones leave, and other variable axes are 1."""
    elements, _ = flatten([value])
    fixed = math.prod(dim for dim in spec.shape if dim != VARIABLE)
    variable = [axis for axis, dim in enumerate(spec.shape) if dim == VARIABLE]
    shape = [abs(dim) for dim in spec.shape]
    if variable:
        shape[variable[-1]] = len(elements) // fixed
    if math.prod(shape) != len(elements):
        raise invalid(f"The schema can not convert input '{spec.name}' to tensor with proper shape")
    return from_json(spec.name, spec.datatype, shape, elements)


class _GenerateCall:
    def __init__(self, service: Service, exchange: Exchange, model: ServedModel, *, streams: bool) -> None:
        limit = service.limits.input_bytes
        self._fields = parse_object(read_body(exchange, limit), limit)
        self._exchange = exchange
        self._model = model
        self._streams = streams
        self._began = False
        self._only: bytes | None = None
        self._request = Request(model.name, {}, self._respond)

    def start(self) -> None:
        fields, request = self._fields, self._request
        nested = member(fields, "parameters", dict, {})
        fields.pop("parameters", None)
        if "id" not in self._model.admission.inputs and isinstance(fields.get("id"), str):
            request.id = fields.pop("id")
        for name, value in {**fields, **nested}.items():
            if spec := self._model.admission.inputs.get(name):
                request.inputs[name] = _tensor(spec, value)
            else:
                apply_parameters(request, {name: value})
        self._exchange.on_hang_up = request.cancel
        self._model.submit(request)

    def _respond(self, response: Response) -> None:
        try:
            if response.error is not None:
                raise ServerError(response.error.status, str(response.error))
            if not response.is_empty:
                self._send(self._write(response))
        except ServerError as error:
            if not self._began:
                self._exchange.fail(error)
                self._request.cancel()
                return
            self._send(orjson.dumps({"error": str(error)}))  # The status has already gone out.
        if response.final:
            self._end()

    def _send(self, text: bytes) -> None:
        if self._streams:
            self._begin()
            self._exchange.stream(b"data: %b\n\n" % text)
        elif self._only is None:
            self._only = text
        else:
            raise _not_one_response()

    def _begin(self) -> None:
        if not self._began:
            self._began = True
            self._exchange.begin_stream(_EVENTS)

    def _end(self) -> None:
        if self._streams:
            self._begin()
            self._exchange.end_stream()
        elif self._only is None:
            self._exchange.fail(_not_one_response())
        else:
            self._exchange.reply(200, self._only, JSON)

    def _write(self, response: Response) -> bytes:
        content: dict[str, Any] = {"id": self._request.id} if self._request.id else {}
        content |= {"model_name": self._model.name, "model_version": self._model.version, **(response.parameters or {})}
        for name, array in response.outputs.items():
            text = to_json(name, array)
            content[name] = orjson.Fragment(text[1:-1] if array.size == 1 else text)  # One element is a scalar.
        return orjson.dumps(content, option=orjson.OPT_SORT_KEYS)


def _not_one_response() -> ServerError:
    return ServerError(
        ErrorStatus.INTERNAL,
        "generate expects model to produce exactly 1 response, "
        "use generate stream for model that generates various number of responses",
    )

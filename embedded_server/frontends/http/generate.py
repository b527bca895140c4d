"""`generate` and `generate_stream`: a flat JSON object in, whose keys name inputs or else parameters, and one out."""

import math
from collections.abc import Coroutine
from functools import partial
from typing import Any

import orjson

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.http.bodies import member, parse_object
from embedded_server.frontends.http.exchange import JSON, Exchange
from embedded_server.frontends.http.json_tensors import flatten, from_json, to_json
from embedded_server.frontends.inference import RequestForm
from embedded_server.frontends.limits import SMALL_BYTES
from embedded_server.frontends.service import Service
from embedded_server.messages import Response
from embedded_server.scheduling.model import ServedModel
from repotool.tensors.spec import VARIABLE, TensorSpec
from repotool.tensors.wire import Array

_EVENTS = b"Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"


def generate(
    service: Service, exchange: Exchange, name: str, version: str, *, streams: bool = False
) -> Coroutine[Any, Any, None] | None:
    model = service.find(name, version)
    if len(exchange.body) <= SMALL_BYTES:
        _GenerateCall(service, exchange, model, _read_form(exchange.body, model.admission.inputs), streams).start()
        return None

    async def generate_large() -> None:
        form = await exchange.while_connected(service.reader.read(_read_form, exchange.body, model.admission.inputs))
        _GenerateCall(service, exchange, service.find(name, version), form, streams).start()

    return generate_large()


generate_stream = partial(generate, streams=True)


def _read_form(text: bytes, specs: dict[str, TensorSpec]) -> RequestForm:
    fields, form = parse_object(text), RequestForm()
    nested = member(fields, "parameters", dict, {})
    fields.pop("parameters", None)
    if "id" not in specs and isinstance(fields.get("id"), str):
        form.id = member(fields, "id", str)
        del fields["id"]
    fields |= nested
    for name, spec in specs.items():
        if name in fields:
            array = _tensor(spec, fields.pop(name))
            form.add_input(name, spec.datatype, array.shape).array = array
    form.parameters = form.checked(fields)
    return form


def _tensor(spec: TensorSpec, value: Any) -> Array:
    """The innermost variable axis takes the elements that the fixed ones leave, and other variable axes are 1."""
    elements, _ = flatten(spec.name, value if type(value) is list else [value])
    fixed = math.prod(dim for dim in spec.shape if dim != VARIABLE)
    variable = [axis for axis, dim in enumerate(spec.shape) if dim == VARIABLE]
    shape = [abs(dim) for dim in spec.shape]
    if variable:
        shape[variable[-1]] = len(elements) // fixed
    if math.prod(shape) != len(elements):
        raise invalid(f"The schema can not convert input '{spec.name}' to tensor with proper shape")
    return from_json(spec.name, spec.datatype, shape, elements)


class _GenerateCall:
    def __init__(
        self, service: Service, exchange: Exchange, model: ServedModel, form: RequestForm, streams: bool
    ) -> None:
        self._exchange = exchange
        self._model = model
        self._streams = streams
        self._began = False
        self._only: bytes | None = None
        self._request = form.fill(model.name, None, service.shared_memory, form.id, self._respond)

    def start(self) -> None:
        self._exchange.on_hang_up = self._request.cancel
        self._model.submit(self._request)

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

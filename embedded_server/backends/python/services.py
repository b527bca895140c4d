"""The server's side of what a model asks for: other models' answers (BLS), model control, metrics and the log."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from embedded_server.backends.interface import Host
from embedded_server.backends.python.channel import Message
from embedded_server.backends.python.metrics import Series, model_metrics
from embedded_server.backends.python.protocol import SEQUENCE_END, SEQUENCE_START, response_fields
from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Request, Response

_log = logging.getLogger("embedded_server.models")
_SLOW_CALLS = ("load", "unload")


class Services:
    """For one process. `host` is None while a config is being completed, when there is only the log."""

    def __init__(self, name: str, host: Host | None, post: Callable[[Message], None]) -> None:
        self._name = name
        self._optional_host = host
        self._post = post
        self._submitted: dict[int, Request] = {}
        self._series: list[Series] = []

    @property
    def _host(self) -> Host:
        if self._optional_host is None:
            raise ServerError(ErrorStatus.UNAVAILABLE, "the server can't be called from auto_complete_config")
        return self._optional_host

    def handle(self, message: Message) -> None:
        match message.kind, message.body:
            case "log", (level, text):
                _log.log(level, "%s: %s", self._name, text)
            case "metric", (handle, operation, value):
                model_metrics(self._host.metrics).update(self._series[handle], operation, value)
            case "submit", (call_id, _):
                try:
                    self._submit(message)
                except ServerError as error:
                    self._reply(call_id, Response(error=error))
            case "abandon", call_id:
                if request := self._submitted.get(call_id):
                    self._host.cancel(request)
            case "call", (call_id, (function, arguments)) if function in _SLOW_CALLS:
                threading.Thread(target=self._call, args=(call_id, function, arguments), daemon=True).start()
            case "call", (call_id, (function, arguments)):
                self._call(call_id, function, arguments)

    def close(self) -> None:
        for request in list(self._submitted.values()):
            self._host.cancel(request)
        while self._series:
            model_metrics(self._host.metrics).release(self._series.pop())

    def _submit(self, message: Message) -> None:
        call_id, ((name, number), (request_id, sequence_id, flags, timeout, parameters, outputs)) = message.body
        version = "" if number < 0 else str(number)
        if not self._host.is_ready(name, version):
            raise ServerError(
                ErrorStatus.INTERNAL,
                f"Model {name} - Error when running inference: Failed for execute the inference request. "
                f"Model '{name}' is not ready.",
            )
        request = self._submitted[call_id] = Request(
            name,
            dict(message.tensors[0]),
            partial(self._reply, call_id),
            model_version=version,
            id=request_id,
            outputs=outputs,
            parameters=parameters,
            timeout_us=timeout,
            sequence_id=sequence_id,
            sequence_start=bool(flags & SEQUENCE_START),
            sequence_end=bool(flags & SEQUENCE_END),
        )
        self._host.submit(request)

    def _reply(self, call_id: int, response: Response) -> None:
        if response.final:
            self._submitted.pop(call_id, None)
        self._post(Message("reply", (call_id, response.final, response_fields(response)), [response.outputs]))

    def _call(self, call_id: int, function: str, arguments: tuple[Any, ...]) -> None:
        functions: dict[str, Callable[..., Any]] = {
            "is_ready": lambda name, version: self._host.is_ready(name, version),
            "load": lambda name, config, files: self._host.load(name, config, files),
            "unload": lambda name, dependents: self._host.unload(name, dependents=dependents),
            "open_metric": self._open_metric,
            "metric_value": lambda handle: self._series[handle].value,
        }
        try:
            result = functions[function](*arguments)
        except Exception as error:  # The model is waiting, so it must hear of any failure.
            result = ServerError.wrap(error)
        self._post(Message("reply", (call_id, True, result)))

    def _open_metric(self, *definition: Any) -> int:
        series = model_metrics(self._host.metrics).open(Series(*definition))
        if series in self._series:  # Some models open their metrics anew for each request.
            model_metrics(self._host.metrics).release(series)
        else:
            self._series.append(series)
        return self._series.index(series)

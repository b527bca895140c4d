"""An instance of a Python model: one process at a time, replaced whenever it dies."""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter_ns

from embedded_server.backends.interface import BatchResult, Host, ModelSource
from embedded_server.backends.python.channel import Message
from embedded_server.backends.python.process import ModelProcess, StubCommand
from embedded_server.backends.python.protocol import ResponseFields, request_fields
from embedded_server.backends.reshape import Reshape, input_reshapes, output_reshapes
from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Request, Response
from repotool.errors import RepotoolError
from repotool.tensors.wire import Array

_log = logging.getLogger(__name__)

FINALIZE_LIMIT_S = 30.0
_RETRY_DELAYS_S = (0.0, 0.0, 0.0, 1.0, 2.0, 5.0, 15.0)  # By the number of processes in a row that were given no batch.


class PythonInstance:
    """Whoever takes a request out of `_open` gives it its final response, so it gets exactly one.

    Three threads may: the instance's (for a returned response), the process's reader (for a sent one), and the
    supervisor (for a dead process). `_turn` is held for the length of a batch, which keeps the supervisor out.
    """

    may_run_on_loop = False

    def __init__(self, program: StubCommand, arguments: dict[str, str], source: ModelSource, host: Host) -> None:
        self._program = program
        self._arguments = arguments
        self._host = host
        self._input_reshapes = input_reshapes(source.config)
        self._output_reshapes = output_reshapes(source.config)
        self._open: dict[int, Request] = {}
        self._next_token = 0
        self._turn = threading.Condition()
        self._newest: ModelProcess | None = None  # Set while it starts, too.
        self._serving: ModelProcess | None = None
        self._start_error: RepotoolError | None = None
        self._has_started = False
        self._closing = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name=f"{program.name}_supervisor", daemon=True)
        self._supervisor.start()
        with self._turn:
            self._turn.wait_for(lambda: self._serving or self._start_error)
            error = self._start_error
        if error:
            self.close()
            raise error

    def execute(self, requests: Sequence[Request]) -> BatchResult:
        started = perf_counter_ns()
        fields = [request_fields(request) for request in requests]
        inputs = [_reshaped(request.inputs, self._input_reshapes) for request in requests]
        with self._turn:
            process, tokens = self._dispatch(requests, fields, inputs)
            sent = perf_counter_ns()
            try:
                reply = process.batches.receive()
            except ConnectionError:
                self._serving = None
                death = self._death(process)
                return BatchResult([Response(error=death) if self._open.pop(token, None) else None for token in tokens])
            received = perf_counter_ns()
            responses = [
                self._response(each, outputs) if each and self._open.pop(token, None) else None
                for token, each, outputs in zip(tokens, reply.body, reply.tensors, strict=True)
            ]
        return BatchResult(responses, sent - started, perf_counter_ns() - received)

    def close(self) -> None:
        self._closing.set()
        with self._turn:
            newest, serving = self._newest, self._serving
            if serving is not None:
                deadline = threading.Timer(FINALIZE_LIMIT_S, serving.stop, [0])
                deadline.start()
                with suppress(RepotoolError):  # It died instead.
                    serving.call("finalize")
                deadline.cancel()
                serving.stop()
            elif newest is not None:
                newest.stop(0)
        self._supervisor.join()

    def _dispatch(
        self, requests: Sequence[Request], fields: object, inputs: Sequence[Mapping[str, Array]]
    ) -> tuple[ModelProcess, range]:
        """A process that died while it was idle held none of these, so they wait for the next."""
        tokens = range(self._next_token, self._next_token + len(requests))
        self._next_token = tokens.stop
        for _ in range(2):
            self._turn.wait_for(lambda: self._serving or self._start_error)
            process = self._serving
            if process is None:
                break
            self._open.update(zip(tokens, requests, strict=True))
            try:
                process.batches.send(Message("execute", (tokens.start, fields), inputs))
            except ConnectionError:
                self._serving = None
                for token in tokens:
                    del self._open[token]
                continue
            for token, request in zip(tokens, requests, strict=True):
                request.on_cancel = notify = partial(process.cancel, token)
                if request.cancelled:
                    notify()
            return process, tokens
        cause = self._start_error or "it died again"
        raise ServerError(ErrorStatus.UNAVAILABLE, f"instance '{self._program.name}' could not be restarted: {cause}")

    def _response(self, fields: ResponseFields, outputs: Mapping[str, Array]) -> Response:
        error, final, parameters, is_returned = fields
        try:
            return Response(_reshaped(outputs, self._output_reshapes), error, final, parameters, is_returned)
        except ServerError as wrong_shape:
            return Response(error=wrong_shape, final=final)

    def _deliver(self, message: Message) -> None:
        token, fields = message.body
        response = self._response(fields, message.tensors[0])
        if request := (self._open.pop(token, None) if response.final else self._open.get(token)):
            self._host.send(request, response)

    def _death(self, process: ModelProcess) -> ServerError:
        return ServerError(
            ErrorStatus.INTERNAL, f"the process of instance '{self._program.name}' {process.exit_reason()}"
        )

    def _supervise(self) -> None:
        idle_deaths = 0
        while not self._closing.wait(_RETRY_DELAYS_S[min(idle_deaths, len(_RETRY_DELAYS_S) - 1)]):
            first_token = self._next_token
            started = self._run_one_process()
            if not started and not self._has_started:
                return
            idle_deaths = 0 if started and self._next_token > first_token else idle_deaths + 1

    def _run_one_process(self) -> bool:
        """Returns when the process has ended, with whether it had got through `initialize`."""
        process, error = None, None
        try:
            with self._turn:
                if self._closing.is_set():
                    return False
                process = self._newest = ModelProcess(self._program, self._host, self._deliver)
            process.call("initialize", self._arguments)
        except (RepotoolError, OSError) as failure:
            error = failure if isinstance(failure, RepotoolError) else RepotoolError(f"Python won't start: {failure}")
        with self._turn:
            self._serving, self._start_error = (None, error) if error else (process, None)
            self._has_started |= error is None
            self._turn.notify_all()
        if process is not None:
            if error:
                process.stop()
            process.finish()
            self._fail_open_requests(process, error)
        return error is None

    def _fail_open_requests(self, process: ModelProcess, start_error: RepotoolError | None) -> None:
        death = self._death(process)
        with self._turn:
            self._serving = None
            process.batches.close()
            while self._open:
                self._host.send(self._open.popitem()[1], Response(error=death))
        if self._has_started and not self._closing.is_set():
            _log.error("%s; starting another", start_error or death)


def _reshaped(tensors: Mapping[str, Array], reshapes: Mapping[str, Reshape]) -> dict[str, Array]:
    return {name: reshapes[name](array) if name in reshapes else array for name, array in tensors.items()}

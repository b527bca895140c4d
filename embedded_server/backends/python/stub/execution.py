"""Calling a model's `execute`, and making sure that each request gets its final response whatever the model does."""

import logging
import threading
import traceback
from collections import deque
from collections.abc import Coroutine, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import CoroutineType
from typing import Any

import numpy as np

from embedded_server.backends.python.channel import Message
from embedded_server.backends.python.protocol import SEQUENCE_START, response_fields
from embedded_server.backends.python.stub.errors import TritonModelException
from embedded_server.backends.python.stub.link import link
from embedded_server.backends.python.stub.requests import RELEASE_ALL, RELEASE_RESCHEDULE, InferenceRequest
from embedded_server.backends.python.stub.responses import InferenceResponse, to_response
from embedded_server.backends.python.stub.tensor import Tensor
from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Response

_OWN_FOLDER = str(Path(__file__).parents[1])


def describe(error: BaseException) -> str:
    """The exception and the model's frames, innermost first, in the form that Triton gives them."""
    frames = [
        f"  {frame.filename}({frame.lineno}): {frame.name}\n"
        for frame in reversed(traceback.extract_tb(error.__traceback__))
        if not frame.filename.startswith((_OWN_FOLDER, "<frozen")) and "/importlib/" not in frame.filename
    ]
    text = f"{type(error).__name__}: {error}" + (f"\n\nAt:\n{''.join(frames)}" if frames else "")
    return text.encode(errors="replace").decode()  # A lone surrogate could not be sent to a client.


class Executor:
    def __init__(self, model: Any, config: Mapping[str, Any], instance_name: str, version: int) -> None:
        self._model = model
        self._instance_name = instance_name
        self._identity = (config["name"], version)
        self._decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        self._max_requests = max(config["max_batch_size"], 1)
        self._sequence_batching = config.get("sequence_batching", {})
        self.rescheduled: deque[InferenceRequest] = deque()

    def answer(self, batch: Message) -> Message:
        """The reply has None in the place of each response that goes through a sender."""
        first_token, fields = batch.body
        tokens = range(first_token, first_token + len(fields))
        link().requests_opened(tokens)
        requests = [
            InferenceRequest._received(token, each, inputs, self._identity, self._decoupled)
            for token, each, inputs in zip(tokens, fields, batch.tensors, strict=True)
        ]
        responses = self._run(requests)
        for token, response in zip(tokens, responses, strict=True):
            if response is not None:
                link().request_closed(token)
        return Message(
            "done",
            [response and response_fields(response) for response in responses],
            [response.outputs if response else {} for response in responses],
        )

    def run_rescheduled(self) -> None:
        """One more step for the requests of an iterative sequence. Each has a sender by now."""
        self._run([self.rescheduled.popleft() for _ in range(min(len(self.rescheduled), self._max_requests))])

    def _run(self, requests: list[InferenceRequest]) -> list[Response | None]:
        try:
            responses = self._responses(requests, self._execute(requests))
        except BaseException as error:  # Even sys.exit() fails only the batch, as on Triton.
            failure = self._failure(error)
            return [_route(request, failure) for request in requests]
        return [_route(request, response) for request, response in zip(requests, responses, strict=True)]

    def _execute(self, requests: list[InferenceRequest]) -> Any:
        returned = self._model.execute(list(requests))  # A copy, since models pop from it.
        return self._run_coroutine(returned, requests) if isinstance(returned, CoroutineType) else returned

    def _responses(self, requests: list[InferenceRequest], returned: Any) -> list[Response | None]:
        responses: list[Response | None] = []
        for request, response in zip(requests, self._checked(returned, len(requests)), strict=True):
            if request._release_flags == RELEASE_RESCHEDULE:
                responses.append(self._reschedule(request))
            else:
                responses.append(to_response(response, request._outputs) if response else None)
        return responses

    def _checked(self, returned: Any, count: int) -> Sequence[InferenceResponse | None]:
        if returned is None:
            return [None] * count
        if self._decoupled:
            raise TritonModelException(
                f"Python model '{self._instance_name}' is using the decoupled mode and the execute function must "
                "return None."
            )
        if not isinstance(returned, list):
            raise TritonModelException(f"Expected a list in the execute return, found type '{type(returned)}'.")
        if len(returned) != count:
            raise TritonModelException(
                "Number of InferenceResponse objects do not match the number of InferenceRequest objects. "
                f"InferenceRequest(s) size is:{count}, and InferenceResponse(s) size is:{len(returned)}"
            )
        for response in returned:
            if response is not None and not isinstance(response, InferenceResponse):
                raise TritonModelException(
                    "Expected an 'InferenceResponse' object in the execute function return list, "
                    f"found type '{type(response)}'."
                )
        return returned

    def _reschedule(self, request: InferenceRequest) -> Response | None:
        if not self._sequence_batching.get("iterative_sequence"):
            cause = "Request is released with RESCHEDULE, but the model doesn't set iterative_sequence."
            return Response(error=ServerError(ErrorStatus.INVALID_ARG, cause))
        if request.is_cancelled():
            return Response(error=ServerError(ErrorStatus.CANCELLED, "Cancelled"))
        request.set_release_flags(RELEASE_ALL)
        request.set_flags(request.flags() & ~SEQUENCE_START)
        request._inputs = [self._after_start(tensor) for tensor in request.inputs()]
        self.rescheduled.append(request)
        return None

    def _after_start(self, tensor: Tensor) -> Tensor:
        """The tensor, or its false value if it is the control that marks the start of a sequence."""
        for each in self._sequence_batching["control_input"]:
            control = each["control"][0]
            if each["name"] == tensor.name() and control["kind"] == "CONTROL_SEQUENCE_START":
                false, _ = control["int32_false_true"] or control["fp32_false_true"] or control["bool_false_true"]
                return Tensor(tensor.name(), np.full_like(tensor.as_numpy(), false))
        return tensor

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any], requests: list[InferenceRequest]) -> Any:
        import asyncio  # A slow import, which most models don't need.

        if not self._decoupled:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        for request in requests:
            request.get_response_sender()  # Before the loop's thread can race this one to make it.
        # The next batch starts without waiting for this one.
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        future.add_done_callback(partial(self._coroutine_ended, requests))
        return None

    def _coroutine_ended(self, requests: list[InferenceRequest], future: Any) -> None:
        try:
            self._checked(future.result(), len(requests))
        except BaseException as error:
            failure = self._failure(error)
            for request in requests:
                _route(request, failure)

    @cached_property
    def _loop(self) -> Any:
        import asyncio

        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    def _failure(self, error: BaseException) -> Response:
        cause = f"Failed to process the request(s) for model '{self._instance_name}', message: {describe(error)}"
        link().send("log", (logging.ERROR, cause.rstrip()))
        return Response(error=ServerError(ErrorStatus.INTERNAL, cause))


def _route(request: InferenceRequest, response: Response | None) -> Response | None:
    """Once a request has a sender, everything goes through it, so that responses stay in order and one is final."""
    if response is None:
        request.get_response_sender()
    elif request._sender is not None:
        request._sender._deliver(response)
    else:
        request._token = None  # A sender made from now on would answer twice.
        return response
    return None

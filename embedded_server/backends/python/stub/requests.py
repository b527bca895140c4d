"""`pb_utils.InferenceRequest`: those that a model is given, and those that it sends to other models (BLS)."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from queue import SimpleQueue
from typing import Any, Self

from embedded_server.backends.python.channel import Message
from embedded_server.backends.python.protocol import RequestFields
from embedded_server.backends.python.stub.errors import TritonError, TritonModelException, require_text
from embedded_server.backends.python.stub.link import link
from embedded_server.backends.python.stub.responses import (
    InferenceResponse,
    InferenceResponseSender,
    from_reply,
    read_parameters,
    require_tensors,
)
from embedded_server.backends.python.stub.tensor import Tensor
from embedded_server.messages import Parameters
from repotool.tensors.wire import Array

RELEASE_ALL = 1
RELEASE_RESCHEDULE = 2


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


@dataclass
class PreferredMemory:
    """As on Triton, a preference and no promise. Outputs arrive in host memory."""

    preferred_memory_type: MemoryType
    preferred_device_id: int = 0


class InferenceTrace:
    def get_context(self, mode: str = "opentelemetry") -> None:
        """None, as on a Triton whose tracing is off."""


class InferenceRequest:
    # Set only on a request that came from the server.
    _token: int | None = None
    _decoupled = False
    _sender: InferenceResponseSender | None = None
    _release_flags = RELEASE_ALL

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or isinstance(requested_output_names, str):
            raise TypeError("InferenceRequest needs a list of inputs and a list of requested_output_names")
        self._model = (require_text(model_name, "model_name"), operator.index(model_version))
        self._inputs = require_tensors(inputs, "Input tensor for inference request")
        self._id = require_text(request_id, "request_id")
        self._correlation_id = correlation_id if isinstance(correlation_id, str) else operator.index(correlation_id)
        self._flags = operator.index(flags)
        self._timeout = operator.index(timeout)
        self._parameters = read_parameters(parameters)
        self._outputs = tuple(require_text(name, "An output's name") for name in requested_output_names)

    @classmethod
    def _received(
        cls, token: int, fields: RequestFields, inputs: Mapping[str, Array], model: tuple[str, int], decoupled: bool
    ) -> Self:
        """Skips the constructor's checks, which the server has made."""
        self = cls.__new__(cls)
        self._id, self._correlation_id, self._flags, self._timeout, self._parameters, self._outputs = fields
        self._inputs = [Tensor(name, array) for name, array in inputs.items()]
        self._token, self._model, self._decoupled = token, model, decoupled
        return self

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = operator.index(flags)

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters, separators=(",", ":"), ensure_ascii=False)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self._token in link().cancelled

    def set_release_flags(self, flags: int) -> None:
        self._release_flags = flags

    def get_response_sender(self) -> InferenceResponseSender:
        if self._token is None:
            raise TritonModelException("Only a request that was passed to `execute` has a response sender.")
        if self._sender is None:
            self._sender = InferenceResponseSender(self._token, self._outputs, self._decoupled)
        return self._sender

    def exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        return self._await(self._submit(), decoupled)

    def async_exec(self, decoupled: bool = False) -> Any:
        import asyncio  # A slow import, which most models don't need.

        # Submitted now, so that the size of the executor doesn't limit how many can share a batch.
        return asyncio.get_running_loop().run_in_executor(None, self._await, self._submit(), decoupled)

    def _submit(self) -> "ResponseIterator":
        fields = (self._id, self._correlation_id, self._flags, self._timeout, self._parameters, self._outputs)
        inputs = {tensor.name(): tensor.as_numpy() for tensor in self._inputs}
        return ResponseIterator(*link().request("submit", (self._model, fields), [inputs]))

    def _await(self, responses: "ResponseIterator", decoupled: bool) -> "InferenceResponse | ResponseIterator":
        if decoupled:
            return responses
        response = next(responses)
        if responses._finished:
            return response
        responses.cancel()
        cause = f"Model {self._model[0]} is using the decoupled transaction policy. Pass decoupled=True to `exec`."
        return InferenceResponse(error=TritonError(cause))


class ResponseIterator:
    """The responses to a BLS request, as they arrive. The last may be empty. It can be iterated over again."""

    def __init__(self, call_id: int, replies: SimpleQueue[Message]) -> None:
        self._call_id = call_id
        self._replies = replies
        self._seen: list[InferenceResponse] = []
        self._position = 0
        self._finished = False

    def __iter__(self) -> Self:
        if self._finished:
            self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        if self._position == len(self._seen):
            if self._finished:
                raise StopIteration
            reply = self._replies.get()
            self._finished = reply.body[1]
            self._seen.append(from_reply(reply.body, reply.tensors[0]))
        self._position += 1
        return self._seen[self._position - 1]

    def cancel(self) -> None:
        link().send("abandon", self._call_id)

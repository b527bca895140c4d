"""`pb_utils.InferenceResponse`, and the sender through which a model may answer at any time."""

import json
import threading
from collections.abc import Collection, Mapping, Sequence

from embedded_server.backends.python.protocol import ResponseFields, response_fields
from embedded_server.backends.python.stub.errors import TritonError, TritonModelException
from embedded_server.backends.python.stub.link import link
from embedded_server.backends.python.stub.tensor import Tensor
from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Parameters, Response
from repotool.tensors.wire import Array

COMPLETE_FINAL = 1


def read_parameters(parameters: Parameters | str | None) -> Parameters:
    """A dict, or the JSON that `parameters()` returns."""
    if not parameters:
        return {}
    values = json.loads(parameters) if isinstance(parameters, str) else parameters
    if not isinstance(values, dict):
        raise TypeError(f"parameters must be a dict, not {type(values).__name__}")
    for key, value in values.items():
        if not isinstance(key, str) or not isinstance(value, bool | int | float | str):
            raise TritonModelException(f"Expect parameters to map str to bool/int/float/str, found {key!r}: {value!r}")
    plain: Parameters = json.loads(json.dumps(values))  # Subclasses, such as a model's own enums, can't leave.
    return plain


def require_tensors(tensors: Sequence[Tensor], role: str) -> list[Tensor]:
    tensors = list(tensors)
    for tensor in tensors:
        if tensor is None:
            raise TritonModelException(f"{role} should not be empty.")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{role} must be a pb_utils.Tensor, not {type(tensor).__name__}")
    return tensors


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        if error is not None and not isinstance(error, TritonError):
            raise TypeError(f"error must be a pb_utils.TritonError, not {type(error).__name__}")
        self._tensors = require_tensors(output_tensors, "Output tensor for inference response")
        self._error = error
        self._parameters = read_parameters(parameters) if parameters else None

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


def to_response(response: InferenceResponse, wanted: Collection[str], final: bool = True) -> Response:
    if response._error is not None:
        error = ServerError(response._error.code(), response._error.message())
        return Response(error=error, final=final, is_returned=True)
    outputs = {each.name(): each.as_numpy() for each in response._tensors if not wanted or each.name() in wanted}
    return Response(outputs, None, final, response._parameters)


def from_reply(fields: ResponseFields, outputs: Mapping[str, Array]) -> InferenceResponse:
    error, _, parameters, _ = fields
    tensors = [Tensor(name, array) for name, array in outputs.items()]
    return InferenceResponse(tensors, TritonError(error.cause, error.status) if error else None, parameters)


class InferenceResponseSender:
    def __init__(self, token: int, wanted: Collection[str], decoupled: bool) -> None:
        self._token = token
        self._wanted = wanted
        self._decoupled = decoupled
        self._lock = threading.Lock()
        self._closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if response is not None and not isinstance(response, InferenceResponse):
            raise TypeError(f"response must be a pb_utils.InferenceResponse, not {type(response).__name__}")
        if flags not in (0, COMPLETE_FINAL):
            raise TritonModelException("Unable to send response. Unsupported flag provided.")
        if response is None and not flags:
            raise TritonModelException("Inference Response object must be provided when the response flags is zero.")
        if not self._decoupled and (response is None or not flags):
            raise TritonModelException("Non-decoupled model must send one response, with the final flag.")
        if not self._deliver(Response() if response is None else to_response(response, self._wanted, bool(flags))):
            raise TritonModelException("Unable to send response. Response sender has been closed.")

    def is_cancelled(self) -> bool:
        return self._token in link().cancelled

    def _deliver(self, response: Response) -> bool:
        """False if the final response has already gone."""
        with self._lock:
            if self._closed:
                return False
            link().send("response", (self._token, response_fields(response)), [response.outputs])
            if response.final:
                self._closed = True
                link().request_closed(self._token)
            return True

    def __del__(self) -> None:
        """Nobody can answer any more. Triton would leave the client waiting for ever."""
        if not self._closed:
            error = ServerError(ErrorStatus.INTERNAL, "The model neither returned a response nor sent one.")
            link().request_closed(self._token)
            last = Response(error=None if self._decoupled else error)
            link().send_later("response", (self._token, response_fields(last)), [{}])

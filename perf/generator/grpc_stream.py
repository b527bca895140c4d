"""Reading a stream of tokens that comes as the messages of `ModelStreamInfer`."""

from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from perf.clients.events import CUT
from perf.clients.grpc_answers import read_response
from perf.generator.generation import Generation, StreamFormat

_FINAL = "triton_final_response"
_PREFIX = 5  # Whether the message is compressed, which we never allow, and its length.


class GrpcStreamReader:
    def __init__(self, generation: Generation, form: StreamFormat) -> None:
        self._generation = generation
        self._format = form
        self._buffer = bytearray()
        self._awaits_final = False

    def feed(self, received: bytes) -> None:
        buffer = self._buffer
        buffer += received
        while len(buffer) >= (end := _PREFIX + int.from_bytes(buffer[1:_PREFIX])):
            try:
                message = service_pb2.ModelStreamInferResponse.FromString(bytes(buffer[_PREFIX:end]))
            except DecodeError as error:
                raise ValueError(error) from error
            del buffer[:end]
            parameters = message.infer_response.parameters
            self._awaits_final = _FINAL in parameters and not parameters[_FINAL].bool_param
            self._generation.read(_event(message), self._format)

    def finish(self) -> str | None:
        return CUT if self._awaits_final or self._buffer else None


def _event(message: Any) -> dict[str, Any]:
    answer = read_response(message.infer_response)
    if error := message.error_message or answer.error:
        return {"error": error}
    values = {name: array.flat[0] for name, array in answer.responses[0].items() if array.size}
    return {name: each.decode(errors="replace") if isinstance(each, bytes) else each for name, each in values.items()}

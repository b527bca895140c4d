"""Triton's gRPC stream. Each request has a stream of its own, so that it can be cancelled alone."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from perf.clients.grpc_answers import read_response
from perf.clients.grpc_channel import call_metadata, open_channel
from perf.endpoint import Endpoint
from perf.generator.generation import Generation, Route

_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
_FINAL = "triton_final_response"
_CONNECT_TIMEOUT_S = 5.0


class GrpcTransport:
    def __init__(self, endpoint: Endpoint, route: Route) -> None:
        self._route = route
        self._channel = open_channel(grpc.aio, endpoint)
        self._call = self._channel.stream_stream(
            _METHOD, response_deserializer=service_pb2.ModelStreamInferResponse.FromString
        )
        self._metadata = call_metadata(endpoint) or None

    async def connect(self) -> None:
        with suppress(TimeoutError):  # The failure comes again at the first request, which is where it is counted.
            await asyncio.wait_for(self._channel.channel_ready(), _CONNECT_TIMEOUT_S)

    async def close(self) -> None:
        await self._channel.close()

    async def stream(self, payload: bytes, generation: Generation) -> None:
        call = self._call(iter([payload]), metadata=self._metadata)
        awaits_final = False
        try:
            async for message in call:
                response = message.infer_response
                generation.read(
                    {"error": message.error_message} if message.error_message else _event(response), self._route
                )
                awaits_final = _FINAL in response.parameters and not response.parameters[_FINAL].bool_param
        except grpc.RpcError as error:
            generation.error = generation.error or error.details() or error.code().name
        finally:
            call.cancel()
        if awaits_final:
            generation.error = generation.error or "the stream was cut before its end"


def _event(response: Any) -> dict[str, Any]:
    answer = read_response(response)
    if answer.error:
        return {"error": answer.error}
    values = {name: array.flat[0] for name, array in answer.responses[0].items() if array.size}
    return {name: each.decode(errors="replace") if isinstance(each, bytes) else each for name, each in values.items()}

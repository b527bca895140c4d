"""Puts the handlers on grpcio's asyncio server."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc

from embedded_server.errors import ServerError, Status
from embedded_server.frontends.grpc.handlers import SERVICE_NAME, UnaryHandler, unary_handlers
from embedded_server.frontends.grpc.stream import InferenceStream
from embedded_server.frontends.service import Service
from embedded_server.options import Endpoint

_log = logging.getLogger(__name__)

_CODES = {
    Status.UNKNOWN: grpc.StatusCode.UNKNOWN,
    Status.INTERNAL: grpc.StatusCode.INTERNAL,
    Status.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Status.INVALID_ARG: grpc.StatusCode.INVALID_ARGUMENT,
    Status.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Status.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Status.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Status.CANCELLED: grpc.StatusCode.CANCELLED,
}
_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_DETAIL_BYTES = 2500  # Clients drop a status whose metadata passes 8 KiB, and escaping can triple its size.
# grpc.health.v1.HealthCheckResponse, whose only field is its status. Kubernetes' gRPC probes ask for it.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"


async def start_grpc(service: Service, endpoint: Endpoint) -> Any:
    """The running `grpc.aio.Server`. Raises OSError if the port can't be had."""
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # Or two servers would silently share a port.
            ("grpc.max_receive_message_length", min(service.limits.request_bytes, _MAX_MESSAGE_BYTES)),
            ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
        ]
    )

    async def stream(messages: AsyncIterator[bytes], context: Any) -> None:
        errors_end_call = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        try:
            async with aclosing(InferenceStream(service, errors_end_call).run(messages)) as responses:
                async for response in responses:
                    await context.write(response)
        except ServerError as error:
            _set_status(context, error)

    async def health(data: bytes, context: Any) -> bytes:
        return _SERVING if service.is_ready else _NOT_SERVING

    methods = {
        name: grpc.unary_unary_rpc_method_handler(_unary(call)) for name, call in unary_handlers(service).items()
    }
    methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(stream)
    checks = {"Check": grpc.unary_unary_rpc_method_handler(health)}
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(SERVICE_NAME, methods),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", checks),
        ]
    )
    try:
        server.add_insecure_port(str(endpoint))
    except RuntimeError as error:
        raise OSError(str(error)) from error
    await server.start()
    return server


def _unary(handler: UnaryHandler) -> Callable[[bytes, Any], Awaitable[bytes]]:
    async def call(data: bytes, context: Any) -> bytes:
        try:
            return await handler(data)
        except ServerError as error:
            _set_status(context, error)
        except Exception as error:
            _log.exception("Handling a gRPC call failed.")
            _set_status(context, ServerError.wrap(error))
        return b""

    return call


def _set_status(context: Any, error: ServerError) -> None:
    context.set_code(_CODES[error.status])
    context.set_details(str(error).encode(errors="backslashreplace")[:_MAX_DETAIL_BYTES].decode(errors="ignore"))

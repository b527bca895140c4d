"""The handlers on `grpc.aio`. It is the slower transport, and uses only grpcio's public interface."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc

from embedded_server.errors import ServerError
from embedded_server.frontends.grpc.handlers import STREAM_METHOD, UnaryHandler, unary_handlers, wait_or_cancel
from embedded_server.frontends.grpc.stream import InferenceStream
from embedded_server.frontends.grpc.transport import ERRORS_END_STREAM, Transport, channel_options, status_of
from embedded_server.frontends.service import Service
from embedded_server.options import ListenAddress


async def start_aio(service: Service, endpoint: ListenAddress) -> Transport:
    """Raises OSError if the port can't be had."""
    handlers = unary_handlers(service)
    methods = {path: grpc.unary_unary_rpc_method_handler(partial(_unary, each)) for path, each in handlers.items()}
    methods[STREAM_METHOD] = grpc.stream_stream_rpc_method_handler(partial(_stream, service))
    server = grpc.aio.server(options=channel_options(service.limits))
    for path, method in methods.items():
        _, service_name, name = path.split("/")
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service_name, {name: method})])
    try:
        server.add_insecure_port(str(endpoint))
    except RuntimeError as error:
        raise OSError(str(error)) from error
    await server.start()
    transport: Transport = server
    return transport


async def _unary(handler: UnaryHandler, data: bytes, context: Any) -> bytes:
    replies: asyncio.Queue[bytes | ServerError] = asyncio.Queue()
    outcome = await wait_or_cancel(replies, handler(data, replies.put_nowait))
    if isinstance(outcome, bytes):
        return outcome
    _set_status(context, outcome)
    return b""


async def _stream(service: Service, messages: AsyncIterator[bytes], context: Any) -> None:
    stream = InferenceStream(service, ERRORS_END_STREAM in map(tuple, context.invocation_metadata()))
    try:
        async with aclosing(stream.run(messages)) as responses:
            async for response in responses:
                await context.write(response)
    except ServerError as error:
        _set_status(context, error)


def _set_status(context: Any, error: ServerError) -> None:
    code, details = status_of(error)
    context.set_code(code)
    context.set_details(details)

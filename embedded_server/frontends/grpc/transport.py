"""What the two gRPC transports share. This is where the server's errors become status codes."""

from typing import Protocol

import grpc

from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.options import Limits

_CODES = {
    ErrorStatus.UNKNOWN: grpc.StatusCode.UNKNOWN,
    ErrorStatus.INTERNAL: grpc.StatusCode.INTERNAL,
    ErrorStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    ErrorStatus.INVALID_ARG: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorStatus.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    ErrorStatus.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    ErrorStatus.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    ErrorStatus.CANCELLED: grpc.StatusCode.CANCELLED,
}
_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_DETAIL_BYTES = 2500  # Clients drop a status whose metadata passes 8 KiB, and escaping can triple its size.
ERRORS_END_STREAM = ("triton_grpc_error", "true")  # The header by which a client asks for that.


class Transport(Protocol):
    async def stop(self, grace: float) -> None:
        """Take no more calls, and cancel those that outlast `grace` seconds."""


def channel_options(limits: Limits) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # Or two servers would silently share a port.
        ("grpc.enable_channelz", 0),
        ("grpc.max_receive_message_length", min(limits.request_bytes, _MAX_MESSAGE_BYTES)),
        ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
        # A burst waits for the event loop. By default gRPC starts to cancel calls once a thousand are waiting.
        ("grpc.server.max_pending_requests", 20_000),
        ("grpc.server.max_pending_requests_hard_limit", 20_000),
    ]


def status_of(error: ServerError) -> tuple[grpc.StatusCode, str]:
    details = str(error).encode(errors="backslashreplace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
    return _CODES[error.status], details

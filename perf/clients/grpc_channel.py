"""Opening a gRPC channel to an endpoint."""

from typing import Any

import grpc

from perf.endpoint import Endpoint

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # A retried request would hide a failure, and a proxy from the environment would add its own latency.
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    # A server that is still starting is polled; the default pause grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(api: Any, endpoint: Endpoint) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    tls = endpoint.tls
    if tls is None:
        return api.insecure_channel(endpoint.address, _OPTIONS)
    files = (tls.ca_file, tls.key_file or tls.cert_file, tls.cert_file)
    credentials = grpc.ssl_channel_credentials(*(file.read_bytes() if file else None for file in files))
    return api.secure_channel(endpoint.address, credentials, _OPTIONS)


def call_metadata(endpoint: Endpoint) -> tuple[tuple[str, str], ...]:
    return tuple((name.lower(), value) for name, value in endpoint.headers)

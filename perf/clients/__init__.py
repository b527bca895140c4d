"""For each protocol, a `Client` for control and a lean `Sender` for load. gRPC, slow to load, is imported on use."""

from perf.clients.base import Client, OnAnswer, OnData, Sender
from perf.endpoint import Endpoint, Protocol


def open_client(endpoint: Endpoint) -> Client:
    if endpoint.protocol is Protocol.GRPC:
        from perf.clients.grpc_client import GrpcClient

        return GrpcClient(endpoint)
    from perf.clients.http_client import HttpClient

    return HttpClient(endpoint)


def open_sender(endpoint: Endpoint, on_answer: OnAnswer, on_data: OnData | None = None) -> Sender:
    """With `on_data`, the answers are streams."""
    if endpoint.protocol is Protocol.GRPC:
        from perf.clients.grpc_sender import GrpcSender

        return GrpcSender(endpoint, on_answer, on_data)
    from perf.clients.http_sender import HttpSender

    return HttpSender(endpoint, on_answer, on_data)

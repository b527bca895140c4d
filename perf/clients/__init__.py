"""KServe v2 clients. gRPC is imported only where it is used, since it is slow to load."""

from perf.clients.base import Client, OnAnswer, Sender
from perf.endpoint import Endpoint, Protocol


def open_client(endpoint: Endpoint) -> Client:
    if endpoint.protocol is Protocol.GRPC:
        from perf.clients.grpc_client import GrpcClient

        return GrpcClient(endpoint)
    from perf.clients.http_client import HttpClient

    return HttpClient(endpoint)


def open_sender(endpoint: Endpoint, on_answer: OnAnswer) -> Sender:
    if endpoint.protocol is Protocol.GRPC:
        from perf.clients.grpc_sender import GrpcSender

        return GrpcSender(endpoint, on_answer)
    from perf.clients.http_sender import HttpSender

    return HttpSender(endpoint, on_answer)

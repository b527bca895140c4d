"""The generator's own HTTP/2, against grpcio's server."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from perf.clients.grpc_sender import GrpcSender
from perf.endpoint import Endpoint, Protocol


@contextmanager
def serving(answer, **options):
    options = {"max_receive_message_length": -1, **options}
    server = grpc.server(ThreadPoolExecutor(16), options=[(f"grpc.{key}", value) for key, value in options.items()])
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()


def errors_of(port, payloads, pause=0.0, headers=()):
    async def send():
        answers = asyncio.Queue()
        endpoint = Endpoint("127.0.0.1", port, Protocol.GRPC, headers=headers)
        sender = GrpcSender(endpoint, lambda *answer: answers.put_nowait(answer))
        await sender.connect(len(payloads))
        for number, payload in enumerate(payloads):
            sender.send(number, payload)
            await asyncio.sleep(pause)
        errors = dict([await answers.get() for _ in payloads])
        await sender.close()
        return [errors[number] for number in range(len(payloads))]

    return asyncio.run(asyncio.wait_for(send(), 60))


@pytest.mark.parametrize("options", [{}, {"http2.bdp_probe": 0, "http2.lookahead_bytes": 1000}])
def test_bodies_of_every_size_arrive_whole(options):
    payloads = [bytes([number]) * size for number, size in enumerate([0, 1, 16_379, 65_531, 300_000, 9_000_000] * 2)]
    seen = []
    with serving(lambda request, context: seen.append(request) or request * 2, **options) as port:
        assert errors_of(port, payloads) == [None] * len(payloads)
    assert sorted(seen) == sorted(payloads)


def test_each_error_reaches_its_own_request():
    def answer(request, context):
        if request != b"fine":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, request.decode())
        return dict(context.invocation_metadata())["x-team"].encode()

    with serving(answer, max_receive_message_length=1000) as port:
        payloads = [b"fine", "100% falsch: \u00e4".encode(), b"", b"x" * 5_000_000, b"fine"]
        errors = errors_of(port, payloads, headers=(("X-Team", "ranking"),))
    assert "larger than max" in errors.pop(3)
    assert errors == [None, "100% falsch: \u00e4", "gRPC status 3", None]


def test_a_limit_on_streams_holds_no_request_back():
    everyone = threading.Barrier(8, timeout=20)
    with serving(lambda request, context: bytes(everyone.wait()), max_concurrent_streams=2) as port:
        assert errors_of(port, [b"x"] * 8) == [None] * 8


def test_a_server_that_renews_its_connections_loses_no_request():
    peers = set()

    def answer(request, context):
        peers.add(context.peer())
        time.sleep(0.02)
        return request

    with serving(answer, max_connection_age_ms=100) as port:
        assert errors_of(port, [b"x"] * 200, pause=0.003) == [None] * 200
    assert len(peers) > 1


@pytest.mark.parametrize(("reply", "words"), [(b"HTTP/1.1 400 Bad Request\r\n\r\n", "not HTTP/2"), (b"", "closed")])
def test_a_server_of_another_kind_fails_the_request(reply, words):
    def answer(listener):
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.sendall(reply)
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(4096):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        assert words in errors_of(listener.getsockname()[1], [b"x"])[0]


def test_no_server_fails_every_request(closed_port):
    assert all(error.startswith("could not connect") for error in errors_of(closed_port, [b"x"] * 3))

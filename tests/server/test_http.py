"""HTTP as other clients send it, bad requests, and the stated limits."""

import gzip
import http.client
import json
import socket
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from tests.support.served_models import row, write_adder
from tests.support.server import running_server

INFER = "/v2/models/add/infer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("http")
    write_adder(repository, "add", 1)
    with running_server(repository, "--max-request-size=1MiB", "--http-max-input-size=100000") as running:
        yield running
        assert "Traceback" not in running.log()


def request(**changes):
    return {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1, 2], "data": [1, 2], **changes}]}


def post(content, headers=b""):
    body = json.dumps(content).encode()
    return b"POST %b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % (INFER.encode(), headers, len(body), body)


def converse(server, *parts):
    """Everything that the server sends until it closes the connection."""
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        for part in parts:
            connection.sendall(part)
        return connection.makefile("rb").read()


CLOSE = b"Connection: close\r\n"


def test_pipelined_requests_are_answered_in_order(server):
    requests = [post({**request(), "id": f"n{n}"}) for n in range(20)]
    answers = converse(server, b"".join([*requests, post(request(), CLOSE)]))
    places = [answers.index(b'"n%d"' % n) for n in range(20)]
    assert places == sorted(places) and answers.count(b"200 OK") == 21


def test_requests_with_the_same_head_and_form_get_their_own_answers(server):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        for n, request_id in enumerate(["aa", "bb", '"', "cc", "dd"]):
            tensor = {"name": "x", "datatype": "INT32", "shape": [1, 1], "parameters": {"binary_data_size": 4}}
            text = json.dumps({"id": request_id, "inputs": [tensor]}, separators=(",", ":")).encode()
            lengths = b"Inference-Header-Content-Length: %d\r\nContent-Length: %d" % (len(text), len(text) + 4)
            connection.sendall(
                b"POST %b HTTP/1.1\r\n%b\r\n\r\n%b%b" % (INFER.encode(), lengths, text, row(n).tobytes())
            )
            response = http.client.HTTPResponse(connection)
            response.begin()
            answer = json.loads(response.read())
            assert (answer["id"], answer["outputs"][0]["data"]) == (request_id, [n + 1])


def test_a_repeated_head_may_arrive_before_its_body(server):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        head = post(request()).index(b"{")
        for n, cuts in enumerate([[], [head], [head, head + 5], [], [head - 1], [], [head]]):
            data = post(request(data=[n, n]))
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                connection.sendall(data[start:end])
                assert server.is_live()  # By then the server has read that part.
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert json.loads(response.read())["outputs"][0]["data"] == [n + 1, n + 1]


def test_a_request_may_arrive_a_byte_at_a_time(server):
    assert b'"data":[2,3]' in converse(server, *[bytes([byte]) for byte in post(request(), CLOSE)])


@pytest.mark.parametrize("header", [b"Expect: 100-continue\r\n", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"])
def test_the_headers_of_curl_and_java_are_understood(server, header):
    assert converse(server, post(request(), header), post(request(), CLOSE)).count(b'"data":[2,3]') == 2


def test_a_chunked_body_is_read(server):
    body = json.dumps(request()).encode()
    head = b"POST %b HTTP/1.1\r\n%bTransfer-Encoding: chunked\r\n\r\n" % (INFER.encode(), CLOSE)
    assert b'"data":[2,3]' in converse(server, head, b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))


def test_a_raw_body_is_the_only_input(server):
    status, body = server.call(INFER, row(1, 2, 3).tobytes(), {"Inference-Header-Content-Length": "0"})
    assert status == 200 and body.endswith(row(2, 3, 4).tobytes())


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 500, "failed to parse the request JSON"),
        ({}, 500, "'inputs'"),
        (request(data=[1.5, 2]), 500, "not INT32"),
        (request(data=["1", "2"]), 500, "not INT32"),
        (request(data=[1]), 500, "1 elements for the shape [1, 2]"),
        (request(data=[2**40, 1]), 400, "out of bounds"),
        (request(shape=[-1, 2]), 500, "non-negative"),
        (request(datatype="FP16"), 400, "binary data format"),
        (request(datatype="float"), 400, "unknown data-type"),
        (request(parameters={"binary_data_size": 8}), 400, "8 additional bytes"),
        (request(parameters={"shared_memory_region": "a"}), 400, "--allow-client-shm"),
        ({**request(), "parameters": {"priority": -1}}, 400, "'priority'"),
        ({"inputs": request()["inputs"] * 2}, 400, "already exists"),
    ],
)
def test_a_bad_body_is_explained(server, body, status, words):
    answer = server.call(INFER, body)
    assert answer[0] == status and words in json.loads(answer[1])["error"]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2**65)
    | st.floats()
    | st.sampled_from(["", "x", "y", "BYTES", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["name", "parameters", "binary_data_size", "classification", "timeout"]), inner
        )
    ),
    max_leaves=5,
)


@settings(max_examples=300)
@given(st.sampled_from(["name", "datatype", "shape", "data", "parameters", "id", "outputs", "x"]), JSON, st.booleans())
def test_any_json_gets_a_considered_answer(server, field, value, in_tensor):
    for path, body in [(INFER, request()), ("/v2/models/add/generate", {"x": 1})]:
        status, content = server.call(path, request(**{field: value}) if in_tensor else {**body, field: value})
        assert ("error" in json.loads(content)) == (status != 200)
    assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", INFER, 405), ("POST", "/v2/health/live", 405), ("GET", "/v1", 404), ("GET", "/v2/models/add?a=b", 200)],
)
def test_routes_and_methods(server, method, path, status):
    assert server.call(path, method=method)[0] == status


def test_what_is_not_http_is_refused(server):
    assert converse(server, b"\x16\x03\x01 hello\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert converse(server, b"GET / HTTP/1.1\r\nLong: " + b"a" * 100_000).startswith(b"HTTP/1.1 431")


def test_an_oversized_request_is_refused_before_its_body_arrives(server):
    answer = converse(server, b"POST %b HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n" % INFER.encode())
    assert answer.startswith(b"HTTP/1.1 413") and b"--max-request-size" in answer


def test_clients_see_the_size_limit(client):
    assert client.infer("add", np.ones((1, 200_000), np.int32)).as_numpy("y").sum() == 400_000
    with pytest.raises(InferenceServerException) as caught:
        client.infer("add", np.ones((1, 300_000), np.int32))
    assert caught.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED")


def test_json_and_decompressed_bodies_have_their_own_limit(server):
    for body, headers in [(b" " * 200_000, {}), (gzip.compress(b" " * 50_000_000), {"Content-Encoding": "gzip"})]:
        status, content = server.call(INFER, body, headers)
        assert status == 400 and b"--http-max-input-size" in content


def test_clients_that_hang_up_leave_it_serving(server):
    host, port = server.http.split(":")
    whole = post(request())
    for length in range(0, len(whole) + 1, 4):
        with socket.create_connection((host, int(port))) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", length % 8 > 0, 0))
            connection.sendall(whole + whole[:length])
    assert server.json(INFER, request())["outputs"][0]["data"] == [2, 3]

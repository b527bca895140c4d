"""A request past each of the server's limits, for a model `add` with the input `x`."""

import http.client
import json
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import grpc
from tritonclient.grpc import service_pb2

from repotool.formats.protobuf_wire import encode_field

INFER = "/v2/models/add/infer"
_SERVICE = "/inference.GRPCInferenceService"
_MIB = bytes(1 << 20)


class Refused(NamedTuple):
    send: Callable  # Takes the server, and returns its answer as text.
    words: str


def post(path, headers, parts, server):
    """Sends on after a refusal, as clients do."""
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), timeout=120) as connection:
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        with suppress(ConnectionError):
            for part in (f"POST {path} HTTP/1.1\r\n{head}\r\n".encode(), *parts):
                connection.sendall(part)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return f"{response.status} {json.loads(response.read()).get('error')}"


def call(method, data, server, compression=None):
    with grpc.insecure_channel(server.grpc, [("grpc.use_local_subchannel_pool", 1)], compression) as channel:
        try:
            if method == "ModelStreamInfer":
                (answer,) = channel.stream_stream(f"{_SERVICE}/{method}")(iter([data]), timeout=120)
                return service_pb2.ModelStreamInferResponse.FromString(answer).error_message
            channel.unary_unary(f"{_SERVICE}/{method}")(data, timeout=120)
        except grpc.RpcError as error:
            return f"{error.code().name} {error.details()}"
    return "OK"


def _whole(body, path=INFER, headers=None):
    return partial(post, path, {"Content-Length": len(body), **(headers or {})}, [body])


def _infer(shape=b"1,1", data=b"1", more=b"", datatype=b"INT32"):
    return _whole(
        b'{"inputs":[{"name":"x","datatype":"%b","shape":[%b],"data":[%b]}]%b}' % (datatype, shape, data, more)
    )


def _gzipped(mebibytes):
    deflater = zlib.compressobj(1, wbits=31)
    return b"".join(deflater.compress(_MIB) for _ in range(mebibytes)) + deflater.flush()


def in_content(size):
    """Requests of up to about `size` bytes, which is at least 150 kB, that are past the limits on their content."""
    keys = b",".join(b'"%d":1' % number for number in range(size // 12))
    deep = b"[" * 900 + b"1" + b"]" * 900 + b",1" * (size // 2)
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, 1]}
    valid = service_pb2.ModelInferRequest(model_name="add", inputs=[tensor], raw_input_contents=[bytes(4)])
    strings = {"name": "x", "datatype": "BYTES", "shape": [1, 2**21]}
    header = json.dumps({"inputs": [{**strings, "parameters": {"binary_data_size": size}}]}).encode()
    rank, entries = "the most is 32", "more than 10000 inputs, outputs and parameters"
    messages = {
        "rank": (encode_field(1, b"add") + encode_field(5, encode_field(3, b"\x7f" * size)), rank),
        "outputs": (valid.SerializeToString() + encode_field(6, b"") * (size // 2), entries),
        "parameters": (
            valid.SerializeToString()
            + b"".join(encode_field(4, encode_field(1, b"%d" % n)) for n in range(size // 12)),
            entries,
        ),
        "strings": (
            service_pb2.ModelInferRequest(
                model_name="add", inputs=[strings], raw_input_contents=[bytes(size)]
            ).SerializeToString(),
            "BYTES elements",
        ),
    }
    return {
        "http rank": Refused(_infer(shape=b",".join([b"%d" % 2**62] * (size // 20))), rank),
        "http nesting": Refused(_infer(data=deep), "nested more than 100"),
        "http nesting in generate": Refused(_whole(b'{"x":[%b]}' % deep, "/v2/models/add/generate"), "nested"),
        "http brackets": Refused(_whole(b"[" * size), "failed to parse"),
        "http outputs": Refused(_infer(more=b',"outputs":[%b]' % b",".join([b'{"name":"y"}'] * (size // 13))), entries),
        "http parameters": Refused(_infer(more=b',"parameters":{%b}' % keys), entries),
        "http parameters in generate": Refused(_whole(b"{%b}" % keys, "/v2/models/add/generate"), entries),
        "http strings": Refused(
            _whole(header + bytes(size), headers={"Inference-Header-Content-Length": len(header)}), "BYTES elements"
        ),
        **{
            f"grpc {name}{where}": Refused(partial(call, method, data), words)
            for name, (data, words) in messages.items()
            for method, where in (("ModelInfer", ""), ("ModelStreamInfer", " on a stream"))
        },
    }


def in_size(json_mebibytes, request_mebibytes):
    """Requests of these sizes, which are past `--http-max-input-size` and `--max-request-size`."""
    json_size, too_much_json = json_mebibytes << 20, "400 The request's JSON"
    length, chunked = {"Content-Length": json_size}, {"Transfer-Encoding": "chunked"}
    blanks, chunks = [_MIB] * json_mebibytes, [b"100000\r\n%b\r\n" % _MIB] * json_mebibytes
    binary = {"Inference-Header-Content-Length": 10, "Content-Length": request_mebibytes << 20}
    largest = encode_field(7, bytes(request_mebibytes << 20))
    return {
        "http JSON": Refused(partial(post, INFER, length, blanks), too_much_json),
        "http JSON in chunks": Refused(partial(post, INFER, chunked, chunks), too_much_json),
        "http JSON before binary": Refused(
            partial(post, INFER, {**length, "Inference-Header-Content-Length": json_size - 4}, blanks), too_much_json
        ),
        "http JSON in gzip": Refused(
            _whole(_gzipped(json_mebibytes), headers={"Content-Encoding": "gzip"}), too_much_json
        ),
        "http tiny chunks": Refused(partial(post, INFER, chunked, [b"1\r\n \r\n" * 500_000]), "chunks"),
        "http trailers": Refused(partial(post, INFER, chunked, [b"0\r\n", b"a: b\r\n" * 500_000]), "trailers"),
        "http binary": Refused(partial(post, INFER, binary, [_MIB] * request_mebibytes), "413"),
        "http index": Refused(partial(post, "/v2/repository/index", length, blanks), "400 this call takes"),
        "http load": Refused(partial(post, "/v2/repository/models/add/load", length, blanks), "503 explicit"),
        "http no route": Refused(partial(post, "/v2/models/add/predict", length, blanks), "404"),
        "grpc size": Refused(partial(call, "ModelInfer", largest), "RESOURCE_EXHAUSTED"),
        "grpc size in gzip": Refused(
            partial(call, "ModelInfer", largest, compression=grpc.Compression.Gzip), "RESOURCE_EXHAUSTED"
        ),
        "grpc metadata": Refused(partial(call, "ModelMetadata", encode_field(1, _MIB)), "this call takes"),
    }

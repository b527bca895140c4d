"""KServe v2 over HTTP. tritonclient's own is not used: it runs on gevent, which prints a traceback at Ctrl-C."""

import http.client
import io
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import cast
from urllib.parse import quote

import orjson

from perf.clients.base import (
    ANSWER_TIMEOUT_S,
    CONTROL_TIMEOUT_S,
    CREDENTIALS_HELP,
    LOAD_TIMEOUT_S,
    AccessError,
    Answer,
    InferRequest,
    Json,
    NoRouteError,
    RefusedError,
    StuckModelError,
    UnreachableError,
)
from perf.clients.http_answers import read_body, read_events, read_response
from perf.endpoint import Endpoint
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import Array, encode_tensor


def error_text(status: int, body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        text = " ".join(body[:200].decode(errors="replace").split())
        return f"HTTP {status} {http.client.responses.get(status, '') if text.startswith('<') else text}".rstrip()


def _refusal(path: str, response: http.client.HTTPResponse, body: bytes) -> RepotoolError:
    status, text = response.status, error_text(response.status, body)
    if text.startswith(f"HTTP {status}"):  # Not the server's own words, which would say what they are about.
        text += f", for {path}."
    if location := response.getheader("Location"):
        return AccessError(text, f"It redirects to {location}. Give the server's address as it is there.")
    if status in (401, 407):
        return AccessError(text, CREDENTIALS_HELP)
    if status == 403:
        return NoRouteError(text, CREDENTIALS_HELP)
    return NoRouteError(text) if status in (404, 405) else RefusedError(text)


def encode_post(endpoint: Endpoint, path: str, body: bytes, headers: Mapping[str, str]) -> bytes:
    """A whole request, as `HttpSender` takes it."""
    fields = _headers(endpoint, {**headers, "Content-Length": str(len(body))})
    start = f"POST {path}{endpoint.query} HTTP/1.1"
    return "\r\n".join([start, *map(": ".join, fields.items()), "", ""]).encode() + body


def _headers(endpoint: Endpoint, own: Mapping[str, str]) -> dict[str, str]:
    users = {name.title(): value for name, value in endpoint.headers}
    return {"Host": endpoint.address, **users, **own}


class _Received(io.BytesIO):
    """Bytes that have come already, with as much of a socket as `HTTPResponse` uses."""

    def makefile(self, mode: str) -> io.BytesIO:
        return self


class HttpClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def server_metadata(self) -> Json:
        with suppress(NoRouteError):
            return self._get("")
        return {}

    def is_live(self) -> bool:
        return self._succeeds("/health/live", if_no_route=True)

    def is_ready(self) -> bool:
        return self._succeeds("/health/ready", if_no_route=True)

    def is_model_ready(self, model: str, version: str = "") -> bool:
        return self._succeeds(f"{model_path(model, version)}/ready")

    def model_metadata(self, model: str, version: str = "") -> Json:
        return self._get(model_path(model, version))

    def model_config(self, model: str, version: str = "") -> Json:
        return self._get(f"{model_path(model, version)}/config")

    def statistics(self, model: str = "") -> Json:
        return self._get(f"{model_path(model)}/stats" if model else "/models/stats")

    def repository_index(self) -> list[Json]:
        return list(orjson.loads(self._call("POST", "/repository/index", b"{}")))

    def load(self, model: str, config: Json | None = None) -> None:
        body = {} if config is None else {"parameters": {"config": orjson.dumps(config).decode()}}
        with self._waiting_for(model, LOAD_TIMEOUT_S):
            self._call("POST", f"/repository{model_path(model)}/load", orjson.dumps(body), timeout=LOAD_TIMEOUT_S)

    def unload(self, model: str) -> None:
        self._call("POST", f"/repository{model_path(model)}/unload", b"{}")

    def register_region(self, name: str, key: str, size: int) -> None:
        body = orjson.dumps({"key": key, "offset": 0, "byte_size": size})
        self._call("POST", f"/systemsharedmemory/region/{name}/register", body)

    def unregister_region(self, name: str) -> None:
        self._call("POST", f"/systemsharedmemory/region/{name}/unregister", b"")

    def infer(self, request: InferRequest, timeout: float = CONTROL_TIMEOUT_S) -> None:
        with self._waiting_for(request.model, timeout):
            self._call("POST", *_inference(request), timeout)

    def exchange(self, requests: Sequence[InferRequest]) -> list[Answer]:
        with self._waiting_for(requests[0].model, ANSWER_TIMEOUT_S):
            return self._exchange([self.encode(request) for request in requests], read_response)

    def exchange_streams(self, requests: Sequence[InferRequest], outputs: Sequence[TensorSpec]) -> list[Answer]:
        payloads = [self._post(*_generation(request)) for request in requests]
        with self._waiting_for(requests[0].model, ANSWER_TIMEOUT_S):
            return self._exchange(payloads, lambda response: read_events(response, outputs))

    def encode(self, request: InferRequest) -> bytes:
        return self._post(*_inference(request))

    def decode(self, kept: bytes) -> Answer:
        with http.client.HTTPResponse(cast(socket.socket, _Received(kept))) as response:
            response.begin()
            return read_response(response)

    def close(self) -> None:
        """Nothing is held: each call has its own connection, so none can go stale between runs."""

    def fetch(self, path: str, timeout: float) -> bytes:
        """GET a path outside the protocol's own, such as /metrics."""
        return self._request("GET", path, None, {}, timeout)

    def _post(self, path: str, body: bytes, headers: Mapping[str, str]) -> bytes:
        return encode_post(self._endpoint, f"{self._endpoint.path_prefix}/v2{path}", body, headers)

    def _exchange(self, payloads: Sequence[bytes], read: Callable[[http.client.HTTPResponse], Answer]) -> list[Answer]:
        with ExitStack() as held:
            connections = [held.enter_context(self._connection(ANSWER_TIMEOUT_S)) for _ in payloads]
            for connection, payload in zip(connections, payloads, strict=True):
                connection.send(payload)
            answers = []
            for connection in connections:
                response = held.enter_context(http.client.HTTPResponse(connection.sock))
                response.begin()
                refused = response.status != 200
                answers.append(
                    Answer(error=error_text(response.status, read_body(response))) if refused else read(response)
                )
        return answers

    @contextmanager
    def _waiting_for(self, model: str, timeout: float) -> Iterator[None]:
        try:
            yield
        except UnreachableError as error:
            if isinstance(error.__cause__, TimeoutError) and self.is_live():
                raise StuckModelError(model, timeout) from error
            raise

    @contextmanager
    def _connection(self, timeout: float) -> Iterator[http.client.HTTPConnection]:
        endpoint = self._endpoint
        connection = (
            http.client.HTTPSConnection(endpoint.host, endpoint.port, timeout=timeout, context=endpoint.tls.context())
            if endpoint.tls
            else http.client.HTTPConnection(endpoint.host, endpoint.port, timeout=timeout)
        )
        try:
            with closing(connection):
                connection.connect()
                yield connection
        except OSError as error:
            raise UnreachableError(endpoint.address, "HTTP", error.strerror or error) from error
        except http.client.HTTPException as error:
            raise UnreachableError(endpoint.address, "HTTP", "what it sent is not HTTP/1.1") from error

    def _succeeds(self, path: str, if_no_route: bool = False) -> bool:
        try:
            self._call("GET", path)
        except NoRouteError:
            return if_no_route
        except (RefusedError, UnreachableError):
            return False
        return True

    def _get(self, path: str) -> Json:
        try:
            return dict(orjson.loads(self._call("GET", path)))
        except (ValueError, TypeError) as error:
            raise UnreachableError(self._endpoint.address, "KServe v2", "its answer is not a JSON object") from error

    def _call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = CONTROL_TIMEOUT_S,
    ) -> bytes:
        return self._request(method, f"{self._endpoint.path_prefix}/v2{path}", body, headers or {}, timeout)

    def _request(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], timeout: float) -> bytes:
        with self._connection(timeout) as connection:
            connection.request(method, path + self._endpoint.query, body, _headers(self._endpoint, headers))
            response = connection.getresponse()
            content = read_body(response)
        if response.status != 200:
            raise _refusal(path, response, content)
        return content


def model_path(model: str, version: str = "") -> str:
    return f"/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")


def _inference(request: InferRequest) -> tuple[str, bytes, dict[str, str]]:
    """The path, body and headers of a request."""
    inputs, blobs = [], []
    for name, array in request.inputs.items():
        tensor: Json = {"name": name, "shape": array.shape, "datatype": DataType.from_dtype(array.dtype).value}
        if name in request.shared:
            tensor["parameters"] = request.shared[name]
        elif request.binary:
            blobs.append(encode_tensor(array))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = _json_values(array)
        inputs.append(tensor)
    parameters = {**request.parameters, **({"binary_data_output": True} if request.binary else {})}
    document: Json = {"inputs": inputs, "parameters": parameters}
    if request.outputs:
        usual = {"binary_data": request.binary, **({"classification": request.classes} if request.classes else {})}
        document["outputs"] = [
            {"name": name, "parameters": request.shared.get(name, usual)} for name in request.outputs
        ]
    head = orjson.dumps(document)
    headers = {"Content-Type": "application/json"}
    if blobs:
        headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(head))}
    return f"{model_path(request.model, request.version)}/infer", b"".join([head, *blobs]), headers


def _generation(request: InferRequest) -> tuple[str, bytes, dict[str, str]]:
    """The same for `generate_stream`, which takes each input as a flat list and works out its shape."""
    fields: Json = {"parameters": dict(request.parameters)} if request.parameters else {}
    for name, array in request.inputs.items():
        values = _json_values(array)
        fields[name] = values[0] if len(values) == 1 else values
    path = f"{model_path(request.model, request.version)}/generate_stream"
    return path, orjson.dumps(fields), {"Content-Type": "application/json"}


def _json_values(array: Array) -> list[object]:
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in array.ravel().tolist()]

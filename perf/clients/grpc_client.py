"""KServe v2 over gRPC, on tritonclient's generated messages."""

import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import orjson
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2, service_pb2_grpc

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
    Parameters,
    RefusedError,
    StuckModelError,
    UnreachableError,
)
from perf.clients.grpc_answers import read_response, read_stream
from perf.endpoint import Endpoint
from repotool.config import config_to_json
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import encode_tensor

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # With no retry policy, gRPC sends again only what the server never began, as when a proxy renews a connection.
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.per_rpc_retry_buffer_size", 2**31 - 1),
    ("grpc.enable_http_proxy", 0),  # It would add its own latency.
    # A server that is still starting is polled; the default pause grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),
]


class GrpcClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel = _open_channel(endpoint)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def server_metadata(self) -> Json:
        with suppress(NoRouteError):
            return _as_json(self._call_with("ServerMetadata"))
        return {}

    def is_live(self) -> bool:
        return self._affirms("ServerLive", "live")

    def is_ready(self) -> bool:
        return self._affirms("ServerReady", "ready")

    def is_model_ready(self, model: str, version: str = "") -> bool:
        return self._affirms("ModelReady", "ready", name=model, version=version)

    def model_metadata(self, model: str, version: str = "") -> Json:
        return _as_json(self._call_with("ModelMetadata", name=model, version=version))

    def model_config(self, model: str, version: str = "") -> Json:
        return config_to_json(self._call_with("ModelConfig", name=model, version=version).config)

    def statistics(self, model: str = "") -> Json:
        return _as_json(self._call_with("ModelStatistics", name=model))

    def repository_index(self) -> list[Json]:
        return list(_as_json(self._call_with("RepositoryIndex"))["models"])

    def load(self, model: str, config: Json | None = None) -> None:
        parameters = {} if config is None else {"config": {"string_param": orjson.dumps(config).decode()}}
        message = service_pb2.RepositoryModelLoadRequest(model_name=model, parameters=parameters)
        self._call("RepositoryModelLoad", message, LOAD_TIMEOUT_S)

    def unload(self, model: str) -> None:
        self._call_with("RepositoryModelUnload", model_name=model)

    def register_region(self, name: str, key: str, size: int) -> None:
        self._call_with("SystemSharedMemoryRegister", name=name, key=key, byte_size=size)

    def unregister_region(self, name: str) -> None:
        self._call_with("SystemSharedMemoryUnregister", name=name)

    def infer(self, request: InferRequest, timeout: float = CONTROL_TIMEOUT_S) -> None:
        self._call("ModelInfer", _inference(request), timeout)

    def exchange(self, requests: Sequence[InferRequest]) -> list[Answer]:
        messages = [_inference(request) for request in requests]
        calls = [self._stub.ModelInfer.future(message, **self._call_options(ANSWER_TIMEOUT_S)) for message in messages]
        return self._answers(requests, calls, lambda call: read_response(call.result()))

    def exchange_streams(self, requests: Sequence[InferRequest], outputs: Sequence[TensorSpec]) -> list[Answer]:
        messages = [_inference(request) for request in requests]
        # A stream for each, which the server closes after the request's last response.
        options = self._call_options(ANSWER_TIMEOUT_S)
        calls = [self._stub.ModelStreamInfer(iter([message]), **options) for message in messages]
        return self._answers(requests, calls, read_stream)

    def encode(self, request: InferRequest) -> bytes:
        return bytes(_inference(request).SerializeToString())

    def decode(self, kept: bytes) -> Answer:
        try:
            return read_response(service_pb2.ModelInferResponse.FromString(kept[5:]))  # After a flag and the length.
        except DecodeError as error:
            return Answer(error=f"the answer is not KServe v2: {error}")

    def close(self) -> None:
        self._channel.close()

    def _affirms(self, method: str, answer: str, **fields: Any) -> bool:
        try:
            return bool(getattr(self._call_with(method, **fields), answer))
        except (RefusedError, UnreachableError):
            return False

    def _answers(
        self, requests: Sequence[InferRequest], calls: list[Any], read: Callable[[Any], Answer]
    ) -> list[Answer]:
        answers = []
        for request, call in zip(requests, calls, strict=True):
            try:
                answers.append(read(call))
            except grpc.RpcError as error:
                answers.append(Answer(error=self._refusal("ModelInfer", error, request.model, ANSWER_TIMEOUT_S)))
        return answers

    def _call_options(self, timeout: float) -> Json:
        return {"timeout": timeout, "metadata": self._endpoint.grpc_metadata}

    def _call_with(self, method: str, **fields: Any) -> Any:
        return self._call(method, getattr(service_pb2, f"{method}Request")(**fields))

    def _call(self, method: str, message: Any, timeout: float = CONTROL_TIMEOUT_S) -> Any:
        try:
            return getattr(self._stub, method)(message, **self._call_options(timeout))
        except grpc.RpcError as error:
            details = self._refusal(method, error, getattr(message, "model_name", ""), timeout)
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise AccessError(f"{method} was refused: {details}", CREDENTIALS_HELP) from error
            is_barred = error.code() in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED)
            raise (NoRouteError if is_barred else RefusedError)(details) from error

    def _refusal(self, method: str, error: Any, model: str, timeout: float) -> str:
        """What the server said. Raises UnreachableError if it was not the server that spoke."""
        details = str(error.details() or error.code().name)
        # UNAVAILABLE is both what a server says when it is busy, and what gRPC says when there is no server.
        silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
        if silent and (method == "ServerLive" or not self.is_live()):
            raise UnreachableError(self._endpoint.address, "gRPC", details) from error
        # A server uses the same code for a request that expired in its queue, but with words of its own.
        if model and error.code() is grpc.StatusCode.DEADLINE_EXCEEDED and "deadline exceeded" in details.lower():
            raise StuckModelError(model, timeout) from error
        return details


def _open_channel(endpoint: Endpoint) -> Any:
    tls, options = endpoint.tls, [*_OPTIONS, ("grpc.default_authority", endpoint.authority)]
    if tls is None:
        return grpc.insecure_channel(endpoint.address, options)
    # Left to itself, gRPC trusts the authorities that it was built with, and not the system's.
    files = (tls.ca_file or ssl.get_default_verify_paths().cafile, tls.key_file or tls.cert_file, tls.cert_file)
    credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
    return grpc.secure_channel(endpoint.address, credentials, options)


def _as_json(message: Any) -> Json:
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)


def _parameters(values: Parameters) -> Json:
    fields = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
    return {name: {fields[type(value)]: value} for name, value in values.items()}


def _inference(request: InferRequest) -> Any:
    usual = {"classification": request.classes} if request.classes else {}
    return service_pb2.ModelInferRequest(
        model_name=request.model,
        model_version=request.version,
        parameters=_parameters(request.parameters),
        inputs=[
            {
                "name": name,
                "datatype": DataType.from_dtype(array.dtype).value,
                "shape": array.shape,
                "parameters": _parameters(request.shared.get(name, {})),
            }
            for name, array in request.inputs.items()
        ],
        outputs=[
            {"name": name, "parameters": _parameters(request.shared.get(name, usual))} for name in request.outputs
        ],
        raw_input_contents=[
            encode_tensor(array) for name, array in request.inputs.items() if name not in request.shared
        ],
    )

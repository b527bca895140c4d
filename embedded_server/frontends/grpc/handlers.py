"""The unary calls, as any transport can make them: serialized bytes in, and bytes or an error out through `reply`."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.grpc.infer import (
    Inference,
    ParsedRequest,
    is_large,
    parse,
    parse_request,
    parse_whole,
    read_parameters,
)
from embedded_server.frontends.limits import SMALL_BYTES, TOO_LARGE_FOR_CALL, read_load_parameters
from embedded_server.frontends.service import Service
from embedded_server.messages import Response, discard

_log = logging.getLogger(__name__)

_SERVICE = "/inference.GRPCInferenceService"
_LOAD = "RepositoryModelLoad"
STREAM_METHOD = f"{_SERVICE}/ModelStreamInfer"
# grpc.health.v1.HealthCheckResponse, whose only field is its status. Kubernetes' gRPC probes ask for it.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
_under_way: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.

Reply = Callable[[bytes | ServerError], None]
Cancel = Callable[[], object]
# It calls `reply` once, now or later, and may return the means to cancel the call.
UnaryHandler = Callable[[bytes, Reply], Cancel | None]


def unary_handlers(service: Service) -> dict[str, UnaryHandler]:
    """By the method's full path."""
    return {
        f"{_SERVICE}/ModelInfer": partial(_infer, service),
        "/grpc.health.v1.Health/Check": lambda data, reply: reply(_SERVING if service.is_ready else _NOT_SERVING),
        **{f"{_SERVICE}/{method}": partial(_start, service, method) for method in _ANSWERS},
    }


def _as_reply(error: Exception) -> ServerError:
    if not isinstance(error, ServerError | MemoryError):
        _log.error("Handling a gRPC call failed.", exc_info=error)
    # A frame that holds an exception of its own is a cycle, which keeps the request until the next collection.
    return ServerError.wrap(error).with_traceback(None)


def _infer(service: Service, data: bytes, reply: Reply) -> Cancel | None:
    if is_large(data):
        return _spawn(_infer_large(service, data, reply)).cancel
    try:
        parsed = parse_request(data)
    except Exception as error:
        reply(_as_reply(error))
        return None
    return _submit(service, parsed, reply)


async def _infer_large(service: Service, data: bytes, reply: Reply) -> None:
    outcomes: asyncio.Queue[bytes | ServerError] = asyncio.Queue()
    try:
        cancel = _submit(service, await service.reader.read(parse_whole, data), outcomes.put_nowait)
    except Exception as error:
        reply(_as_reply(error))
        return
    del data
    reply(await wait_or_cancel(outcomes, cancel))


async def wait_or_cancel(outcomes: "asyncio.Queue[bytes | ServerError]", cancel: Cancel | None) -> bytes | ServerError:
    try:
        return await outcomes.get()
    except asyncio.CancelledError:
        if cancel:
            cancel()
        raise


def _submit(service: Service, parsed: ParsedRequest, reply: Reply) -> Cancel | None:
    try:
        inference = Inference(service, parsed)
        if inference.model.decoupled:
            message = "ModelInfer RPC doesn't support models with decoupled transaction policy"
            raise ServerError(ErrorStatus.UNSUPPORTED, message)
    except Exception as error:
        reply(_as_reply(error))
        return None
    request = inference.request
    request.respond = partial(_respond, inference, reply)
    try:
        inference.model.submit(request)
    except Exception as error:
        request.respond = discard  # Or the cycle would keep a refused request's tensors until the next collection.
        reply(_as_reply(error))
    return request.cancel


def _respond(inference: Inference, reply: Reply, response: Response) -> None:
    try:
        outcome = response.error or inference.write(response)
    except Exception as error:
        outcome = _as_reply(error)
    reply(outcome)


def _start(service: Service, method: str, data: bytes, reply: Reply) -> None:
    """Not to be cancelled: a load goes on to its end, even if its client has gone."""
    _spawn(_call(service, method, data, reply))


def _spawn(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    task = asyncio.create_task(work)
    _under_way.add(task)
    task.add_done_callback(_under_way.discard)
    return task


async def _call(service: Service, method: str, data: bytes, reply: Reply) -> None:
    try:
        if method == _LOAD:
            call = await _read_load(service, data)
        elif len(data) > SMALL_BYTES:
            raise invalid(TOO_LARGE_FOR_CALL)
        else:
            call = parse(getattr(service_pb2, f"{method}Request"), data)
        fields = _ANSWERS[method](service, call)
        if inspect.isawaitable(fields):
            fields = await fields
        outcome = getattr(service_pb2, f"{method}Response")(**(fields or {})).SerializeToString()
    except Exception as error:
        outcome = _as_reply(error)
    reply(outcome)


async def _read_load(service: Service, data: bytes) -> Any:
    """It may hold whole model files."""
    service.models.require_explicit_mode()
    return await service.reader.read(_parse_load, data) if len(data) > SMALL_BYTES else _parse_load(data)


def _parse_load(data: bytes) -> tuple[str, str | None, dict[str, bytes]]:
    call = parse(service_pb2.RepositoryModelLoadRequest, data)
    return call.model_name, *read_load_parameters(read_parameters(call.parameters))


def _unload(service: Service, call: Any) -> Awaitable[None]:
    dependents = read_parameters(call.parameters).get("unload_dependents", False)
    return service.models.unload(call.model_name, dependents=bool(dependents))


# Each gives the fields of the method's response.
_ANSWERS: dict[str, Callable[[Service, Any], Any]] = {
    "ServerLive": lambda service, call: {"live": service.is_live},
    "ServerReady": lambda service, call: {"ready": service.is_ready},
    "ServerMetadata": lambda service, call: service.server_metadata(),
    "ModelReady": lambda service, call: {"ready": service.model_is_ready(call.name, call.version)},
    "ModelMetadata": lambda service, call: service.model_metadata(call.name, call.version),
    "ModelConfig": lambda service, call: {"config": service.find(call.name, call.version).config},
    "ModelStatistics": lambda service, call: service.statistics(call.name, call.version),
    "RepositoryIndex": lambda service, call: {"models": service.models.index(call.ready)},
    _LOAD: lambda service, call: service.load(*call),
    "RepositoryModelUnload": _unload,
    "SystemSharedMemoryStatus": lambda service, call: {
        "regions": {region["name"]: region for region in service.shared_memory.status(call.name)}
    },
    "SystemSharedMemoryRegister": lambda service, call: service.shared_memory.register(
        call.name, call.key, call.offset, call.byte_size
    ),
    "SystemSharedMemoryUnregister": lambda service, call: service.shared_memory.unregister(call.name),
    # Clients routinely clear CUDA regions before they start, whether or not they use any.
    "CudaSharedMemoryStatus": lambda service, call: None,
    "CudaSharedMemoryUnregister": lambda service, call: None,
}

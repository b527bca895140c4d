"""The unary calls, as any transport can make them: serialized bytes in, and bytes or an error out through `reply`."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2

from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.frontends.grpc.infer import Inference, parse, read_parameters
from embedded_server.frontends.service import Service
from embedded_server.messages import Response, discard

_log = logging.getLogger(__name__)

_SERVICE = "/inference.GRPCInferenceService"
STREAM_METHOD = f"{_SERVICE}/ModelStreamInfer"
# grpc.health.v1.HealthCheckResponse, whose only field is its status. Kubernetes' gRPC probes ask for it.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
_under_way: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.

Reply = Callable[[bytes | ServerError], None]
# It calls `reply` once, now or later, and may return the means to cancel the call.
UnaryHandler = Callable[[bytes, Reply], Callable[[], None] | None]


def unary_handlers(service: Service) -> dict[str, UnaryHandler]:
    """By the method's full path."""
    return {
        f"{_SERVICE}/ModelInfer": partial(_infer, service),
        "/grpc.health.v1.Health/Check": lambda data, reply: reply(_SERVING if service.is_ready else _NOT_SERVING),
        **{f"{_SERVICE}/{method}": partial(_start, service, method) for method in _ANSWERS},
    }


def _as_reply(error: Exception) -> ServerError:
    if not isinstance(error, ServerError):
        _log.error("Handling a gRPC call failed.", exc_info=error)
    return ServerError.wrap(error)


def _infer(service: Service, data: bytes, reply: Reply) -> Callable[[], None] | None:
    try:
        inference = Inference(service, parse(service_pb2.ModelInferRequest, data))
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
    task = asyncio.create_task(_call(service, method, data, reply))
    _under_way.add(task)
    task.add_done_callback(_under_way.discard)


async def _call(service: Service, method: str, data: bytes, reply: Reply) -> None:
    try:
        fields = _ANSWERS[method](service, parse(getattr(service_pb2, f"{method}Request"), data))
        if inspect.isawaitable(fields):
            fields = await fields
        outcome = getattr(service_pb2, f"{method}Response")(**(fields or {})).SerializeToString()
    except Exception as error:
        outcome = _as_reply(error)
    reply(outcome)


def _unload(service: Service, call: Any) -> Awaitable[None]:
    dependents = read_parameters(call.parameters).get("unload_dependents", False)
    return service.models.unload(call.model_name, dependents=bool(dependents))


# Each gives the fields of the method's response.
_ANSWERS: dict[str, Callable[[Service, Any], Any]] = {
    "ServerLive": lambda service, call: {"live": True},
    "ServerReady": lambda service, call: {"ready": service.is_ready},
    "ServerMetadata": lambda service, call: service.server_metadata(),
    "ModelReady": lambda service, call: {"ready": service.model_is_ready(call.name, call.version)},
    "ModelMetadata": lambda service, call: service.model_metadata(call.name, call.version),
    "ModelConfig": lambda service, call: {"config": service.find(call.name, call.version).config},
    "ModelStatistics": lambda service, call: service.statistics(call.name, call.version),
    "RepositoryIndex": lambda service, call: {"models": service.models.index(call.ready)},
    "RepositoryModelLoad": lambda service, call: service.load(call.model_name, read_parameters(call.parameters)),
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

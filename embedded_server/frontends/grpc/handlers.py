"""The unary calls. Each takes a serialized request and returns a serialized response, or raises ServerError."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2

from embedded_server.errors import ServerError, Status
from embedded_server.frontends.grpc.infer import Inference, parse, read_parameters
from embedded_server.frontends.service import Service
from embedded_server.messages import Response

SERVICE_NAME = "inference.GRPCInferenceService"
UnaryHandler = Callable[[bytes], Awaitable[bytes]]


def unary_handlers(service: Service) -> dict[str, UnaryHandler]:
    """By the name of the method. Cancelling a call's task cancels its request."""
    calls = {name: partial(_call, service, name, answer) for name, answer in _ANSWERS.items()}
    return {"ModelInfer": partial(_infer, service), **calls}


async def _infer(service: Service, data: bytes) -> bytes:
    message = parse(service_pb2.ModelInferRequest, data)
    inference = Inference(service, message)
    if inference.model.decoupled:
        raise ServerError(Status.UNSUPPORTED, "ModelInfer RPC doesn't support models with decoupled transaction policy")
    answered: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
    request = inference.read(message, partial(_settle, answered))
    del message  # It holds a copy of the tensors.
    inference.model.submit(request)
    try:
        response = await answered
    except asyncio.CancelledError:
        request.cancel()
        raise
    if response.error is not None:
        raise ServerError(response.error.status, str(response.error))  # A whole batch may share one error.
    return inference.write(response)


def _settle(future: asyncio.Future[Response], response: Response) -> None:
    if not future.done():
        future.set_result(response)


async def _call(service: Service, method: str, answer: Callable[[Service, Any], Any], data: bytes) -> bytes:
    fields = answer(service, parse(getattr(service_pb2, f"{method}Request"), data))
    if inspect.isawaitable(fields):
        fields = await fields
    serialized: bytes = getattr(service_pb2, f"{method}Response")(**(fields or {})).SerializeToString()
    return serialized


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

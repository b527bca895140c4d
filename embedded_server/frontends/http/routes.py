"""Which handler answers which URL, and the handlers that need only a few lines."""

import asyncio
import base64
from collections.abc import Callable, Coroutine
from typing import Any

from prometheus_client import generate_latest

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends import metrics
from embedded_server.frontends.http.bodies import member, parse_object
from embedded_server.frontends.http.exchange import Exchange
from embedded_server.frontends.http.generate import generate, generate_stream
from embedded_server.frontends.http.infer import infer
from embedded_server.frontends.limits import SMALL_BYTES, check_entries, check_text, read_load_parameters
from embedded_server.frontends.service import Service
from repotool.config import config_to_json

# It gets the service, the exchange and the URL's groups. It answers, raises, or returns a coroutine that does.
Handler = Callable[..., Coroutine[Any, Any, None] | None]
Route = tuple[bytes, str, Handler]


def _content(body: bytes) -> dict[str, Any]:
    return parse_object(body) if body.strip() else {}


def _live(service: Service, exchange: Exchange) -> None:
    exchange.reply(200 if service.is_live else 400)


def _ready(service: Service, exchange: Exchange) -> None:
    exchange.reply(200 if service.is_ready else 400)


def _model_ready(service: Service, exchange: Exchange, name: str, version: str) -> None:
    exchange.reply(200 if service.model_is_ready(name, version) else 400)


def _server_metadata(service: Service, exchange: Exchange) -> None:
    exchange.reply_json(service.server_metadata())


def _model_metadata(service: Service, exchange: Exchange, name: str, version: str) -> None:
    exchange.reply_json(service.model_metadata(name, version))


def _model_config(service: Service, exchange: Exchange, name: str, version: str) -> None:
    exchange.reply_json(config_to_json(service.find(name, version).config))


def _statistics(service: Service, exchange: Exchange, name: str = "", version: str = "") -> None:
    exchange.reply_json(service.statistics(name, version))


def _index(service: Service, exchange: Exchange) -> None:
    ready_only = member(_content(exchange.body), "ready", bool, False)
    exchange.reply_json(service.models.index(ready_only))


async def load(service: Service, exchange: Exchange, name: str) -> None:
    body = exchange.body
    config, files = await service.reader.read(_read_load, body) if len(body) > SMALL_BYTES else _read_load(body)
    await service.load(name, config, files)
    exchange.reply(200)


def _read_load(body: bytes) -> tuple[str | None, dict[str, bytes]]:
    parameters = member(_content(body), "parameters", dict, {})
    check_entries(len(parameters))
    for key in parameters:
        if key.startswith("file:"):
            check_text(key, key)
            try:
                parameters[key] = base64.b64decode(member(parameters, key, str))
            except ValueError as error:
                raise invalid(f"the load parameter '{key}' is not base64: {error}") from None
    return read_load_parameters(parameters)


async def _unload(service: Service, exchange: Exchange, name: str) -> None:
    parameters = member(_content(exchange.body), "parameters", dict, {})
    await service.models.unload(name, dependents=member(parameters, "unload_dependents", bool, False))
    exchange.reply(200)


def _region_status(service: Service, exchange: Exchange, name: str) -> None:
    exchange.reply_json(service.shared_memory.status(name))


def _register_region(service: Service, exchange: Exchange, name: str) -> None:
    content = _content(exchange.body)
    if not name or "key" not in content or "byte_size" not in content:
        raise invalid("registering shared memory needs a region name in the URL, and 'key' and 'byte_size'")
    key, offset, size = (
        member(content, "key", str),
        member(content, "offset", int, 0),
        member(content, "byte_size", int),
    )
    service.shared_memory.register(name, key, offset, size)
    exchange.reply(200)


def _unregister_region(service: Service, exchange: Exchange, name: str) -> None:
    service.shared_memory.unregister(name)
    exchange.reply(200)


def _no_cuda_regions(service: Service, exchange: Exchange) -> None:
    """Clients routinely clear CUDA regions before they start, whether or not they use any."""
    exchange.reply_json([])


def _unsupported(service: Service, exchange: Exchange) -> None:
    raise ServerError(ErrorStatus.UNSUPPORTED, "the embedded server has no CUDA shared memory, tracing or log settings")


async def _metrics(service: Service, exchange: Exchange) -> None:
    lines = [*metrics.model_metrics(service.models.catalog.served()), *metrics.cpu_metrics()]
    if service.models.gpus:
        lines += await asyncio.to_thread(metrics.gpu_metrics, service.models.gpus)
    text = "".join(lines).encode() + generate_latest(service.models.host.metrics)
    exchange.reply(200, text, b"Content-Type: %b\r\n" % metrics.CONTENT_TYPE)


_MODEL = r"/v2/models/([^/]+)(?:/versions/([0-9]+))?"
_REGION = r"/v2/systemsharedmemory(?:/region/([^/]+))?"
_CUDA_REGION = r"/v2/cudasharedmemory(?:/region/[^/]+)?"
_SETTINGS = r"/v2/(?:logging|(?:models/[^/]+/)?trace/setting)"
API_ROUTES: list[Route] = [
    (b"POST", f"{_MODEL}/infer", infer),
    (b"POST", f"{_MODEL}/generate", generate),
    (b"POST", f"{_MODEL}/generate_stream", generate_stream),
    (b"GET", "/v2", _server_metadata),
    (b"GET", "/v2/health/live", _live),
    (b"GET", "/v2/health/ready", _ready),
    (b"GET", "/v2/models/stats", _statistics),
    (b"GET", _MODEL, _model_metadata),
    (b"GET", f"{_MODEL}/ready", _model_ready),
    (b"GET", f"{_MODEL}/config", _model_config),
    (b"GET", f"{_MODEL}/stats", _statistics),
    (b"POST", "/v2/repository/index", _index),
    (b"POST", "/v2/repository/models/([^/]+)/load", load),
    (b"POST", "/v2/repository/models/([^/]+)/unload", _unload),
    (b"GET", f"{_REGION}/status", _region_status),
    (b"POST", f"{_REGION}/register", _register_region),
    (b"POST", f"{_REGION}/unregister", _unregister_region),
    (b"GET", f"{_CUDA_REGION}/status", _no_cuda_regions),
    (b"POST", f"{_CUDA_REGION}/unregister", _no_cuda_regions),
    (b"POST", f"{_CUDA_REGION}/register|{_SETTINGS}", _unsupported),
    (b"GET", _SETTINGS, _unsupported),
]
METRICS_ROUTES: list[Route] = [(b"GET", "/metrics/?", _metrics)]

"""From a request's head to its handler, and to the most that its body may hold."""

import asyncio
import re
from collections.abc import Coroutine
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from embedded_server.errors import ServerError
from embedded_server.frontends.http.bodies import inflate
from embedded_server.frontends.http.exchange import HEADER_LENGTH, BodyLimit, Exchange, status_code
from embedded_server.frontends.http.generate import generate, generate_stream
from embedded_server.frontends.http.infer import infer
from embedded_server.frontends.http.routes import Handler, Route, load
from embedded_server.frontends.limits import SMALL_BYTES, TOO_LARGE_FOR_CALL
from embedded_server.frontends.service import Service

_ENCODING = b"content-encoding"


class _Match(NamedTuple):
    handler: Handler
    groups: list[str]
    limit: BodyLimit


class Router:
    def __init__(self, service: Service, routes: list[Route]) -> None:
        self._service = service
        self._routes = [(method, re.compile(pattern), handler) for method, pattern, handler in routes]
        self._resolve = lru_cache(maxsize=256)(self._match)
        self._tasks: set[asyncio.Task[None]] = set()
        size = service.limits.request_bytes
        self.request_limit = BodyLimit(size, 413, f"the request exceeds --max-request-size ({size} bytes)")

    def body_limit(self, method: bytes, url: bytes, headers: dict[bytes, bytes]) -> BodyLimit:
        """It holds for the body as it arrives, and once decompressed."""
        handler, _, limit = self._resolve(method, url)
        json_size = headers.get(HEADER_LENGTH, b"").strip()[:20]
        is_plain = headers.get(_ENCODING, b"identity").strip().lower() == b"identity"
        if handler is infer and is_plain and json_size.isdigit() and int(json_size) <= limit.size:
            return self.request_limit  # The rest is binary tensors.
        return limit

    def handle(self, exchange: Exchange) -> None:
        handler, groups, _ = self._resolve(exchange.method, exchange.url)
        work: Coroutine[Any, Any, None] | None
        if _ENCODING in exchange.headers:
            work = self._inflate_first(exchange, handler, groups)
        else:
            work = handler(self._service, exchange, *groups)
        if work is not None:
            task = asyncio.create_task(work)
            self._tasks.add(task)
            task.add_done_callback(partial(self._finished, exchange))

    async def _inflate_first(self, exchange: Exchange, handler: Handler, groups: list[str]) -> None:
        limit = self.body_limit(exchange.method, exchange.url, exchange.headers)
        data, encoding = exchange.body, exchange.headers[_ENCODING]
        body = inflate(data, encoding, min(limit.size, SMALL_BYTES))
        if body is None and limit.size > SMALL_BYTES:
            body = await exchange.while_connected(self._service.reader.read(inflate, data, encoding, limit.size))
        if body is None:
            exchange.refuse(limit.code, limit.message)
            return
        exchange.body = body
        if (work := handler(self._service, exchange, *groups)) is not None:
            await work

    def _finished(self, exchange: Exchange, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            exchange.fail(error)

    def _match(self, method: bytes, url: bytes) -> _Match:
        path = url.partition(b"?")[0].decode(errors="replace")
        code, message = 404, "Not Found"
        for expected, pattern, handler in self._routes:
            if match := pattern.fullmatch(path):
                if method == expected:
                    return _Match(handler, [unquote(group) for group in match.groups("")], self._limit_of(handler))
                code, message = 405, "Method Not Allowed"
        return _Match(lambda _, exchange: exchange.refuse(code, message), [], BodyLimit(SMALL_BYTES, code, message))

    def _limit_of(self, handler: Handler) -> BodyLimit:
        if handler in (infer, generate, generate_stream):
            size = self._service.limits.input_bytes
            message = (
                f"The request's JSON, or its body once decompressed, exceeds the maximum allowed value of {size} bytes."
                " Raise it with --http-max-input-size."
            )
            return BodyLimit(size, 400, message)
        if handler is not load:
            return BodyLimit(SMALL_BYTES, 400, TOO_LARGE_FOR_CALL)
        try:
            self._service.models.require_explicit_mode()
        except ServerError as error:
            return BodyLimit(SMALL_BYTES, status_code(error), str(error))
        return self.request_limit  # It may hold whole model files.

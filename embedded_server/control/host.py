"""The server as backends see it, from their own threads."""

import asyncio
from collections.abc import Coroutine
from typing import Protocol, TypeVar

from prometheus_client import CollectorRegistry

from embedded_server.control.catalog import Catalog
from embedded_server.errors import ServerError
from embedded_server.messages import Request, Response

T = TypeVar("T")


class ModelControl(Protocol):
    catalog: Catalog

    async def load(self, name: str, config_json: str | None, files: dict[str, bytes]) -> None: ...
    async def unload(self, name: str, *, dependents: bool) -> None: ...


class ServerHost:
    """Implements `backends.interface.Host` by passing each call to the event loop."""

    def __init__(self, control: ModelControl) -> None:
        self.metrics = CollectorRegistry()
        self._control = control
        self._loop = asyncio.get_running_loop()

    def send(self, request: Request, response: Response) -> None:
        # `respond` is read on the loop, since a final response that is already on its way there will replace it.
        self._loop.call_soon_threadsafe(lambda: request.respond(response))

    def submit(self, request: Request) -> None:
        self._loop.call_soon_threadsafe(self._submit, request)

    def cancel(self, request: Request) -> None:
        self._loop.call_soon_threadsafe(request.cancel)

    def is_ready(self, name: str, version: str = "") -> bool:
        async def is_ready_now() -> bool:
            return self._control.catalog.is_ready(name, version)

        return self._wait_for(is_ready_now())

    def load(self, name: str, config_json: str | None = None, files: dict[str, bytes] | None = None) -> None:
        self._wait_for(self._control.load(name, config_json, files or {}))

    def unload(self, name: str, *, dependents: bool = False) -> None:
        self._wait_for(self._control.unload(name, dependents=dependents))

    def _submit(self, request: Request) -> None:
        try:
            self._control.catalog.find(request.model_name, request.model_version).submit(request)
        except Exception as error:
            request.fail(ServerError.wrap(error))

    def _wait_for(self, work: Coroutine[None, None, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

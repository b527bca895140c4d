"""The life of the server: check the ports, load the models, listen, and drain."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from embedded_server.control.manager import ModelManager
from embedded_server.errors import ServerError
from embedded_server.frontends.http.connection import Connection
from embedded_server.frontends.http.router import Router
from embedded_server.frontends.http.routes import API_ROUTES, METRICS_ROUTES
from embedded_server.frontends.service import Service
from embedded_server.options import ControlMode, GrpcTransport, ListenAddress, ServerOptions
from repotool.errors import RepotoolError
from repotool.output.progress import Progress

if TYPE_CHECKING:
    from embedded_server.frontends.grpc.transport import Transport

_log = logging.getLogger(__name__)
_BACKLOG = 4096
_FLUSH_SECONDS = 5  # For the last responses to leave, once every model has answered.


class Server:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._models = ModelManager(options)
        self._service = Service(self._models, options)
        self._listeners: list[asyncio.Server] = []
        self._connections: set[Connection] = set()
        self._grpc: Transport | None = None
        self._signals: asyncio.Queue[None] = asyncio.Queue()

    async def run(self, progress: Progress, on_ready: Callable[[Service], None]) -> bool:
        """Serve until told to stop. False if models were still loading or running when time, or patience, ran out."""
        for protocol, endpoint in self._options.endpoints.items():
            _check_port(protocol, endpoint, self._options.endpoints)
        self._watch_for_stop()
        starting = asyncio.create_task(self._start(progress))
        if not await self._until_signal(starting):
            return False
        if error := starting.exception():
            await self._stop()
            raise error
        on_ready(self._service)
        polling = asyncio.create_task(self._poll())
        await self._signals.get()
        polling.cancel()
        _log.info("Stopping once the requests under way are answered. Interrupt again to stop now.")
        return await self._stop()

    async def _start(self, progress: Progress) -> None:
        # Collections stall every request, so make them few and short. Models load afterwards, to stay collectable.
        gc.freeze()
        gc.set_threshold(20_000)
        failures = await self._models.load_at_startup(progress)
        if failures and self._options.exit_on_error:
            raise RepotoolError(
                f"Could not load {', '.join(repr(name) for name in sorted(failures))}, for the reasons above.",
                "Fix them, or serve the other models with --exit-on-error=false.",
            )
        # gRPC first, so that a client which has seen HTTP ready finds every port open.
        for protocol, endpoint in sorted(self._options.endpoints.items(), key=lambda item: item[0] == "http"):
            try:
                await self._listen(protocol, endpoint)
            except OSError as error:
                raise _port_error(protocol, endpoint, error) from error

    async def _listen(self, protocol: str, endpoint: ListenAddress) -> None:
        if protocol == "grpc":
            self._grpc = await _start_grpc(self._service, endpoint, self._options.grpc_transport)
            return
        router = Router(self._service, API_ROUTES if protocol == "http" else METRICS_ROUTES)
        connect = partial(Connection, router, self._options.limits, self._connections)
        loop = asyncio.get_running_loop()
        self._listeners.append(await loop.create_server(connect, endpoint.host, endpoint.port, backlog=_BACKLOG))

    async def _poll(self) -> None:
        while self._options.control_mode is ControlMode.POLL:
            await asyncio.sleep(self._options.poll_seconds)
            try:
                await self._models.poll()
            except ServerError as error:
                _log.error("%s", error)
            except Exception:  # Polling must outlive whatever a half-written repository provokes.
                _log.exception("Polling the repository failed.")

    async def _stop(self) -> bool:
        draining = asyncio.create_task(self._drain())
        return await self._until_signal(draining, self._options.exit_timeout_seconds)

    async def _drain(self) -> None:
        """The ports stay open meanwhile, so that readiness probes and new requests get a clear refusal."""
        self._service.draining = True
        await self._models.shut_down()
        for listener in self._listeners:
            listener.close()
        for connection in list(self._connections):
            connection.close()
        if self._grpc:
            await self._grpc.stop(_FLUSH_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                while self._connections:
                    await asyncio.sleep(0.01)

    async def _until_signal(self, task: asyncio.Task[None], timeout: float | None = None) -> bool:
        """Whether the task finished first."""
        signalled = asyncio.create_task(self._signals.get())
        await asyncio.wait([task, signalled], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        return task.done()

    def _watch_for_stop(self) -> None:
        loop = asyncio.get_running_loop()
        stop = partial(loop.call_soon_threadsafe, self._signals.put_nowait, None)
        for number in (signal.SIGINT, signal.SIGTERM):
            try:
                loop.add_signal_handler(number, self._signals.put_nowait, None)
            except NotImplementedError:  # Windows.
                signal.signal(number, lambda *_: stop())
        if self._options.exit_with_stdin:
            threading.Thread(target=_call_when_stdin_closes, args=[stop], daemon=True).start()


async def _start_grpc(service: Service, endpoint: ListenAddress, transport: GrpcTransport) -> "Transport":
    """The imports are here since they are slow, and gRPC may be off."""
    if transport is GrpcTransport.CORE:
        try:
            from embedded_server.frontends.grpc.core_transport import CoreTransport

            return CoreTransport(service, endpoint)
        except (ImportError, AttributeError, TypeError) as error:
            _log.warning("This release of grpcio has another core binding (%s); using the slower grpc.aio.", error)
    from embedded_server.frontends.grpc.aio_transport import start_aio

    return await start_aio(service, endpoint)


def _call_when_stdin_closes(stop: Callable[[], object]) -> None:
    with suppress(OSError, RuntimeError):  # The loop may have closed first.
        while os.read(sys.stdin.fileno(), 4096):
            pass
        stop()


def _check_port(protocol: str, endpoint: ListenAddress, endpoints: dict[str, ListenAddress]) -> None:
    """Find out now, rather than after minutes of loading."""
    if twin := next((other for other, each in endpoints.items() if each == endpoint and other != protocol), None):
        raise RepotoolError(f"--{protocol}-port and --{twin}-port are both {endpoint.port}.", "Give each its own.")
    try:
        family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        socket.create_server((endpoint.host, endpoint.port), family=family).close()
    except OSError as error:
        raise _port_error(protocol, endpoint, error) from error


def _port_error(protocol: str, endpoint: ListenAddress, error: OSError) -> RepotoolError:
    if error.errno == errno.EADDRINUSE:
        return RepotoolError(
            f"Port {endpoint.port} on {endpoint.host} is already in use.",
            f"Stop the program that has it, or choose another with --{protocol}-port.",
        )
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return RepotoolError(f"Can't listen on {endpoint}: {reason}.", f"Check --host and --{protocol}-port.")

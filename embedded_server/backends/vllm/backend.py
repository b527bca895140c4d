"""The backend and its instances, each of which holds one engine on an event loop of its own."""

import asyncio
import importlib.util
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial

from embedded_server.backends.gpu_state import CHOOSING_GPUS
from embedded_server.backends.interface import BatchResult, Host, ModelSource, Placement
from embedded_server.backends.vllm.engine import LlmEngine
from embedded_server.backends.vllm.tensors import Conversation
from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.messages import Request, Response
from repotool.backends import vllm
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.extras import require
from repotool.gpus import visible_gpus
from repotool.llm.engine_file import read_engine_file

_log = logging.getLogger(__name__)


class VllmBackend:
    def complete_config(self, source: ModelSource) -> ModelConfig:
        return vllm.completed(source.config)

    def load(self, source: ModelSource, placement: Placement, host: Host) -> "VllmInstance":
        with CHOOSING_GPUS:  # Besides, neither library can load on two threads at once.
            instance = VllmInstance(_choose_engine(source, placement), host)
        _log.info("model '%s' runs on %s", source.config.name, instance.engine.description)
        return instance


def _choose_engine(source: ModelSource, placement: Placement) -> Callable[[], LlmEngine]:
    arguments = read_engine_file(source.version_folder / vllm.ENGINE_FILE).values
    has_gpu = placement.kind != "CPU" and bool(visible_gpus())
    if has_gpu and importlib.util.find_spec("vllm"):
        from embedded_server.backends.vllm.vllm_engine import VllmEngine

        return partial(VllmEngine, arguments, source, placement)
    for module in ("torch", "transformers.generation.continuous_batching"):
        require(module, "llm", "Serving a vLLM model without vLLM and a GPU")
    from embedded_server.backends.vllm.transformers_engine import TransformersEngine

    return partial(TransformersEngine, arguments, placement.gpu if has_gpu else None)


class VllmInstance:
    may_run_on_loop = False

    def __init__(self, open_engine: Callable[[], LlmEngine], host: Host) -> None:
        self._host = host
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._thread.start()

        async def opened() -> LlmEngine:
            return open_engine()

        try:
            self.engine = asyncio.run_coroutine_threadsafe(opened(), self._loop).result()
        except Exception as error:
            self._stop_loop()
            if isinstance(error, RepotoolError):
                raise
            raise RepotoolError(f"The engine did not start: {error}", f"Check {vllm.ENGINE_FILE}.") from error

    def execute(self, requests: Sequence[Request]) -> BatchResult:
        for request in requests:
            self._loop.call_soon_threadsafe(self._begin, request)
        return BatchResult([None] * len(requests))

    def close(self) -> None:
        async def drained() -> None:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self.engine.close()

        asyncio.run_coroutine_threadsafe(drained(), self._loop).result()
        self._stop_loop()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _begin(self, request: Request) -> None:
        task = self._loop.create_task(self._answer(request))
        self._tasks.add(task)
        task.add_done_callback(partial(self._end, request))

        def cancel() -> None:
            if not task.done():
                self._loop.call_soon_threadsafe(task.cancel)

        request.on_cancel = cancel
        if request.cancelled:
            task.cancel()

    async def _answer(self, request: Request) -> None:
        conversation = Conversation(request)
        async with aclosing(self.engine.generate(conversation.prompt)) as steps:
            async for output in steps:
                if output.finished:
                    break
                if conversation.streams:
                    self._host.send(request, conversation.response(output))
        self._host.send(request, conversation.response(output))

    def _end(self, request: Request, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            self._host.send(request, Response(error=ServerError(ErrorStatus.CANCELLED, "Request was cancelled")))
        elif error := task.exception():
            failure = invalid(str(error)) if isinstance(error, ValueError) else ServerError.wrap(error)
            self._host.send(request, Response(error=failure))

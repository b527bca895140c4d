"""Backends that run a model file inside the server's process, through a runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns

from embedded_server.backends.interface import BatchResult, Host, ModelSource, Placement
from embedded_server.backends.layout import BatchLayout
from embedded_server.messages import Request
from repotool.config import ModelConfig
from repotool.runtimes.base import Runtime


class NativeInstance:
    def __init__(self, runtime: Runtime, layout: BatchLayout) -> None:
        self._runtime = runtime
        self._layout = layout

    def execute(self, requests: Sequence[Request]) -> BatchResult:
        started = perf_counter_ns()
        inputs = self._layout.gather(requests, self._runtime.input_buffer)
        wanted = list({name: None for request in requests for name in request.outputs})
        gathered = perf_counter_ns()
        outputs = self._runtime.run(inputs, wanted or None)
        computed = perf_counter_ns()
        responses = self._layout.scatter(requests, outputs)
        return BatchResult(responses, gathered - started, perf_counter_ns() - computed)

    def close(self) -> None:
        self._runtime.close()


@dataclass(frozen=True)
class NativeBackend:
    open_runtime: Callable[[ModelSource, Placement], Runtime]
    can_use_gpu: Callable[[], bool] = lambda: True  # As it is installed.

    def complete_config(self, source: ModelSource) -> ModelConfig:
        return source.config

    def load(self, source: ModelSource, placement: Placement, host: Host) -> NativeInstance:
        layout = BatchLayout(source.config)
        return NativeInstance(self.open_runtime(source, placement), layout)

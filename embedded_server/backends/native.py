"""Backends that run a model file inside the server's process, through a runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns

from embedded_server.backends.gpu_state import CHOOSING_GPUS, note_failure
from embedded_server.backends.interface import BatchResult, Host, ModelSource, Placement
from embedded_server.backends.layout import BatchLayout, read_datatype
from embedded_server.messages import Request
from repotool.config import ModelConfig
from repotool.gpus import visible_gpus
from repotool.runtimes.base import Runtime
from repotool.runtimes.cuda import sleep_while_waiting
from repotool.tensors.spec import VARIABLE


class NativeInstance:
    def __init__(
        self, runtime: Runtime, layout: BatchLayout, on_gpu: bool = False, may_run_on_loop: bool = False
    ) -> None:
        self.may_run_on_loop = may_run_on_loop
        self._on_gpu = on_gpu
        self._runtime = runtime
        self._layout = layout

    def execute(self, requests: Sequence[Request]) -> BatchResult:
        started = perf_counter_ns()
        inputs = self._layout.gather(requests, self._runtime.input_buffer)
        wanted = list({name: None for request in requests for name in request.outputs})
        gathered = perf_counter_ns()
        try:
            outputs = self._runtime.run(inputs, wanted or None)
        except Exception:
            if self._on_gpu:
                note_failure()
            raise
        computed = perf_counter_ns()
        responses = self._layout.scatter(requests, outputs)
        return BatchResult(responses, gathered - started, perf_counter_ns() - computed)

    def close(self) -> None:
        self._runtime.close()


@dataclass(frozen=True)
class NativeBackend:
    open_runtime: Callable[[ModelSource, Placement], Runtime]
    can_use_gpu: Callable[[], bool] = lambda: True  # As it is installed.
    may_run_on_loop: Callable[[ModelSource], bool] = lambda source: False  # On a CPU.

    def complete_config(self, source: ModelSource) -> ModelConfig:
        return source.config

    def load(self, source: ModelSource, placement: Placement, host: Host) -> NativeInstance:
        layout = BatchLayout(source.config)
        if placement.kind == "CPU":
            runtime = self.open_runtime(source, placement)
            return NativeInstance(runtime, layout, may_run_on_loop=self.may_run_on_loop(source))
        with CHOOSING_GPUS:
            if visible_gpus():
                sleep_while_waiting(placement.gpu)
            runtime = self.open_runtime(source, placement)
        try:
            _reserve_inputs(runtime, source.config)
        except Exception:
            runtime.close()
            raise
        return NativeInstance(runtime, layout, on_gpu=True)


def _reserve_inputs(runtime: Runtime, config: ModelConfig) -> None:
    """Pinning memory is slow, and must not fall to the first full batch."""
    for tensor in config.input:
        if VARIABLE not in tensor.dims:
            shape = (max(1, config.max_batch_size), *tensor.dims)
            runtime.input_buffer(tensor.name, shape, read_datatype(tensor.data_type).dtype)

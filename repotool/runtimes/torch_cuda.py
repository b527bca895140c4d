"""Running a PyTorch program on a GPU: a stream of its own, pinned buffers, and CUDA graphs."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repotool.runtimes.staging import Staging
from repotool.runtimes.torch_arrays import to_tensor
from repotool.runtimes.torch_programs import TorchProgram, Values
from repotool.tensors.wire import Array

_log = logging.getLogger(__name__)

MAX_GRAPHS = 128
_RUNS_BEFORE_CAPTURE = 3  # TorchScript profiles and then compiles in its first runs, which a graph can't hold.
_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process.


@dataclass(frozen=True)
class _CudaGraph:
    graph: Any
    inputs: dict[str, Any]
    outputs: dict[str, Any]


class CudaRunner:
    """A run queues its copies and kernels without waiting, and then waits once, for its own stream alone."""

    def __init__(self, torch: Any, device: Any, program: TorchProgram, use_graphs: bool) -> None:
        self._torch = torch
        self._device = device
        self._program = program
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # On which the weights were copied.
        self.staging = Staging(lambda _, size: torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())
        self._graphs: dict[Any, _CudaGraph] = {}
        self._eager_runs: dict[Any, int] = {}
        # The graphs never run at once and their outputs are copied straight away, so they can share working memory.
        self._pool = torch.cuda.graph_pool_handle() if use_graphs else None

    def run(self, arrays: Mapping[str, Array], strings: Values, outputs: Sequence[str]) -> dict[str, Any]:
        """The outputs, in host memory."""
        torch = self._torch
        pinned = {name: to_tensor(torch, self.staging.pinned(name, array)) for name, array in arrays.items()}
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                results = self._compute(pinned, strings)
                return {name: self._to_host(results[name]) for name in outputs}
            finally:
                self._stream.synchronize()  # After a failure, too: the next batch will overwrite the pinned inputs.

    def _compute(self, pinned: Values, strings: Values) -> dict[str, Any]:
        graph = None if strings or self._pool is None else self._graph_for(pinned)
        if graph is None:
            return self._program({**self._to_device(pinned), **strings})
        for name, tensor in pinned.items():
            graph.inputs[name].copy_(tensor, non_blocking=True)
        graph.graph.replay()
        return graph.outputs

    def _graph_for(self, pinned: Values) -> _CudaGraph | None:
        """A graph is made for a set of shapes once it has come up a few times."""
        key = tuple(sorted((name, tuple(tensor.shape)) for name, tensor in pinned.items()))
        if key in self._graphs or len(self._graphs) >= MAX_GRAPHS:
            return self._graphs.get(key)
        if len(self._eager_runs) > 16 * MAX_GRAPHS:
            self._eager_runs.clear()  # Shapes that seldom repeat must not fill memory.
        self._eager_runs[key] = self._eager_runs.get(key, 0) + 1
        if self._eager_runs[key] <= _RUNS_BEFORE_CAPTURE:
            return None
        try:
            self._graphs[key] = self._capture(self._to_device(pinned))
        except RuntimeError as error:
            _log.warning("The model can't be captured in a CUDA graph, and will run without: %s", error)
            self._pool = None
        return self._graphs.get(key)

    def _capture(self, inputs: dict[str, Any]) -> _CudaGraph:
        graph = self._torch.cuda.CUDAGraph()
        self._stream.synchronize()
        # Not `torch.cuda.graph`, which waits for the whole device and so for every other instance.
        with _capturing:
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                outputs = self._program(inputs)
            finally:
                graph.capture_end()
        return _CudaGraph(graph, inputs, outputs)

    def _to_device(self, pinned: Values) -> dict[str, Any]:
        return {name: tensor.to(self._device, non_blocking=True) for name, tensor in pinned.items()}

    def _to_host(self, result: Any) -> Any:
        if not self._torch.is_tensor(result):
            return result
        # From PyTorch's pool of pinned blocks, to which it returns when the last response has been sent.
        host = self._torch.empty(result.shape, dtype=result.dtype, pin_memory=True)
        return host.copy_(result.detach(), non_blocking=True)

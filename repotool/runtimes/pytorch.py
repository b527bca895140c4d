"""TorchScript files and `.pt2` archives, through PyTorch."""

import gc
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from repotool.errors import RepotoolError
from repotool.extras import require
from repotool.runtimes.base import GpuSetupError, ModelLoadError, ModelRunError, Runtime, as_bytes, as_text, require_gpu
from repotool.runtimes.torch_arrays import to_array, to_tensor
from repotool.runtimes.torch_cuda import CudaRunner
from repotool.runtimes.torch_programs import TorchProgram, archive_program, load_torchscript, torchscript_program
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array

_loading = threading.Lock()  # Loading a `.pt2` sets state that is global to the process.
_shared_modules: WeakValueDictionary[Any, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class TorchOptions:
    inputs: Sequence[str]  # In the config's order, on which the binding of names to arguments may depend.
    outputs: Sequence[str]
    is_archive: bool = False  # A `.pt2`, and not TorchScript.
    gpu: int | None = None
    places_itself: bool = False  # Leave the weights on the devices that they were saved from.
    cuda_graphs: bool = False
    inference_mode: bool = True
    optimized_execution: bool = True
    share_weights: bool = False
    clean_cache: bool = False
    cudnn: bool = True  # This and `inter_op_threads` are settings of the whole process.
    intra_op_threads: int = 0
    inter_op_threads: int = 0


class TorchRuntime(Runtime):
    def __init__(self, path: Path, options: TorchOptions) -> None:
        torch = self._torch = require("torch", "torch", f"Running {path}")
        self._options = options
        self._cuda: CudaRunner | None = None
        device = _device(torch, path, options.gpu)
        _configure(torch, options)
        try:
            with _loading:
                self._program: TorchProgram | None = _load(torch, path, device, options)
            if options.gpu is not None:
                self._cuda = CudaRunner(torch, device, self._program, options.cuda_graphs)
        except RepotoolError:
            raise
        except Exception as error:
            raise ModelLoadError(f"PyTorch could not load {path}: {error}") from error

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        torch, options = self._torch, self._options
        arrays = {name: array for name, array in inputs.items() if array.dtype != object}
        strings = {name: as_text(array).ravel().tolist() for name, array in inputs.items() if array.dtype == object}
        no_gradients = torch.inference_mode() if options.inference_mode else torch.no_grad()
        try:
            with no_gradients, torch.jit.optimized_execution(options.optimized_execution):
                results = self._compute(arrays, strings, outputs or options.outputs)
                return {name: self._to_array(name, result) for name, result in results.items()}
        except RepotoolError:
            raise
        except Exception as error:
            raise ModelRunError(f"PyTorch execute failure: {error}") from error
        finally:
            if options.clean_cache and self._cuda is not None:
                torch.cuda.empty_cache()

    def input_buffer(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        if self._cuda is None or dtype.hasobject:
            return np.empty(shape, dtype)
        return self._cuda.staging.buffer(name, shape, dtype)

    def close(self) -> None:
        self._program = self._cuda = None
        if self._torch.cuda.is_initialized():
            gc.collect()  # An exported program is a cycle of references.
            self._torch.cuda.empty_cache()

    def _compute(self, arrays: Mapping[str, Array], strings: Mapping[str, Any], outputs: Sequence[str]) -> Any:
        if self._cuda is not None:
            return self._cuda.run(arrays, strings, outputs)
        assert self._program is not None
        tensors = {name: to_tensor(self._torch, array) for name, array in arrays.items()}
        results = self._program({**tensors, **strings})
        return {name: results[name] for name in outputs}

    def _to_array(self, name: str, result: Any) -> Array:
        if isinstance(result, list):
            return as_bytes(np.array(result, dtype=object))
        if not self._torch.is_tensor(result):
            raise ModelRunError(f"The output '{name}' is a {type(result).__name__}, not a tensor or a list of strings.")
        array = to_array(self._torch, result.cpu())
        # On the CPU, a model may return one of its own buffers, and write to it again in the next run.
        return array if self._cuda is not None else array.copy()


def can_use_gpu() -> bool:
    return bool(require("torch", "torch", "Running a PyTorch model").cuda.is_available())


def _device(torch: Any, path: Path, gpu: int | None) -> Any:
    if gpu is None:
        return torch.device("cpu")
    require_gpu(gpu, f"Running {path} on CUDA")
    if not torch.cuda.is_available():
        raise GpuSetupError(
            f"PyTorch {torch.__version__} can't use CUDA, so it can't run {path} on a GPU.",
            "Install a CUDA build that suits the driver, or pass `--device cpu`.",
        )
    torch.cuda.set_device(gpu)  # For this thread, so that nothing makes a context on GPU 0 by accident.
    return torch.device("cuda", gpu)


@cache
def _default_threads(torch: Any) -> int:
    """A new thread inherits the count that was set last, which would carry one config's setting into the next."""
    return int(torch.get_num_threads())


def _configure(torch: Any, options: TorchOptions) -> None:
    default = _default_threads(torch)
    torch.get_num_threads()  # A thread's first use of the pool resets its count, so get that over with.
    torch.set_num_threads(options.intra_op_threads if options.intra_op_threads > 0 else default)
    if options.inter_op_threads > 0:
        with suppress(RuntimeError):  # It can be set only once.
            torch.set_num_interop_threads(options.inter_op_threads)
    if not options.cudnn:
        torch.backends.cudnn.enabled = False


def _load(torch: Any, path: Path, device: Any, options: TorchOptions) -> TorchProgram:
    if options.is_archive:
        return archive_program(torch, path, device, options.inputs, options.outputs, options.cuda_graphs)
    key = (path.resolve(), path.stat().st_mtime_ns, str(device))
    module = _shared_modules.get(key) if options.share_weights else None
    if module is None:
        module = load_torchscript(torch, path, None if options.places_itself else device)
    if options.share_weights:
        _shared_modules[key] = module
    return torchscript_program(module, options.inputs, options.outputs)

"""Deserializing a plan, with TensorRT 10 or 11 or with TensorRT-RTX, whose run-time names are the same."""

import importlib
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from repotool.extras import require
from repotool.formats.sidecar import PlanRuntime
from repotool.formats.tensorrt_log import shared_logger, take_errors
from repotool.formats.tensorrt_plan import plan_runtime
from repotool.runtimes.base import ModelLoadError

_loading = threading.Lock()
_engines: WeakValueDictionary[Any, "TensorRtEngine"] = WeakValueDictionary()


def library_for(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            head = file.read(4)
    except OSError as error:
        raise ModelLoadError(f"{path} could not be read: {error.strerror}.") from error
    if plan_runtime(head) is PlanRuntime.RTX:
        return require("tensorrt_rtx", "rtx", f"Running {path}")
    for name in ("tensorrt", "tensorrt_lean"):
        with suppress(ImportError):
            return importlib.import_module(name)
    return require("tensorrt", "gpu", f"Running {path}")


class TensorRtEngine:
    """The caller has checked for a driver, without which deserializing crashes, and has made the GPU current."""

    def __init__(self, trt: Any, path: Path, allow_host_code: bool) -> None:
        self._runtime = trt.Runtime(shared_logger(trt))  # It must outlive the engine.
        if allow_host_code:
            self._runtime.engine_host_code_allowed = True
        self.cuda_engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if self.cuda_engine is None:
            raise ModelLoadError(
                f"TensorRT {trt.__version__} could not load {path}. {take_errors()}",
                "A plan runs only on the TensorRT version and the kind of GPU that it was built for: "
                "build it here with `repotool build-engine`.",
            )

    def __del__(self) -> None:
        self.cuda_engine = None


def shared_engine(trt: Any, path: Path, gpu: int, allow_host_code: bool) -> TensorRtEngine:
    """The instances on one GPU share the weights, as on Triton."""
    key = (path.resolve(), path.stat().st_mtime_ns, gpu)
    with _loading:
        engine = _engines.get(key)
        if engine is None:
            engine = _engines[key] = TensorRtEngine(trt, path, allow_host_code)
        return engine

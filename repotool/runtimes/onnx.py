"""ONNX models, through ONNX Runtime: on the CPU, on CUDA, or on its TensorRT provider."""

import ctypes
import importlib
import io
import math
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from repotool.extras import install_advice
from repotool.runtimes.base import (
    GpuSetupError,
    ModelLoadError,
    ModelRunError,
    Runtime,
    as_bytes,
    as_text,
    require_driver,
    require_gpu,
)
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

Optimization = Literal["disabled", "basic", "extended", "all"]

_STRING = "tensor(string)"
_BFLOAT16 = "tensor(bfloat16)"
_ONNX_BFLOAT16 = 16  # onnx.TensorProto.BFLOAT16, without the cost of importing onnx.
_LOG_ERRORS, _LOG_FATAL = 3, 4
_preloading = threading.Lock()


@dataclass(frozen=True)
class OnnxOptions:
    gpu: int | None = None
    intra_op_threads: int = 0  # 0 lets ONNX Runtime choose.
    inter_op_threads: int = 0
    parallel: bool = False
    optimization: Optimization = "all"
    shares_cores: bool = False  # Other sessions run at the same time, so waiting threads must sleep and not spin.
    memory_arena: bool = True
    memory_pattern: bool = True
    session_entries: Mapping[str, str] = field(default_factory=dict)
    run_entries: Mapping[str, str] = field(default_factory=dict)
    cuda: Mapping[str, str] = field(default_factory=dict)  # The CUDA provider's options.
    tensorrt: Mapping[str, str] | None = None  # The TensorRT provider's options, if it is to be used.
    operator_libraries: Sequence[str] = ()


class OnnxRuntime(Runtime):
    def __init__(self, model: Path | bytes, options: OnnxOptions | None = None) -> None:
        """`model` is a file, or a serialized ModelProto."""
        import onnxruntime

        self._ort = onnxruntime
        self._options = options or OnnxOptions()
        self._session = _open_session(onnxruntime, model, self._options)
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _LOG_FATAL  # A failure is raised; don't print it as well.
        for key, value in self._options.run_entries.items():
            self._run_options.add_run_config_entry(key, value)

        self.input_names = [tensor.name for tensor in self._session.get_inputs()]
        self.output_names = [tensor.name for tensor in self._session.get_outputs()]
        self.scalar_inputs = {tensor.name for tensor in self._session.get_inputs() if not tensor.shape}
        self.scalar_inputs |= {each.name for each in self._session.get_overridable_initializers() if not each.shape}
        self.scalar_outputs = {tensor.name for tensor in self._session.get_outputs() if not tensor.shape}
        types = {tensor.type for tensor in (*self._session.get_inputs(), *self._session.get_outputs())}
        self._has_strings = _STRING in types
        # Neither an I/O binding nor an OrtValue can hold strings, and `run` can't take BF16.
        self._binds = not self._has_strings and _BFLOAT16 in types

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        names = list(outputs or self.output_names)
        if self.scalar_inputs:  # The protocol has no scalars, so they arrive with the shape [1].
            inputs = {name: _scalar(each) if name in self.scalar_inputs else each for name, each in inputs.items()}
        try:
            if self._binds:
                arrays = self._run_bound(inputs, names)
            elif self._has_strings:
                arrays = self._run_with_strings(inputs, names)
            else:
                arrays = self._session.run(names, inputs, self._run_options)
        except ModelRunError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise ModelRunError(f"ONNX Runtime failed: {error}") from error
        return dict(zip(names, arrays, strict=True))

    def close(self) -> None:
        self._session = None

    def _run_with_strings(self, inputs: Mapping[str, Array], names: list[str]) -> list[Array]:
        # ONNX Runtime applies str() to each element, which would turn b"a" into "b'a'".
        feeds = {name: as_text(array) if array.dtype.kind in "OS" else array for name, array in inputs.items()}
        arrays = self._session.run(names, feeds, self._run_options)
        return [as_bytes(each) if isinstance(each, np.ndarray) and each.dtype == object else each for each in arrays]

    def _run_bound(self, inputs: Mapping[str, Array], names: list[str]) -> list[Array]:
        binding = self._session.io_binding()
        arrays = {name: np.require(array, requirements="C") for name, array in inputs.items()}
        values = {name: self._host_value(array) for name, array in arrays.items()}  # These borrow `arrays`.
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in names:
            binding.bind_output(name, "cpu")
        # Not `synchronize_inputs` or `synchronize_outputs`, which wait for the whole device and hold the GIL.
        # The run waits for its own stream, and its tensors are on the host.
        self._session.run_with_iobinding(binding, self._run_options)
        return [_to_array(value) for value in binding.get_outputs()]

    def _host_value(self, array: Array) -> Any:
        if array.dtype.name == "bfloat16":
            return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
        return self._ort.OrtValue.ortvalue_from_numpy(array)


def _scalar(array: Array) -> Array:
    # An input of unknown rank looks like a scalar too, and must keep a shape such as [1, 1] or [8].
    return array.reshape(()) if array.shape == (1,) else array


def _to_array(value: Any) -> Array:
    if value.data_type() != _BFLOAT16:
        array: Array = value.numpy()
        return array
    shape = value.shape()
    data = ctypes.string_at(value.data_ptr(), 2 * math.prod(shape))
    return np.frombuffer(data, DataType.BF16.dtype).reshape(shape)


def can_use_gpu() -> bool:
    """Whether it is installed for this machine's GPU. onnxruntime-gpu lists CUDA even where it can't load it."""
    import onnx.parser

    header = '<ir_version: 9, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} probe (float[1] x) => (float[1] y) {{y = Relu(x)}}")
    with suppress(ModelLoadError):  # Such as a full card, which is no reason to go elsewhere.
        try:
            OnnxRuntime(model.SerializeToString(), OnnxOptions(gpu=0)).close()
        except GpuSetupError:
            return False
    return True


def _open_session(ort: Any, model: Path | bytes, options: OnnxOptions) -> Any:
    label = str(model) if isinstance(model, Path) else "the model"
    providers, unloaded = _providers(options), ""
    if options.gpu is not None:
        require_gpu(options.gpu, f"Running {label} on CUDA")
        require_driver(f"ONNX Runtime {ort.__version__}", ort.cuda_version or "")
        with _preloading:
            unloaded = _preload_cuda(ort)
        if options.tensorrt is not None:
            _preload_tensorrt()
    try:
        source = str(model) if isinstance(model, Path) else model
        # It would otherwise fall back to the CPU, and a measurement made so would mislead.
        session = ort.InferenceSession(source, _session_options(ort, options), providers=providers, enable_fallback=0)
    except Exception as error:
        help = install_advice("gpu") if "RegisterTensorRTPlugins" in str(error) else ""  # TensorRT 10 is not there.
        raise ModelLoadError(f"ONNX Runtime could not load {label}: {error}", help) from error
    wanted = providers[0][0]
    if wanted not in session.get_providers():  # Where a library is missing, it still does.
        raise GpuSetupError(f"ONNX Runtime could not start its {wanted}{unloaded}.", install_advice("gpu"))
    return session


@cache
def _preload_cuda(ort: Any) -> str:
    """Load CUDA and cuDNN from where pip put them. Returns a clause on those that failed, which it prints."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    names = re.findall(r"^Failed to load (.+?): ", printed.getvalue(), re.MULTILINE)
    return f", and can't load {', '.join(names)}" if names else ""


def _preload_tensorrt() -> None:
    """The provider looks for TensorRT only on the system's path, and among the libraries that are loaded."""
    with suppress(ImportError):
        importlib.import_module("tensorrt")


def _providers(options: OnnxOptions) -> list[tuple[str, dict[str, str]]]:
    providers: list[tuple[str, dict[str, str]]] = []
    if options.gpu is not None:
        device = {"device_id": str(options.gpu)}
        if options.tensorrt is not None:
            providers.append(("TensorrtExecutionProvider", {**options.tensorrt, **device}))
        providers.append(("CUDAExecutionProvider", {**options.cuda, **device}))
    return [*providers, ("CPUExecutionProvider", {})]


def _session_options(ort: Any, options: OnnxOptions) -> Any:
    levels = ort.GraphOptimizationLevel
    settings = ort.SessionOptions()
    settings.log_severity_level = _LOG_ERRORS
    settings.intra_op_num_threads = options.intra_op_threads
    settings.inter_op_num_threads = options.inter_op_threads
    settings.execution_mode = ort.ExecutionMode.ORT_PARALLEL if options.parallel else ort.ExecutionMode.ORT_SEQUENTIAL
    settings.enable_cpu_mem_arena = options.memory_arena
    settings.enable_mem_pattern = options.memory_pattern
    settings.graph_optimization_level = {
        "disabled": levels.ORT_DISABLE_ALL,
        "basic": levels.ORT_ENABLE_BASIC,
        "extended": levels.ORT_ENABLE_EXTENDED,
        "all": levels.ORT_ENABLE_ALL,
    }[options.optimization]
    # Spinning between the operators of one run is fast. Spinning between runs only takes a core from the caller.
    spin = "0" if options.shares_cores else "1"
    entries = {
        "session.force_spinning_stop": "1",
        "session.intra_op.allow_spinning": spin,
        "session.inter_op.allow_spinning": spin,
        **options.session_entries,
    }
    for key, value in entries.items():
        settings.add_session_config_entry(key, value)
    for library in options.operator_libraries:
        settings.register_custom_ops_library(library)
    return settings

"""The child of `probe`. Each probe takes the path that the commands take, and returns what it saw or raises."""

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pynvml

from repotool.doctor.environment import tensorrt_cuda
from repotool.doctor.probes import ProbeStatus
from repotool.engine.toolchain import choose_toolchain
from repotool.errors import MissingDependencyError, RepotoolError
from repotool.extras import require
from repotool.formats.sidecar import PlanRuntime
from repotool.gpus import nvml_session, visible_gpus
from repotool.precision import Precision
from repotool.runtimes.base import Runtime, require_driver
from repotool.runtimes.cuda import CudaStream
from repotool.runtimes.onnx import OnnxOptions, OnnxRuntime
from repotool.runtimes.pytorch import TorchOptions, TorchRuntime
from repotool.units import format_size

_CHANNELS, _SIDE = 32, 16
_TOLERANCE = 0.01  # Of the relative error. Cards multiply FP32 with ten bits of mantissa.
_ALLOCATION = 256 << 20


class _NotApplicableError(RepotoolError):
    pass


def _write_convolutions(folder: Path) -> Path:
    import onnx.parser

    shape, pads = f"float[batch, {_CHANNELS}, {_SIDE}, {_SIDE}]", "<pads = [1, 1, 1, 1]>"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> probe ({shape} x) => ({shape} y)'
        f"{{ a = Conv{pads}(x, first) b = Relu(a) y = Conv{pads}(b, second) }}"
    )
    weights = np.random.default_rng(0).normal(scale=0.06, size=(2, _CHANNELS, _CHANNELS, 3, 3)).astype(np.float32)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, ("first", "second")))
    onnx.save(model, folder / "probe.onnx")
    return folder / "probe.onnx"


def compare_with_cpu(open_on: Callable[[int | None], Runtime]) -> str:
    inputs = {"x": np.random.default_rng(0).normal(size=(4, _CHANNELS, _SIDE, _SIDE)).astype(np.float32)}
    with open_on(None) as runtime:
        (expected,) = runtime.run(inputs).values()
    if not visible_gpus():
        return "a convolution ran on the CPU"
    with open_on(0) as runtime:
        (actual,) = runtime.run(inputs).values()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    found = f"a convolution on the GPU differs from the CPU's by {error:.2g} of its size"
    if not error <= _TOLERANCE:
        raise RepotoolError(f"{found}, which is over {_TOLERANCE}")
    return found


def _onnx(folder: Path) -> str:
    path = _write_convolutions(folder)
    return compare_with_cpu(lambda gpu: OnnxRuntime(path, OnnxOptions(gpu=gpu)))


def _pytorch(folder: Path) -> str:
    torch, path = require("torch", "torch", "Running PyTorch models"), folder / "probe.pt"
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(torch.nn.Sequential(torch.nn.Conv2d(_CHANNELS, _CHANNELS, 3)).eval()).save(path)
    return compare_with_cpu(lambda gpu: TorchRuntime(path, TorchOptions(["x"], ["OUTPUT__0"], gpu=gpu)))


def _tensorrt_builder(folder: Path) -> str:
    trt = require("tensorrt", "gpu", "Building an engine")
    require_driver(f"TensorRT {trt.__version__}", tensorrt_cuda())
    trt.Builder(trt.Logger())
    return "its builder starts"


def check_build(runtime: PlanRuntime, precision: Precision, folder: Path) -> str:
    from repotool.engine.build import BuildOptions, build_and_install
    from repotool.engine.build_process import BuilderSettings
    from repotool.engine.profiles import ShapeOptions
    from repotool.formats.reading import read_signature
    from repotool.output.progress import Progress
    from repotool.quantize.options import DEFAULT_THRESHOLDS, QuantizeOptions

    try:
        toolchain = choose_toolchain(runtime, (), [precision])
    except MissingDependencyError:
        raise
    except RepotoolError as error:
        raise _NotApplicableError(error.cause) from error
    options = BuildOptions(
        model=read_signature(_write_convolutions(folder)),
        repository=folder / "models",
        name=None,
        quantize=QuantizeOptions(precision, DEFAULT_THRESHOLDS[precision], base=Precision.FP16),
        toolchain=toolchain,
        shapes=ShapeOptions(),
        thresholds_for=DEFAULT_THRESHOLDS.__getitem__,
        settings=BuilderSettings(timing_cache=folder / "timings", optimization_level=1),
    )
    outcome = build_and_install(options, folder, Progress())
    check = outcome.engine_check
    if not check or not check["passed"]:
        raise RepotoolError("; ".join((check or outcome.quantization or {}).get("faults", ["the engine did not run"])))
    cosine = check["outputs"]["y"]["cosine"]
    return f"{toolchain.version} built and ran an engine, with a cosine of {cosine:.5f} to the CPU"


def _memory(folder: Path) -> str:
    stream, gpu = CudaStream(0), visible_gpus()[0]
    with nvml_session():
        before = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle()).used
        stream.device_buffer("probe", _ALLOCATION)
        growth = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle()).used - before
    found = f"it counted {format_size(max(0, growth))} for an allocation of {format_size(_ALLOCATION)}"
    if abs(growth - _ALLOCATION) > _ALLOCATION / 4:
        raise RepotoolError(found, "Is another process at work on this GPU?")
    return found


_PROBES: dict[str, Callable[[Path], str]] = {
    "onnx": _onnx,
    "pytorch": _pytorch,
    "tensorrt": _tensorrt_builder,
    "tensorrt-fp16": partial(check_build, PlanRuntime.TENSORRT, Precision.FP16),
    "tensorrt-fp8": partial(check_build, PlanRuntime.TENSORRT, Precision.FP8),
    "memory": _memory,
}


def _run(name: str) -> tuple[ProbeStatus, str]:
    try:
        with tempfile.TemporaryDirectory(prefix="repotool-") as folder:
            return ProbeStatus.PASSED, _PROBES[name](Path(folder))
    except MissingDependencyError as error:
        return ProbeStatus.NOT_INSTALLED, error.help
    except _NotApplicableError as error:
        return ProbeStatus.SKIPPED, str(error)
    except Exception as error:
        cause = str(error) if isinstance(error, RepotoolError) else f"{type(error).__name__}: {error}"
        return ProbeStatus.FAILED, cause


if __name__ == "__main__":
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as result:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Native libraries print too.
        json.dump(_run(sys.argv[1]), result)

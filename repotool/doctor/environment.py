"""What is installed on this machine, and so which device each backend will use."""

import importlib.metadata
import platform
import shutil
import sys
from collections.abc import Iterator
from enum import StrEnum

from repotool.doctor.probes import ProbeStatus, probe
from repotool.extras import install_command
from repotool.gpus import installed_driver, visible_gpus
from repotool.processes import usable_cores
from repotool.units import format_size

_TENSORRT = ("tensorrt", "tensorrt-cu13", "tensorrt-cu12")
# The distributions that would each do, the extra that installs one, and what it allows.
_OPTIONAL = [
    (("tensorrt-rtx",), "rtx", "building engines without a GPU (build-engine --runtime rtx)"),
    (("openvino",), "openvino", "serving OpenVINO models"),
    (("treelite",), "fil", "serving XGBoost and LightGBM models"),
    (("transformers",), "llm", "serving language models without vLLM"),
    (("s3fs",), "s3", "repositories at s3://"),
    (("gcsfs",), "gcs", "repositories at gs://"),
    (("adlfs",), "azure", "repositories at as://"),
    (("psycopg",), "postgres", "sharing a study between machines (analyze --storage)"),
]


class State(StrEnum):
    OK = "ok"
    MISSING = "missing"
    WARNING = "warning"
    BROKEN = "broken"


EnvironmentCheck = tuple[str, State, str]  # What was looked for, its state, and the details.


def check_environment() -> Iterator[EnvironmentCheck]:
    gpus = visible_gpus()
    yield "Python", State.OK, f"{sys.version.split()[0]} on {platform.platform()}, with {usable_cores()} usable cores"
    for gpu in gpus:
        yield "GPU", State.OK, f"{gpu.name}, {format_size(gpu.memory_bytes)}, SM {gpu.compute_capability}"
    if driver := installed_driver():
        too_old = driver.cuda[0] < 12
        yield (
            "driver",
            State.WARNING if too_old else State.OK,
            f"{driver}{'; 525 or later is needed' if too_old else ''}",
        )
    if not gpus:
        yield "GPU", State.MISSING, "NVML sees none, so models run on the CPU, and GPU memory is not measured"
    yield _onnx_runtime(bool(gpus))
    yield _pytorch(bool(gpus))
    yield _tensorrt(bool(gpus))
    for distributions, extra, purpose in _OPTIONAL:
        version = next(filter(None, map(_version, distributions)), None)
        name = distributions[0]
        yield (name, State.OK, version) if version else _missing(name, extra, purpose)
    program = shutil.which("tritonserver")
    detail = program or "on PATH, it would allow measuring Triton itself with --target triton"
    yield "tritonserver", State.OK if program else State.MISSING, detail


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _missing(name: str, extra: str, purpose: str) -> EnvironmentCheck:
    return name, State.MISSING, f"{install_command(extra)} would allow {purpose}"


def _onnx_runtime(has_gpu: bool) -> EnvironmentCheck:
    versions = {name: version for name in ("onnxruntime-gpu", "onnxruntime") if (version := _version(name))}
    reinstall = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install ."
    if len(versions) != 1:
        fault = "onnxruntime and onnxruntime-gpu overwrite each other's files" if versions else "it is not installed"
        return "onnxruntime", State.BROKEN, f"{fault}; run: {reinstall}"
    ((name, version),) = versions.items()
    return _device_check(name, version, "ONNX", "onnx", has_gpu)


def _pytorch(has_gpu: bool) -> EnvironmentCheck:
    version = _version("torch")
    if version is None:
        return _missing("torch", "torch", "serving and converting TorchScript and .pt2 models")
    return _device_check("torch", version, "PyTorch", "pytorch", has_gpu)


def _tensorrt(has_gpu: bool) -> EnvironmentCheck:
    version = next(filter(None, map(_version, _TENSORRT)), None)
    if version is None:
        return _missing("tensorrt", "gpu", "building and serving TensorRT engines")
    if not has_gpu:  # Without a driver, its builder can crash.
        return "tensorrt", State.OK, f"{version}, which needs a GPU"
    outcome, detail = probe("tensorrt")
    return "tensorrt", State.OK if outcome is ProbeStatus.PASSED else State.WARNING, f"{version}: {detail}"


def tensorrt_cuda() -> str:
    """The major version that pip's TensorRT is built for, or nothing if it came another way."""
    return next((major for major in ("12", "13") if _version(f"tensorrt-cu{major}")), "")


def _device_check(name: str, version: str, models: str, probe_name: str, has_gpu: bool) -> EnvironmentCheck:
    outcome, detail = probe(probe_name)
    if outcome is ProbeStatus.PASSED:
        return name, State.OK, f"{version}; {models} models run on the {'GPU' if has_gpu else 'CPU'}"
    if has_gpu and probe(probe_name, on_cpu=True)[0] is ProbeStatus.PASSED:
        return name, State.WARNING, f"{version} can't use the GPU: {detail}"
    return name, State.BROKEN, f"{version} fails: {detail}"

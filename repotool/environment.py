"""What is installed on this machine, and so which device each backend will use."""

import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Iterator
from enum import StrEnum

from repotool.extras import install_command
from repotool.gpus import visible_gpus
from repotool.processes import usable_cores
from repotool.units import format_size

_PROBE_TIMEOUT_S = 120
# onnxruntime-gpu lists CUDA even where it can't load it, so only a real session tells.
_ONNX_PROBE = """
import onnx.parser, onnxruntime
model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Relu(x)}')
if %(gpu)s and hasattr(onnxruntime, "preload_dlls"):
    onnxruntime.preload_dlls()
providers = ["CUDAExecutionProvider", "CPUExecutionProvider"] if %(gpu)s else ["CPUExecutionProvider"]
session = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
print(session.get_providers()[0] == "CUDAExecutionProvider")
"""
_TORCH_PROBE = "import torch; print(torch.cuda.is_available())"
# The distributions that would each do, the extra that installs one, and what it allows.
_OPTIONAL = [
    (("tensorrt", "tensorrt-cu13", "tensorrt-cu12"), "gpu", "building and serving TensorRT engines"),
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
    yield "Python", State.OK, f"{sys.version.split()[0]}, with {usable_cores()} usable cores"
    for gpu in gpus:
        yield "GPU", State.OK, f"{gpu.name}, {format_size(gpu.memory_bytes)}, SM {gpu.compute_capability}"
    if not gpus:
        yield "GPU", State.MISSING, "NVML sees none, so models run on the CPU, and GPU memory is not measured"
    yield _onnx_runtime(bool(gpus))
    yield _pytorch(bool(gpus))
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
    help = 'pip install "onnxruntime-gpu[cuda,cudnn]"' if name.endswith("gpu") else reinstall
    return _device_check(name, version, "ONNX", _ONNX_PROBE % {"gpu": has_gpu}, has_gpu, help)


def _pytorch(has_gpu: bool) -> EnvironmentCheck:
    version = _version("torch")
    if version is None:
        return _missing("torch", "torch", "serving and converting TorchScript and .pt2 models")
    return _device_check("torch", version, "PyTorch", _TORCH_PROBE, has_gpu, "install a CUDA build of torch")


def _device_check(name: str, version: str, models: str, probe: str, has_gpu: bool, help: str) -> EnvironmentCheck:
    """The probe runs in its own process, since a broken CUDA install can crash the one that loads it."""
    try:
        run = subprocess.run(
            [sys.executable, "-P", "-c", probe], capture_output=True, text=True, timeout=_PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return name, State.BROKEN, f"{version} hangs as it loads"
    if run.returncode:
        last_words = run.stderr.strip().rpartition("\n")[2] or f"exit status {run.returncode}"
        return name, State.BROKEN, f"{version} fails to load: {last_words}"
    on_gpu = run.stdout.split()[-1:] == ["True"]
    if has_gpu and not on_gpu:
        return name, State.WARNING, f"{version} can't use the GPU, so {models} models need --device cpu; {help}"
    return name, State.OK, f"{version}; {models} models run on the {'GPU' if on_gpu else 'CPU'}"

"""A TensorRT plan's signature: from its sidecar, which needs no GPU, or else from TensorRT itself."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from repotool.extras import install_advice
from repotool.formats.errors import SignatureUnavailableError, WrongFormatError
from repotool.formats.sidecar import PlanRuntime, SidecarError, read_sidecar
from repotool.formats.signature import ModelFormat, ModelTensor, ShapeRange, Signature
from repotool.formats.tensorrt_log import shared_logger, take_errors
from repotool.tensors.datatypes import DataType

_MAGIC = {b"ftrt": PlanRuntime.TENSORRT, b"ptrt": PlanRuntime.TENSORRT, b"vtrt": PlanRuntime.RTX}
_MODULES = {PlanRuntime.TENSORRT: ("tensorrt", "tensorrt_lean"), PlanRuntime.RTX: ("tensorrt_rtx",)}
_TYPE_NAMES = {"FLOAT": "FP32", "HALF": "FP16"}


def plan_runtime(head: bytes) -> PlanRuntime | None:
    """Whose plan begins with these bytes, if anyone's."""
    return _MAGIC.get(head[:4])


def describe_tensor(name: str, tensorrt_type: Any, shape: Any) -> ModelTensor:
    datatype = DataType.__members__.get(_TYPE_NAMES.get(tensorrt_type.name, tensorrt_type.name))
    return ModelTensor(name, datatype, tuple(shape), unsupported="" if datatype else tensorrt_type.name)


def read(file: BinaryIO, path: Path) -> Signature:
    runtime = plan_runtime(file.read(4))
    try:
        sidecar = read_sidecar(path)
    except SidecarError:
        if runtime and _has_gpu():
            return _read_through_tensorrt(path, runtime)
        raise
    if sidecar:
        targets = ", ".join(f"SM {capability}" for capability in sidecar.compute_capabilities)
        details: Mapping[str, str] = {
            "runtime": sidecar.runtime,
            "tensorrt_version": sidecar.tensorrt_version,
            "precision": sidecar.precision,
            "gpu": f"{sidecar.gpu} ({targets})" if sidecar.gpu else targets,
        }
        inputs, outputs = sidecar.inputs, sidecar.outputs
        return Signature(path, ModelFormat.TENSORRT, inputs, outputs, profiles=sidecar.profiles, details=details)
    if runtime is None:
        raise WrongFormatError(path, "is not a TensorRT plan.", "Build one with `repotool build-engine`.")
    if not _has_gpu():
        raise SignatureUnavailableError(
            path,
            f"is a {runtime.label} plan, which can't be opened without an NVIDIA GPU, and it has no sidecar.",
            "Run this where there is a GPU, or build the plan with `repotool build-engine`, which writes one.",
        )
    return _read_through_tensorrt(path, runtime)


def _has_gpu() -> bool:
    """Without a driver, deserializing a plan crashes the process."""
    from repotool.gpus import visible_gpus

    return bool(visible_gpus())


def _import_tensorrt(path: Path, runtime: PlanRuntime) -> Any:
    for module in _MODULES[runtime]:
        try:
            return importlib.import_module(module)
        except ImportError:
            continue
    raise SignatureUnavailableError(
        path,
        f"has no sidecar, and {runtime.label} is not installed to open it.",
        install_advice("rtx" if runtime is PlanRuntime.RTX else "gpu"),
    )


def _read_through_tensorrt(path: Path, runtime: PlanRuntime) -> Signature:
    trt = _import_tensorrt(path, runtime)
    loader = trt.Runtime(shared_logger(trt))
    engine = loader.deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        raise SignatureUnavailableError(
            path,
            f"can't be opened by {runtime.label} {trt.__version__}. {take_errors()}",
            # Reading a signature must not run the code that a version-compatible plan carries.
            "Run this with the version and the kind of GPU that built it, or build it again. "
            "A version-compatible plan needs its sidecar, or a complete config.",
        )
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    tensors = [describe_tensor(name, engine.get_tensor_dtype(name), engine.get_tensor_shape(name)) for name in names]
    inputs = tuple(each for each in tensors if engine.get_tensor_mode(each.name) == trt.TensorIOMode.INPUT)
    profiles = tuple(
        {each.name: ShapeRange(*map(tuple, engine.get_tensor_profile_shape(each.name, index))) for each in inputs}
        for index in range(engine.num_optimization_profiles)
    )
    outputs = tuple(each for each in tensors if each not in inputs)
    return Signature(path, ModelFormat.TENSORRT, inputs, outputs, profiles=profiles, details={"runtime": runtime})

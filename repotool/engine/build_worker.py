"""The one place that calls TensorRT's builder: a strongly typed path for versions 10 and 11 and for TensorRT-RTX.

It runs as a child of `Builder.run`, whose arguments come pickled on stdin. On stdout go the arguments of
`Progress.update` and TensorRT's warnings, and last the signature or an error.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from repotool.engine.build_process import Builder
from repotool.errors import RepotoolError
from repotool.files import write_atomically
from repotool.formats.signature import ModelFormat, ModelTensor, Profile, Signature
from repotool.formats.tensorrt_plan import describe_tensor

Emit = Callable[[object], None]
_STEPS_WORTH_A_BAR = 20
_MOST_WARNINGS = 10


def _build(job: Builder, onnx: Path, plan: Path | None, emit: Emit) -> Signature:
    trt = importlib.import_module(job.toolchain.module)
    errors: list[str] = []
    logger = _make_logger(trt, errors, emit if plan else lambda _: None)
    for library in job.settings.plugins:
        _load_plugin(library)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)  # It owns the weights, and must outlive the build.
    if not parser.parse_from_file(str(onnx)):
        raise _parser_error([parser.get_error(index) for index in range(parser.num_errors)], errors, job.source)
    config = builder.create_builder_config()
    _fix_axes(network, job.profiles[0])
    for profile in job.profiles:
        config.add_optimization_profile(_make_profile(builder, network, profile))
    inputs = tuple(_describe(network.get_input(index)) for index in range(network.num_inputs))
    outputs = tuple(_describe(network.get_output(index)) for index in range(network.num_outputs))
    if plan:
        _configure(trt, config, job)
        config.progress_monitor = monitor = _make_monitor(trt, emit)
        with _timing_cache(config, job):
            engine = builder.build_serialized_network(network, config)
            if engine is None:
                raise RepotoolError(
                    f"TensorRT could not build {job.source}: {' '.join(errors[:3]) or 'it gave no reason.'}",
                    "If it names a shape, check the profile; if memory, raise --workspace or lower --max-shapes.",
                )
        del monitor
        plan.write_bytes(engine)
    return Signature(plan or onnx, ModelFormat.TENSORRT, inputs, outputs, profiles=job.profiles)


def _load_plugin(library: Path) -> None:
    try:
        ctypes.CDLL(str(library.absolute()), ctypes.RTLD_GLOBAL)  # It registers its plugins as it loads.
    except OSError as error:
        raise RepotoolError(f"--plugin can't be loaded: {error}.", "Give a library built for this TensorRT.") from error


def _make_logger(trt: Any, errors: list[str], emit: Emit) -> Any:
    warnings: set[str] = set()

    class ErrorCollector(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message.strip())
            elif severity == trt.ILogger.WARNING and message not in warnings and len(warnings) < _MOST_WARNINGS:
                warnings.add(message)
                emit(message.strip())

    return ErrorCollector()


def _make_monitor(trt: Any, emit: Emit) -> Any:
    totals: dict[str, int] = {}

    def report(phase: str, done: int) -> None:
        if phase in totals:
            emit((phase, done, totals[phase]))

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            if parent is None or steps > _STEPS_WORTH_A_BAR:
                totals[phase] = steps
            report(phase, 0)

        def step_complete(self, phase: str, step: int) -> bool:
            report(phase, step)
            return True

        def phase_finish(self, phase: str) -> None:
            report(phase, totals.get(phase, 0))
            totals.pop(phase, None)

    return Monitor()


def _parser_error(faults: list[Any], logged: list[str], source: Path) -> RepotoolError:
    lines = []
    for fault in faults[:5]:
        where = (
            f"node {fault.node_name() or fault.node()!r} ({fault.node_operator()})" if fault.node() >= 0 else "graph"
        )
        lines.append(f"  {where}: {fault.desc().strip()}")
    return RepotoolError(
        f"TensorRT can't read {source}:\n" + "\n".join(lines or logged[:3]),
        "Export the model without that operator, or serve it with ONNX Runtime (`repotool init`).",
    )


def _fix_axes(network: Any, shapes: Profile) -> None:
    for tensor in (network.get_input(index) for index in range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise RepotoolError(
                f"The values of input {tensor.name!r} decide a shape, and such inputs are not supported.",
                "Export the model with that value as a constant.",
            )
        least, _, most = astuple(shapes[tensor.name])
        # An engine reports an axis that can't vary as fixed. Fixing it here makes the outputs' shapes follow.
        shape = [low if low == high else -1 for low, high in zip(least, most, strict=True)]
        if shape != list(tensor.shape):
            tensor.shape = shape


def _make_profile(builder: Any, network: Any, shapes: Profile) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in (network.get_input(index) for index in range(network.num_inputs)):
        if -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *astuple(shapes[tensor.name]))
    return profile


def _configure(trt: Any, config: Any, job: Builder) -> None:
    if job.settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.settings.workspace)
    if job.settings.optimization_level is not None:
        config.builder_optimization_level = job.settings.optimization_level
    if job.settings.version_compatible:
        with contextlib.suppress(ImportError):  # The runtime that goes into the plan, where pip installed it.
            importlib.import_module("tensorrt_lean_libs")
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if hasattr(config, "set_compute_capability"):
        config.num_compute_capabilities = len(job.toolchain.capabilities)
        for index, capability in enumerate(job.toolchain.capabilities):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), index)


@contextlib.contextmanager
def _timing_cache(config: Any, job: Builder) -> Iterator[None]:
    """A fault in a file that the user named is an error. The toolchain's own never stops a build."""
    path = job.settings.timing_cache or job.toolchain.timing_cache
    faults = () if job.settings.timing_cache else (OSError, RepotoolError)
    if not _use_timings(config, b""):
        raise RepotoolError("TensorRT could not make a timing cache.", "See `repotool doctor --run`.")
    with contextlib.suppress(*faults):
        if path.exists() and not _use_timings(config, path.read_bytes()):
            raise RepotoolError(
                f"{path} is not a timing cache for this GPU and version of TensorRT.",
                "Delete it, or name another file.",
            )
    yield
    with contextlib.suppress(*faults):
        write_atomically(path, bytes(config.get_timing_cache().serialize()))


def _use_timings(config: Any, timings: bytes) -> bool:
    cache = config.create_timing_cache(timings)
    return cache is not None and bool(config.set_timing_cache(cache, ignore_mismatch=False))


def _describe(tensor: Any) -> ModelTensor:
    described = describe_tensor(tensor.name, tensor.dtype, tensor.shape)
    if described.unsupported:
        raise RepotoolError(
            f"{tensor.name!r} has the type {described.unsupported}, which Triton can't carry.",
            "Export the model with a cast to an ordinary type.",
        )
    return described


def main() -> None:
    events = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Native libraries print too.

    def emit(event: object) -> None:
        try:
            pickle.dump(event, events)
            events.flush()
        except BrokenPipeError:  # The parent was killed.
            os._exit(1)

    try:
        job, onnx, plan = pickle.load(sys.stdin.buffer)
        emit(_build(job, onnx, plan, emit))
    except RepotoolError as error:
        emit(error)


if __name__ == "__main__":
    main()

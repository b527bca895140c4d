"""TensorRT plans: a stream for the instance, and an execution context for each profile that it may use."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repotool.formats.signature import Profile, ShapeRange
from repotool.formats.tensorrt_log import take_errors
from repotool.formats.tensorrt_plan import describe_tensor
from repotool.runtimes.base import ModelLoadError, ModelRunError, Runtime, require_gpu
from repotool.runtimes.cuda import CudaStream
from repotool.runtimes.tensorrt_engine import TensorRtEngine, library_for, shared_engine
from repotool.tensors.spec import Shape, format_shape
from repotool.tensors.wire import Array


@dataclass(frozen=True)
class _Binding:
    name: str
    dtype: np.dtype[Any]
    is_input: bool
    on_host: bool  # A shape tensor, whose values TensorRT reads or writes in host memory.


class TensorRtRuntime(Runtime):
    def __init__(self, path: Path, gpu: int = 0, profiles: Sequence[int] = (0,), allow_host_code: bool = False) -> None:
        """`allow_host_code` is for version-compatible plans, which carry their own runtime."""
        require_gpu(gpu, f"Running {path} with TensorRT")
        trt = library_for(path)
        self._stream = CudaStream(gpu)
        self._engine: TensorRtEngine | None = None
        self._contexts: list[Any] = []
        try:
            self._engine = shared_engine(trt, path, gpu, allow_host_code)
            engine = self._engine.cuda_engine
            bindings = [_describe(trt, engine, engine.get_tensor_name(n)) for n in range(engine.num_io_tensors)]
            self._inputs = [binding for binding in bindings if binding.is_input]
            self._outputs = [binding for binding in bindings if not binding.is_input]
            self._contexts += [self._open_context(engine, profile) for profile in profiles]
            self._profiles = [_read_profile(engine, self._inputs, profile) for profile in profiles]
            self._allocator = _output_allocator(trt, self._stream)
            for context, profile in zip(self._contexts, self._profiles, strict=True):
                self._reserve(context, profile)
        except BaseException:
            self.close()
            raise
        self.input_names = [binding.name for binding in self._inputs]
        self.output_names = [binding.name for binding in self._outputs]

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        self._check(inputs, outputs or ())
        context = self._contexts[choose_profile(self._profiles, {name: each.shape for name, each in inputs.items()})]
        self._stream.make_current()
        try:
            self._bind_inputs(context, inputs)
            addresses = {binding.name: self._bind_output(context, binding) for binding in self._outputs}
            _succeed(context.execute_async_v3(self._stream.handle), "run the batch")
            wanted = [binding for binding in self._outputs if not outputs or binding.name in outputs]
            pinned = {binding.name: self._download(context, binding, addresses[binding.name]) for binding in wanted}
        finally:
            self._stream.wait()
        return {name: array.copy() for name, array in pinned.items()}

    def input_buffer(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return self._stream.staging.buffer(name, shape, dtype)

    def close(self) -> None:
        self._stream.make_current()
        self._contexts.clear()  # Contexts go before their engine, and both before the CUDA context.
        self._engine = None
        self._stream.close()

    def _open_context(self, engine: Any, profile: int) -> Any:
        if not 0 <= profile < engine.num_optimization_profiles:
            raise ModelLoadError(f"The plan has no profile {profile}: it has {engine.num_optimization_profiles}.")
        context = engine.create_execution_context()
        if context is None or (profile and not context.set_optimization_profile_async(profile, self._stream.handle)):
            raise ModelLoadError(f"TensorRT could not make a context for profile {profile}. {take_errors()}")
        self._stream.wait()
        return context

    def _reserve(self, context: Any, profile: Profile) -> None:
        """For the largest shapes, since growing a buffer waits for the whole device. Sizes that data decide wait."""
        if any(binding.on_host for binding in self._inputs):
            return
        if not all(context.set_input_shape(name, bounds.maximum) for name, bounds in profile.items()):
            return
        for binding in (*self._inputs, *self._outputs):
            shape = _shape(context, binding.name)
            if min(shape, default=0) >= 0:
                self._stream.reserve(binding.name, math.prod(shape) * binding.dtype.itemsize)

    def _check(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> None:
        """TensorRT is given bare addresses, and would read whatever lay there."""
        for binding in self._inputs:
            if binding.name not in inputs or inputs[binding.name].dtype != binding.dtype:
                raise ModelRunError(f"The plan needs the input '{binding.name}', as {binding.dtype}.")
        if unknown := set(outputs) - set(self.output_names):
            raise ModelRunError(f"The plan has no output '{min(unknown)}'.")

    def _bind_inputs(self, context: Any, inputs: Mapping[str, Array]) -> None:
        for binding in self._inputs:
            name, array = binding.name, inputs[binding.name]
            is_scalar = array.size == 1 and not len(context.get_tensor_shape(name))
            if not is_scalar:
                _succeed(context.set_input_shape(name, array.shape), f"take {format_shape(array.shape)} for '{name}'")
            stream = self._stream
            address = stream.staging.pinned(name, array).ctypes.data if binding.on_host else stream.upload(name, array)
            _succeed(context.set_tensor_address(name, address), f"bind '{name}'")

    def _bind_output(self, context: Any, binding: _Binding) -> int | None:
        """None for an output whose size depends on the data, which TensorRT asks for while it runs."""
        shape = _shape(context, binding.name)
        if min(shape, default=0) < 0:
            _succeed(context.set_output_allocator(binding.name, self._allocator), f"bind '{binding.name}'")
            return None
        if binding.on_host:
            address = int(self._stream.staging.buffer(binding.name, shape, binding.dtype).ctypes.data)
        else:
            address = self._stream.device_buffer(binding.name, math.prod(shape) * binding.dtype.itemsize)
        _succeed(context.set_tensor_address(binding.name, address), f"bind '{binding.name}'")
        return address

    def _download(self, context: Any, binding: _Binding, address: int | None) -> Array:
        if address is None:
            self._stream.wait()
            shape, address = self._allocator.shapes[binding.name], self._stream.device_buffer(binding.name, 0)
        else:
            shape = _shape(context, binding.name)
        pinned = self._stream.staging.buffer(binding.name, shape, binding.dtype)
        if not binding.on_host:
            self._stream.download(address, pinned)
        return pinned


def choose_profile(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> int:
    """Of the profiles that allow the shapes, the one that was tuned nearest to them, as Triton chooses."""
    distances = {}
    for index, profile in enumerate(profiles):
        if all(_allows(bounds, shapes[name]) for name, bounds in profile.items()):
            pairs = (zip(shapes[name], bounds.optimum, strict=True) for name, bounds in profile.items())
            distances[index] = sum(abs(size - best) for pair in pairs for size, best in pair)
    if not distances:
        name, bounds = next((name, each) for name, each in profiles[0].items() if not _allows(each, shapes[name]))
        raise ModelRunError(
            f"The input '{name}' has shape {format_shape(shapes[name])}, and the plan was built for "
            f"{format_shape(bounds.minimum)} to {format_shape(bounds.maximum)}."
        )
    return min(distances, key=distances.__getitem__)


def _allows(bounds: ShapeRange, shape: Shape) -> bool:
    limits = zip(bounds.minimum, shape, bounds.maximum, strict=False)
    return len(shape) == len(bounds.minimum) and all(least <= size <= most for least, size, most in limits)


def _describe(trt: Any, engine: Any, name: str) -> _Binding:
    tensor = describe_tensor(name, engine.get_tensor_dtype(name), ())
    if tensor.datatype is None:
        raise ModelLoadError(f"The plan's tensor '{name}' is {tensor.unsupported}, which the protocol can't carry.")
    if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
        raise ModelLoadError(f"The plan's tensor '{name}' has a vectorized layout.", "Build it with linear formats.")
    is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
    return _Binding(name, tensor.datatype.dtype, is_input, engine.get_tensor_location(name) == trt.TensorLocation.HOST)


def _read_profile(engine: Any, inputs: Sequence[_Binding], index: int) -> Profile:
    """Only inputs whose shapes vary are in it."""
    varying = [binding.name for binding in inputs if -1 in tuple(engine.get_tensor_shape(binding.name))]
    return {name: ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, index))) for name in varying}


def _shape(context: Any, name: str) -> Shape:
    try:
        return tuple(context.get_tensor_shape(name))
    except ValueError:  # The Dims that stands for a failure has a negative length.
        raise ModelRunError(f"TensorRT could not work out the shape of '{name}'. {take_errors()}") from None


def _succeed(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise ModelRunError(f"TensorRT could not {action}. {take_errors()}")


def _output_allocator(trt: Any, stream: CudaStream) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shapes: dict[str, Shape] = {}

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return stream.device_buffer(name, size)

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, handle: int) -> int:
            return stream.device_buffer(name, size)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()

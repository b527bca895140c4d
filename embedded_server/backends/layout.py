"""Requests into one batch, with one copy, and the batch's outputs back into responses, with none."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from embedded_server.backends.batch_inputs import KINDS
from embedded_server.backends.reshape import input_reshapes, output_reshapes
from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Request, Response
from repotool.config import ModelConfig, model_config_pb2
from repotool.config.schema import all_tensors, batch_axis
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, format_shape
from repotool.tensors.wire import Array

Allocate = Callable[[str, Shape, np.dtype[Any]], Array]


class BatchLayout:
    """The config is read once, here: a protobuf field costs too much to read for every batch."""

    def __init__(self, config: ModelConfig) -> None:
        self._batched = config.max_batch_size > 0
        self._input_reshapes = input_reshapes(config)
        self._output_reshapes = output_reshapes(config)
        self._ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        self._shape_tensors = {tensor.name for tensor in all_tensors(config) if tensor.is_shape_tensor}
        self._batch_inputs = {
            name: (each.source_input[0], KINDS[each.Kind.Name(each.kind)], read_datatype(each.data_type).dtype)
            for each in config.batch_input
            for name in each.target_name
        }
        self._scattered_like = {name: each.source_input[0] for each in config.batch_output for name in each.target_name}
        self._output_types = {tensor.name: read_datatype(tensor.data_type) for tensor in config.output}
        self._output_shapes = {tensor.name: (*batch_axis(config), *tensor.dims) for tensor in config.output}

    def gather(self, requests: Sequence[Request], allocate: Allocate) -> dict[str, Array]:
        batch = {}
        for name in requests[0].inputs:
            parts = [request.inputs[name] for request in requests]
            if name in self._ragged:
                batch[name] = _join(name, [part.reshape(-1) for part in parts], allocate)
            elif name in self._shape_tensors and self._batched:
                # The requests agree on a shape tensor's values. The model wants them once, behind the batch's size.
                rows = sum(request.rows for request in requests)
                batch[name] = np.array([rows, *parts[0].reshape(-1, parts[0].shape[-1])[0]], parts[0].dtype)
            else:
                joined = _join(name, parts, allocate)
                batch[name] = self._input_reshapes[name](joined) if name in self._input_reshapes else joined
        for name, (source, describe, dtype) in self._batch_inputs.items():
            batch[name] = describe([request.inputs[source] for request in requests]).astype(dtype)
        return batch

    def scatter(self, requests: Sequence[Request], outputs: Mapping[str, Array]) -> list[Response]:
        """Each response holds views of `outputs`."""
        shares: list[dict[str, Array]] = [{} for _ in requests]
        for name, array in outputs.items():
            self._check_type(name, array)
            for share, part in zip(shares, self._split(name, array, requests), strict=True):
                share[name] = part
        return [Response(share) for share in shares]

    def _split(self, name: str, array: Array, requests: Sequence[Request]) -> list[Array]:
        if name in self._scattered_like:
            sources = (request.inputs[self._scattered_like[name]] for request in requests)
            shapes = [_filled(self._output_shapes[name], source.shape) for source in sources]
            parts = _cut(name, array.reshape(-1), [math.prod(shape) for shape in shapes])
            return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        if name in self._shape_tensors and self._batched:
            return [np.tile(array[1:], (request.rows, 1)) for request in requests]
        if name in self._output_reshapes:
            array = self._output_reshapes[name](array)
        elif not array.ndim and not self._batched:
            array = array.reshape((1,) * len(self._output_shapes.get(name, (1,))))  # The protocol has no scalars.
        return _cut(name, array, [request.rows for request in requests]) if self._batched else [array]

    def _check_type(self, name: str, array: Array) -> None:
        expected = self._output_types.get(name)
        if expected is not None and array.dtype != expected.dtype:
            raise ServerError(
                ErrorStatus.INTERNAL,
                f"configuration expects datatype {expected.config_name} for output '{name}', "
                f"model provides {DataType.from_dtype(array.dtype).config_name}",
            )


def _filled(shape: Shape, like: Shape) -> Shape:
    """A `batch_output` has the config's shape, with each -1 taken from the same axis of its source."""
    return tuple(math.prod(like[axis : axis + 1]) if size == VARIABLE else size for axis, size in enumerate(shape))


def _join(name: str, parts: list[Array], allocate: Allocate) -> Array:
    first = parts[0]
    # A tensor behind an HTTP header may start at any address, which native kernels don't allow for.
    if len(parts) == 1:
        return first if first.flags.aligned else first.copy()
    return np.concatenate(parts, out=allocate(name, (sum(map(len, parts)), *first.shape[1:]), first.dtype))


def _cut(name: str, array: Array, lengths: list[int]) -> list[Array]:
    if not array.ndim or len(array) != sum(lengths):
        # Cutting it all the same would give one client another's answer.
        raise ServerError(
            ErrorStatus.INTERNAL,
            f"output '{name}' has shape {format_shape(array.shape)}, but the batch needs a first axis of "
            f"{sum(lengths)}; if the model doesn't batch along that axis, set max_batch_size to 0",
        )
    parts, start = [], 0
    for length in lengths:
        parts.append(array[start : start + length])
        start += length
    return parts


def read_datatype(data_type: "model_config_pb2.DataType.ValueType") -> DataType:
    """The `data_type` field of any part of a valid config."""
    return DataType.from_config_name(model_config_pb2.DataType.Name(data_type))

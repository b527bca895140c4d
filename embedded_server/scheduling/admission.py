"""Checks a request against a model's config, with Triton's verdicts and, where clients match on it, its wording."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from embedded_server.errors import invalid
from embedded_server.messages import Request
from repotool.config import ModelConfig, tensor_spec
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape, TensorSpec, shape_fits

_Layout = tuple[tuple[str, np.dtype[Any], Shape], ...]


def _show(shape: Iterable[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


class Admission:
    def __init__(self, config: ModelConfig) -> None:
        self._model = config.name
        self._max_rows = config.max_batch_size
        self._ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
        self._shape_tensors = {tensor.name for tensor in config.input if tensor.is_shape_tensor}
        self.inputs = {tensor.name: tensor_spec(config, tensor) for tensor in config.input}
        self.outputs = {tensor.name: tensor_spec(config, tensor) for tensor in config.output}
        self._all_outputs = tuple(self.outputs)
        # Real traffic repeats a few layouts, so most requests cost one look-up.
        self._check_layout = lru_cache(maxsize=1024)(self._check_new_layout)
        self._last_form: Hashable = None
        self._last_verdict: tuple[int, Hashable, int, Sequence[str]] = (0, None, 0, ())

    def admit(self, request: Request) -> None:
        """Fill in the request's rows, shape key, size and outputs. Raises ServerError."""
        if request.form is None or request.form is not self._last_form or self._shape_tensors:
            self._last_verdict, self._last_form = self._check(request), request.form
        request.rows, request.shape_key, request.size_bytes, request.outputs = self._last_verdict

    def _check(self, request: Request) -> tuple[int, Hashable, int, Sequence[str]]:
        size = 0
        layout = []
        for name, array in request.inputs.items():
            dtype = array.dtype
            layout.append((name, dtype, array.shape))
            size += array.nbytes + sum(map(len, array.flat)) if dtype.hasobject else array.nbytes
        rows, shape_key = self._check_layout(tuple(layout))
        if self._shape_tensors:
            values = [request.inputs[name].tobytes() for name in self._shape_tensors if name in request.inputs]
            shape_key = (shape_key, *values)
        for name in request.outputs:
            if name not in self.outputs:
                raise invalid(f"unexpected inference output '{name}' for model '{self._model}'")
        return rows, shape_key, size, request.outputs or self._all_outputs

    def _check_new_layout(self, layout: _Layout) -> tuple[int, Hashable]:
        self._check_names([name for name, _, _ in layout])
        rows = self._count_rows(layout) if self._max_rows else 1
        for name, dtype, shape in layout:
            spec = self.inputs[name]
            if dtype != spec.datatype.dtype:
                raise invalid(
                    f"inference input '{name}' data-type is '{DataType.from_dtype(dtype)}', "
                    f"but model '{self._model}' expects '{spec.datatype}'"
                )
            unbatched = self._max_rows and name in self._shape_tensors
            if not shape_fits(shape, spec.shape[1:] if unbatched else spec.shape):
                raise invalid(
                    f"unexpected shape for input '{name}' for model '{self._model}'. "
                    f"Expected {_show(spec.shape)}, got {_show(shape)}. {self._batch_hint(shape, spec)}"
                )
        row_axis = 1 if self._max_rows else 0
        return rows, frozenset((name, None if name in self._ragged else shape[row_axis:]) for name, _, shape in layout)

    def _check_names(self, names: list[str]) -> None:
        required = [name for name, spec in self.inputs.items() if not spec.optional]
        missing = [name for name in required if name not in names]
        unknown = [name for name in names if name not in self.inputs]
        if unknown and len(required) <= len(names) <= len(self.inputs):
            raise invalid(f"unexpected inference input '{unknown[0]}' for model '{self._model}'")
        if missing or unknown:
            expected = f"{len(required)} inputs but got {len(names)} inputs"
            if len(required) != len(self.inputs):
                expected = f"number of inputs between {len(required)} and {len(self.inputs)} but got {len(names)}"
            detail = f"missing required input(s) {missing}" if missing else f"the model has no input(s) {unknown}"
            raise invalid(f"expected {expected} for model '{self._model}'. Got input(s) {names}, but {detail}.")

    def _count_rows(self, layout: _Layout) -> int:
        rows = None
        for name, _, shape in layout:
            if name in self._shape_tensors:
                continue
            if not shape:
                raise invalid(f"input '{name}' has no shape but model requires batch dimension for '{self._model}'")
            if rows not in (None, shape[0]):
                raise invalid(f"input '{name}' batch size does not match other inputs for '{self._model}'")
            rows = shape[0]
        if rows is None:
            return 1
        if not rows:
            raise invalid(f"inference request batch-size must be >= 1 for '{self._model}'")
        if rows > self._max_rows:
            raise invalid(f"inference request batch-size must be <= {self._max_rows} for '{self._model}'")
        return rows

    def _batch_hint(self, shape: Shape, spec: TensorSpec) -> str:
        if self._max_rows and len(shape) == len(spec.shape) - 1:
            return "The model batches, so the shape must start with the number of rows."
        return ""

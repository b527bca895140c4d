"""OpenVINO models, on the CPU."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from repotool.extras import require
from repotool.runtimes.base import ModelLoadError, ModelRunError, Runtime
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array


@dataclass(frozen=True)
class OpenVinoOptions:
    properties: Mapping[str, str] = field(default_factory=dict)
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)  # Reshape the model to these before compiling.
    pad_batches: bool = False  # Fill a smaller batch up to the model's fixed batch size.
    extension: str = ""


def import_openvino(purpose: str) -> Any:
    # Importing OpenVINO reports the import to Intel, unless this package is missing.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    return require("openvino", "openvino", purpose)


class OpenVinoRuntime(Runtime):
    def __init__(self, path: Path, options: OpenVinoOptions) -> None:
        self._openvino = import_openvino(f"Running {path}")
        try:
            core = self._openvino.Core()
            if options.extension:
                core.add_extension(options.extension)
            model = core.read_model(path)
            if options.input_shapes:
                model.reshape({name: list(shape) for name, shape in options.input_shapes.items()})
            compiled = core.compile_model(model, "CPU", dict(options.properties))
            self._output_names = [port.any_name for port in compiled.outputs]
        except RuntimeError as error:
            raise ModelLoadError(f"OpenVINO could not load {path}: {_reason(error)}") from error
        self._request = compiled.create_infer_request()
        self._has_strings = any(port.element_type == self._openvino.Type.string for port in compiled.outputs)
        shape = compiled.inputs[0].partial_shape
        self._fixed_rows = shape[0].get_length() if options.pad_batches and shape[0].is_static else 0

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        rows = len(next(iter(inputs.values()))) if self._fixed_rows else 0
        if rows < self._fixed_rows:
            padded = {name: np.resize(array, (self._fixed_rows, *array.shape[1:])) for name, array in inputs.items()}
            return {name: array[:rows] for name, array in self.run(padded, outputs).items()}
        try:
            for name, array in inputs.items():
                self._request.set_tensor(name, self._to_tensor(array))
            self._request.infer(share_outputs=not self._has_strings)
            return {name: self._to_array(self._request.get_tensor(name)) for name in outputs or self._output_names}
        except RuntimeError as error:
            raise ModelRunError(f"OpenVINO failed: {_reason(error)}") from error

    def close(self) -> None:
        self._request = None

    def _to_tensor(self, array: Array) -> Any:
        if array.dtype.hasobject:
            return self._openvino.Tensor(array.astype("S"))
        if array.dtype == DataType.BF16.dtype:
            tensor = self._openvino.Tensor(self._openvino.Type.bf16, list(array.shape))
            tensor.data.view(np.uint16)[...] = array.view(np.uint16)
            return tensor
        return self._openvino.Tensor(array)

    def _to_array(self, tensor: Any) -> Array:
        """A copy, since the request writes the next run's outputs to the same memory."""
        if tensor.element_type == self._openvino.Type.string:
            return np.array(tensor.bytes_data, dtype=object)
        is_bf16 = tensor.element_type == self._openvino.Type.bf16
        return np.array(tensor.data.view(DataType.BF16.dtype) if is_bf16 else tensor.data)


def _reason(error: RuntimeError) -> str:
    """Without the lines that only trace the exception through OpenVINO's source."""
    return " ".join(line for line in str(error).splitlines() if line and not line.startswith("Exception from"))

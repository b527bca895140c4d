"""An inference request under either protocol.

A client repeats the same names, types, shapes and parameters, and reading them costs more than running a small model.
So each protocol reads them into a *form*, which it can keep, and only the tensors are new each time.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embedded_server.errors import invalid
from embedded_server.frontends.delivery import Delivery
from embedded_server.frontends.limits import MAX_STRINGS, check_entries, check_rank, check_text
from embedded_server.frontends.shared_memory import SharedMemory
from embedded_server.messages import Parameters, Request
from embedded_server.scheduling.ordering import Respond
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array, decode_tensor

KEPT_FORMS = 1024
MAX_KEPT_FORM_BYTES = 4096
_DATATYPES = {datatype.value: datatype for datatype in DataType}
_MAX_SEQUENCE_ID_LENGTH = 128


@dataclass(slots=True)
class InputForm:
    """One of the last three fields says where the data are."""

    datatype: DataType
    shape: Shape
    size_bytes: int | None  # None for BYTES.
    place: int | slice | None = None  # In the request's binary part.
    region: Parameters | None = None
    array: Array | None = None


@dataclass(slots=True)
class RequestForm:
    """Whatever goes into it is held to the limits first, so that nothing later takes long."""

    id: str = ""
    inputs: dict[str, InputForm] = field(default_factory=dict)
    parameters: Parameters = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    special_outputs: dict[str, Parameters] = field(default_factory=dict)
    entries: int = 0
    strings: int = 0
    identity: object = field(default_factory=object)  # Whoever keeps this doesn't keep the tensors.

    def count(self, entries: int) -> None:
        self.entries += entries
        check_entries(self.entries)

    def checked(self, parameters: Mapping[str, Any]) -> Parameters:
        self.count(len(parameters))
        for name, value in parameters.items():
            _require(type(value) in (str, int, bool, float), name, "a string, a number or a boolean")
            check_text(name, name)
            check_text(name, value)
        return dict(parameters)

    def add_input(self, name: str, datatype: str, shape: Sequence[int]) -> InputForm:
        self.count(1)
        check_rank(name, len(shape))
        if name in self.inputs:
            raise invalid(f"input '{name}' already exists in request")
        if datatype not in _DATATYPES:
            raise invalid(f"inference input '{name}' has the unknown data-type '{datatype}'")
        if shape and min(shape) < 0:
            raise invalid(f"All input dimensions should be specified for input '{name}', got {list(shape)}")
        size = _DATATYPES[datatype].element_size
        self.strings += 0 if size else math.prod(shape)
        if self.strings > MAX_STRINGS:
            raise invalid(f"with input '{name}', the request has more than {MAX_STRINGS} BYTES elements")
        self.inputs[name] = InputForm(_DATATYPES[datatype], tuple(shape), size and size * math.prod(shape))
        return self.inputs[name]

    def add_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        self.count(1)
        self.outputs.append(name)
        if "classification" in parameters or "shared_memory_region" in parameters:
            self.special_outputs[name] = self.checked(parameters)

    def fill(self, model: str, binary: Any, shared_memory: SharedMemory, request_id: str, respond: Respond) -> Request:
        """`binary` is whatever the inputs' places index: the rest of the body, or a list of buffers."""
        inputs = {}
        for name, form in self.inputs.items():
            if form.array is not None:
                inputs[name] = form.array
                continue
            data = binary[form.place] if form.region is None else shared_memory.view(form.region)
            try:
                if len(data) == form.size_bytes:
                    inputs[name] = np.ndarray(form.shape, form.datatype.dtype, data)  # The same view, in one call.
                else:
                    inputs[name] = decode_tensor(data, form.datatype, form.shape)
            except ValueError as error:
                raise invalid(f"input byte size mismatch for input '{name}' for model '{model}': {error}") from None
        request = Request(model, inputs, respond, "", request_id, tuple(self.outputs))
        if not self.strings:
            request.form = self.identity
        if self.parameters:
            _apply_parameters(request, self.parameters)
        return request

    def deliveries(self, shared_memory: SharedMemory) -> dict[str, Delivery]:
        if not self.special_outputs:
            return {}
        asked = {name: Delivery.asked(parameters, shared_memory) for name, parameters in self.special_outputs.items()}
        return {name: delivery for name, delivery in asked.items() if delivery}


def _apply_parameters(request: Request, parameters: dict[str, Any]) -> None:
    """Set the fields that the protocol reserves. The other parameters go to the model."""
    for name, value in parameters.items():
        kind = type(value)
        if name in ("priority", "timeout"):
            _require(kind is int and value >= 0, name, "a non-negative integer")
            setattr(request, "priority" if name == "priority" else "timeout_us", value)
        elif name in ("sequence_start", "sequence_end"):
            _require(kind is bool, name, "a boolean")
            setattr(request, name, value)
        elif name == "sequence_id":
            valid = (kind is int and 0 <= value < 2**64) or (kind is str and len(value) <= _MAX_SEQUENCE_ID_LENGTH)
            _require(valid, name, f"a non-negative integer, or a string of up to {_MAX_SEQUENCE_ID_LENGTH} characters")
            request.sequence_id = value
        elif name.startswith("triton_"):
            raise invalid(
                f"parameter keys starting with 'triton_' are reserved for Triton usage, and '{name}' is not one"
            )
        else:
            request.parameters[name] = value


def _require(valid: bool, name: str, expected: str) -> None:
    if not valid:
        raise invalid(f"invalid value for the '{name}' parameter: expected {expected}")

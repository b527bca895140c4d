"""What an inference means under either protocol: its parameters, its input bytes, and how outputs are wanted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from embedded_server.errors import ServerError, Status, invalid
from embedded_server.frontends.shared_memory import SharedMemory
from embedded_server.messages import Parameters, Request
from embedded_server.scheduling.model import ServedModel
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array, decode_tensor, encode_tensor

_DATATYPES = {datatype.value: datatype for datatype in DataType}
_MAX_SEQUENCE_ID_LENGTH = 128
wire_type = lru_cache(maxsize=64)(DataType.from_dtype)


def input_type(model: ServedModel, name: str, datatype: str) -> DataType:
    if datatype not in _DATATYPES:
        raise invalid(f"inference input '{name}' of model '{model.name}' has the unknown data-type '{datatype}'")
    return _DATATYPES[datatype]


def read_input(
    model: ServedModel, name: str, datatype: DataType, shape: Sequence[int], data: bytes | memoryview
) -> Array:
    check_shape(name, shape)
    try:
        return decode_tensor(data, datatype, shape)
    except ValueError as error:
        raise invalid(f"input byte size mismatch for input '{name}' for model '{model.name}': {error}") from None


def check_shape(name: str, shape: Sequence[int]) -> None:
    if shape and min(shape) < 0:
        raise invalid(f"All input dimensions should be specified for input '{name}', got {list(shape)}")


def repeated_input(name: str) -> ServerError:
    return invalid(f"input '{name}' already exists in request")


def apply_parameters(request: Request, parameters: dict[str, Any]) -> None:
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
            _require(kind in (str, int, bool, float), name, "a string, a number or a boolean")
            request.parameters[name] = value


def _require(valid: bool, name: str, expected: str) -> None:
    if not valid:
        raise invalid(f"invalid value for the '{name}' parameter: expected {expected}")


@dataclass(slots=True)
class Delivery:
    """An output that is not simply sent back: it is turned into classes, or written to shared memory."""

    classes: int = 0
    region: memoryview | None = None

    @classmethod
    def asked(cls, parameters: Parameters, shared_memory: SharedMemory) -> "Delivery | None":
        classes = parameters.get("classification", 0)
        if not isinstance(classes, int) or classes < 0:
            raise invalid("invalid value for the 'classification' parameter: expected a non-negative integer")
        if "shared_memory_region" not in parameters:
            return cls(classes) if classes else None
        if classes:
            raise invalid("Output can't set both 'shared_memory_region' and 'classification'")
        return cls(region=shared_memory.view(parameters))

    def apply(self, model: ServedModel, name: str, array: Array) -> Array:
        if self.region is None:
            return _classify(array, self.classes, model.batched, model.labels.get(name, ()))
        data = encode_tensor(array)
        if len(data) > len(self.region):
            raise ServerError(
                Status.INTERNAL,
                f"shared memory size specified with the request for output '{name}' ({len(self.region)} bytes) "
                f"should be at least {len(data)} bytes to hold the results",
            )
        self.region[: len(data)] = data
        return array


def _classify(scores: Array, count: int, batched: bool, labels: Sequence[str]) -> Array:
    """The best classes of each row, as `score:index` or `score:index:label`."""
    datatype = wire_type(scores.dtype)
    if not (datatype.is_float or datatype.is_integer):
        raise invalid(f"class result not available for output due to unsupported type '{datatype}'")
    rows = scores.reshape(len(scores) if batched else 1, -1) if scores.size else scores.reshape(0, 0)
    if datatype.is_float:
        rows = rows.astype(np.float64)
    count = min(count, rows.shape[1])
    classes = np.empty((len(rows), count), object)
    # `~` reverses the order of integers without overflow.
    ranking = np.argsort(-rows if datatype.is_float else ~rows, axis=1, kind="stable")[:, :count]
    for (row, rank), index in np.ndenumerate(ranking):
        score = f"{rows[row, index]:f}" if datatype.is_float else str(rows[row, index])
        label = f":{labels[int(index)]}" if index < len(labels) and labels[int(index)] else ""
        classes[row, rank] = f"{score}:{index}{label}".encode(errors="surrogateescape")
    return classes if batched else classes.reshape(-1)

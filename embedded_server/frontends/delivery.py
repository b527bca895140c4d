"""Outputs that are not simply sent back: classification, and shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.shared_memory import SharedMemory
from embedded_server.messages import Parameters
from embedded_server.scheduling.model import ServedModel
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array, encode_tensor

wire_type = lru_cache(maxsize=64)(DataType.from_dtype)


@dataclass(slots=True)
class Delivery:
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
                ErrorStatus.INTERNAL,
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

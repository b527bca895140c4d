"""Random tensors that a file holds as a seed, so that a synthetic image takes one line."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array


@dataclass(frozen=True)
class Seeded:
    shape: Shape
    seed: int
    low: float = 0.0
    high: float = 1.0

    def values(self, datatype: DataType) -> Array:
        """Uniform from `low` up to `high`. From SHAKE-128, since numpy may change its generators' streams."""
        stream = hashlib.shake_128(str(self.seed).encode()).digest(2 * math.prod(self.shape))
        values = self.low + np.frombuffer(stream, "<u2") / (1 << 16) * (self.high - self.low)
        return np.asarray(values if datatype.is_float else np.floor(values), datatype.dtype).reshape(self.shape)

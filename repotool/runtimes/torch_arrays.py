"""Between numpy arrays and PyTorch's host tensors, without a copy. The caller imports torch."""

from typing import Any

import numpy as np

from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array


def to_tensor(torch: Any, array: Array) -> Any:
    """A read-only array is copied: PyTorch has no read-only tensors, and a model may write to its input."""
    array = np.require(array, requirements=["C", "A", "W"])
    if array.dtype.kind == "V":  # BF16, which PyTorch doesn't know in numpy's form.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(torch: Any, tensor: Any) -> Array:
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(DataType.BF16.dtype))
    return np.asarray(tensor.numpy())

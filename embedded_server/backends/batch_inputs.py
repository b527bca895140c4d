"""The tensors that `batch_input` adds to a ragged batch, so that the model can tell its requests apart."""

from collections.abc import Callable, Sequence

import numpy as np

from repotool.tensors.wire import Array


def _element_counts(tensors: Sequence[Array]) -> Array:
    return np.array([tensor.size for tensor in tensors])


def _item_shapes(tensors: Sequence[Array]) -> Array:
    """A row for each row of the batch, and not for each request."""
    return np.array([tensor.shape[1:] for tensor in tensors for _ in range(len(tensor))])


# Each is given the source input of every request.
KINDS: dict[str, Callable[[Sequence[Array]], Array]] = {
    "BATCH_ELEMENT_COUNT": _element_counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda tensors: np.cumsum(_element_counts(tensors)),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda tensors: np.cumsum([0, *_element_counts(tensors)]),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda tensors: np.zeros(_element_counts(tensors).max()),
    "BATCH_ITEM_SHAPE": _item_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda tensors: _item_shapes(tensors).ravel(),
}

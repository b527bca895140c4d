"""A config's `reshape`: the client's shapes on one side, the model's on the other."""

from collections.abc import Sequence

from embedded_server.errors import ErrorStatus, ServerError
from repotool.config import ModelConfig
from repotool.config.schema import batch_axis
from repotool.tensors.spec import VARIABLE, Shape, format_shape
from repotool.tensors.wire import Array


class Reshape:
    """Variable sizes carry over in order: under [-1, 4] -> [2, 2, -1], a tensor of [3, 4] becomes [2, 2, 3]."""

    def __init__(self, name: str, source: Sequence[int], target: Sequence[int], batch: Shape) -> None:
        self._name = name
        self._source = (*batch, *source)
        self._target = (*batch, *target)

    def __call__(self, array: Array) -> Array:
        variable = iter([size for size, dim in zip(array.shape, self._source, strict=False) if dim == VARIABLE])
        try:
            return array.reshape([next(variable, VARIABLE) if dim == VARIABLE else dim for dim in self._target])
        except ValueError:
            raise ServerError(
                ErrorStatus.INTERNAL,
                f"tensor '{self._name}' has shape {format_shape(array.shape)}, which can't be reshaped to "
                f"{format_shape(self._target)}; the config expects {format_shape(self._source)}",
            ) from None


def input_reshapes(config: ModelConfig) -> dict[str, Reshape]:
    reshaped = (each for each in config.input if each.HasField("reshape"))
    return {each.name: Reshape(each.name, each.dims, each.reshape.shape, batch_axis(config)) for each in reshaped}


def output_reshapes(config: ModelConfig) -> dict[str, Reshape]:
    reshaped = (each for each in config.output if each.HasField("reshape"))
    return {each.name: Reshape(each.name, each.reshape.shape, each.dims, batch_axis(config)) for each in reshaped}

"""What the backends' auto-complete has in common: filling a config's blanks from the model's file."""

from collections.abc import Iterable

from repotool.config import ModelConfig
from repotool.config.schema import ConfigTensor, config_datatype
from repotool.formats.signature import ModelTensor
from repotool.tensors.spec import VARIABLE


def lacks_tensors(config: ModelConfig) -> bool:
    return not ((config.input or config.batch_input) and config.output)


def add_batcher(config: ModelConfig, largest: int) -> None:
    if largest > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()


def fill_lists(config: ModelConfig, inputs: Iterable[ModelTensor], outputs: Iterable[ModelTensor]) -> None:
    """An empty list is filled; a partial one is never extended."""
    sides = ((config.input, () if config.batch_input else inputs), (config.output, outputs))
    for entries, tensors in sides:
        for tensor in () if entries else tensors:
            if tensor.datatype and tensor.name:
                fill_tensor(entries.add(name=tensor.name), tensor, config.max_batch_size > 0)


def fill_tensor(entry: ConfigTensor, tensor: ModelTensor, batched: bool) -> None:
    if not entry.data_type and tensor.datatype:
        entry.data_type = config_datatype(tensor.datatype)
    if not entry.dims:
        dims = (VARIABLE,) if tensor.shape is None else tensor.shape[batched:]
        entry.dims.extend(dims or [1])
        if batched and not dims:
            entry.reshape.SetInParent()

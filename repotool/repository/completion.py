"""Triton's auto-complete: the backend from the folder's content, then tensors and batching from the model's file."""

from collections.abc import Iterable
from pathlib import Path

from repotool.config import ModelConfig, copy_config
from repotool.config.schema import Message, model_dims
from repotool.formats.signature import ModelTensor, Signature
from repotool.tensors.spec import VARIABLE
from repotool.validate.backends import KINDS, PLATFORM_BACKENDS, Kind, kind_of
from repotool.validate.folders import Listing, list_folder
from repotool.validate.rules.onnx import can_batch, is_completed
from repotool.validate.rules.signatures import find_tensor
from repotool.validate.rules.tensorrt import largest_batch


def with_backend(written: ModelConfig, folder: Path, listing: Listing) -> ModelConfig:
    """A copy with the name, backend, platform and file name that Triton infers."""
    config = copy_config(written)
    config.name = config.name or folder.name
    is_blank = not (config.platform or config.default_model_filename)
    looks = is_blank and config.backend in ("", "tensorflow") and listing.folders
    # Triton looks only in the first subfolder, be it a version or not.
    content = list_folder(folder / listing.folders[0]) if looks else Listing()
    found = next((kind for kind in KINDS if _suggests(kind, config, content)), None)
    if found:
        is_tensorflow = found.backend == "tensorflow"
        config.backend = config.backend or found.backend
        if (is_tensorflow or found.filename in content) and not config.platform:
            config.platform = found.platform
        if is_tensorflow:
            config.default_model_filename = config.default_model_filename or found.filename
            return config
    if config.backend != "tensorflow" and (kind := kind_of(config)):
        config.platform = config.platform or kind.platform
        config.default_model_filename = config.default_model_filename or kind.filename
    elif is_blank and not config.backend and "." in folder.name:
        config.backend = folder.name.partition(".")[2]
        config.default_model_filename = f"model.{config.backend}"
    return config


def _suggests(kind: Kind, config: ModelConfig, content: Listing) -> bool:
    is_tensorflow = kind.backend == "tensorflow"
    if is_tensorflow and config.platform:
        return bool(config.platform == kind.platform)
    if config.backend and not (is_tensorflow and config.backend == kind.backend):
        return False
    if PLATFORM_BACKENDS.get(config.platform) == kind.backend or config.default_model_filename == kind.filename:
        return True
    if kind.filename == "model.savedmodel":
        return kind.filename in content.folders
    return kind.filename in (content if kind.backend in ("onnxruntime", "openvino", "python") else content.files)


def depends_on_file(config: ModelConfig) -> bool:
    """Whether the backend adds to this config from the model's file, in ways that matter to a verdict."""
    if config.backend == "tensorrt":
        tensors = (*config.input, *config.output)
        return is_completed(config) or not config.max_batch_size or not all(t.dims and t.data_type for t in tensors)
    if config.backend == "tensorflow":
        return True
    return config.backend in ("onnxruntime", "openvino") and is_completed(config)


def completed(config: ModelConfig, signature: Signature, default_max_batch_size: int) -> ModelConfig:
    config = copy_config(config)
    if config.backend == "onnxruntime" and is_completed(config):
        if can_batch(signature):
            config.max_batch_size = config.max_batch_size or default_max_batch_size
            _add_batcher(config, config.max_batch_size)
        _fill_lists(config, signature)
    elif config.backend == "tensorrt":
        _complete_plan(config, signature)
    elif config.backend == "openvino":
        _fill_lists(config, signature)
    return config


def _complete_plan(config: ModelConfig, signature: Signature) -> None:
    tensors = (*signature.inputs, *signature.outputs)
    pairs = [(entry, find_tensor(entry.name, tensors)) for entry in (*config.input, *config.output)]
    # Dims that leave out an axis ask for batching; whole shapes rule it out.
    ranks = [
        len(actual.shape or ()) - len(model_dims(entry)) for entry, actual in pairs if actual and model_dims(entry)
    ]
    wants_batching = not ranks or 1 in ranks or any(entry.allow_ragged_batch for entry in config.input)
    largest = largest_batch(config, signature) if wants_batching else 0
    config.max_batch_size = config.max_batch_size or largest
    _add_batcher(config, largest)
    for entry, actual in pairs:
        if actual:
            _fill_tensor(entry, actual, config.max_batch_size > 0)
    _fill_lists(config, signature)


def _add_batcher(config: ModelConfig, largest: int) -> None:
    if largest > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()


def _fill_lists(config: ModelConfig, signature: Signature) -> None:
    """An empty list is filled; a partial one is never extended."""

    def fill(entries: Message, tensors: Iterable[ModelTensor]) -> None:
        for tensor in sorted(tensors, key=lambda tensor: tensor.name) if config.backend == "onnxruntime" else tensors:
            if tensor.datatype and tensor.name:
                _fill_tensor(entries.add(name=tensor.name), tensor, config.max_batch_size > 0)

    if not config.input and not config.batch_input:
        fill(config.input, signature.required_inputs)
    if not config.output:
        fill(config.output, signature.outputs)


def _fill_tensor(entry: Message, tensor: ModelTensor, batched: bool) -> None:
    if not entry.data_type and tensor.datatype:
        entry.data_type = tensor.datatype.config_name
    if not entry.dims:
        dims = (VARIABLE,) if tensor.shape is None else tensor.shape[batched:]
        entry.dims.extend(dims or [1])
        if batched and not dims:
            entry.reshape.SetInParent()

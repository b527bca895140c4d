"""The TensorRT backend."""

import re

from repotool.backends.completion import add_batcher, fill_lists, fill_tensor, lacks_tensors
from repotool.backends.releases import GENERAL_IMAGE
from repotool.backends.spec import BackendSpec, ModelKind
from repotool.config import ModelConfig
from repotool.config.schema import all_tensors, model_dims
from repotool.formats.signature import ModelFormat, Profile, Signature, find_tensor

PLAN = ModelKind("tensorrt", "model.plan", ModelFormat.TENSORRT, "tensorrt_plan")


def is_plan(config: ModelConfig) -> bool:
    """Triton's core allows profiles and shape tensors by the platform, whatever the backend."""
    return config.platform == PLAN.platform


def profile_index(name: str) -> int | None:
    """Triton reads the number at the start of the name."""
    match = re.match(r"\s*\+?([0-9]{1,9})", name)
    return int(match[1]) if match else None


def selected_profiles(config: ModelConfig, signature: Signature) -> list[Profile]:
    named = {profile_index(name) for group in config.instance_group for name in group.profile} or {0}
    return [profile for index, profile in enumerate(signature.profiles) if index in named]


def largest_batch(config: ModelConfig, signature: Signature) -> int:
    """The most rows that a selected profile takes in every input."""
    flat = {tensor.name for tensor in config.input if tensor.allow_ragged_batch or tensor.is_shape_tensor}
    flat -= {tensor.name for tensor in signature.inputs if len(tensor.shape or ()) > 1}
    limits = [
        min(
            (sizes.maximum[0] if sizes.maximum else 0 for name, sizes in profile.items() if name not in flat), default=0
        )
        for profile in selected_profiles(config, signature)
    ]
    return max(limits, default=0)


def _depends_on_file(config: ModelConfig) -> bool:
    are_whole = all(tensor.dims and tensor.data_type for tensor in all_tensors(config))
    return lacks_tensors(config) or not config.max_batch_size or not are_whole


def _complete(config: ModelConfig, signature: Signature, default_max_batch_size: int) -> None:
    tensors = (*signature.inputs, *signature.outputs)
    pairs = [(entry, actual) for entry in all_tensors(config) if (actual := find_tensor(entry.name, tensors))]
    # Dims that leave out an axis ask for batching; whole shapes rule it out.
    ranks = [len(actual.shape or ()) - len(model_dims(entry)) for entry, actual in pairs if model_dims(entry)]
    wants_batching = not ranks or 1 in ranks or any(entry.allow_ragged_batch for entry in config.input)
    largest = largest_batch(config, signature) if wants_batching else 0
    config.max_batch_size = config.max_batch_size or largest
    add_batcher(config, largest)
    for entry, actual in pairs:
        fill_tensor(entry, actual, config.max_batch_size > 0)
    fill_lists(config, signature.required_inputs, signature.outputs)


SPEC = BackendSpec(
    "tensorrt",
    "TensorRT",
    aliases=("trt",),
    kinds=(PLAN,),
    is_inferred=True,
    is_checked=True,
    needs_exact_inputs=True,
    complete=_complete,
    depends_on_file=_depends_on_file,
    fills_only_blanks=True,
    always_adds_batcher=True,
    file_fixes_max_batch=True,
    instance_kinds=("KIND_GPU",),
    needs_gpu=True,
    images=(GENERAL_IMAGE,),
)

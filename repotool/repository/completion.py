"""What Triton's core completes: the backend from the folder's content, and the instance groups from the machine."""

from collections.abc import Sequence
from pathlib import Path

from repotool.backends import INFERRED_KINDS, PLATFORM_BACKENDS, backend_spec
from repotool.backends.spec import ModelKind
from repotool.config import ModelConfig, copy_config
from repotool.repository.folders import Listing, list_folder


def with_backend(written: ModelConfig, folder: Path, listing: Listing) -> ModelConfig:
    """A copy with the name, backend, platform and file name that Triton infers."""
    config = copy_config(written)
    config.name = config.name or folder.name
    is_blank = not (config.platform or config.default_model_filename)
    looks = is_blank and (not config.backend or backend_spec(config.backend).needs_platform) and listing.folders
    # Triton looks only in the first subfolder, be it a version or not.
    content = list_folder(folder / listing.folders[0]) if looks else Listing()
    found = next((kind for kind in INFERRED_KINDS if _suggests(kind, config, content)), None)
    if found:
        needs_platform = backend_spec(found.backend).needs_platform
        config.backend = config.backend or found.backend
        if (needs_platform or found.filename in content) and not config.platform:
            config.platform = found.platform
        if needs_platform:
            config.default_model_filename = config.default_model_filename or found.filename
            return config
    spec = backend_spec(config.backend)
    if spec.is_inferred and not spec.needs_platform and (kind := spec.kind_of(config)):
        config.platform = config.platform or kind.platform
        config.default_model_filename = config.default_model_filename or kind.filename
    elif is_blank and not config.backend and "." in folder.name:
        config.backend = folder.name.partition(".")[2]
        config.default_model_filename = f"model.{config.backend}"
    return config


def _suggests(kind: ModelKind, config: ModelConfig, content: Listing) -> bool:
    needs_platform = backend_spec(kind.backend).needs_platform
    if needs_platform and config.platform:
        return config.platform == kind.platform
    if config.backend and not (needs_platform and config.backend == kind.backend):
        return False
    if PLATFORM_BACKENDS.get(config.platform) == kind.backend or config.default_model_filename == kind.filename:
        return True
    names = {"file": content.files, "folder": content.folders, "either": content.files + content.folders}
    return kind.filename in names[kind.stored_as]


def with_instance_groups(config: ModelConfig, gpus: Sequence[int]) -> ModelConfig:
    """A copy in which each group has the name, kind, count and GPUs that Triton gives it on a machine with `gpus`."""
    config = copy_config(config)
    if config.HasField("ensemble_scheduling"):
        return config
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == group.KIND_AUTO:
            group.kind = group.KIND_GPU if gpus and set(group.gpus) <= set(gpus) else group.KIND_CPU
        if group.count < 1:
            group.count = backend_spec(config.backend).default_cpu_instances if group.kind == group.KIND_CPU else 1
        if group.kind == group.KIND_GPU and not group.gpus:
            group.gpus.extend(gpus)
    return config

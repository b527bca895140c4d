"""A Hugging Face model, by name or folder: its config and the headers of its weights. No weight is ever read."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from repotool.errors import RepotoolError
from repotool.llm.architecture import Architecture

CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_MOST_JSON_BYTES = 100 << 20  # The limit that safetensors itself puts on a header.
# Other copies of the same weights, or additions to them.
_NOT_THE_MODEL = ("consolidated", "adapter_model")


@dataclass(frozen=True)
class StoredTensor:
    dtype: str  # As safetensors names it: BF16, F8_E4M3, I32.
    shape: tuple[int, ...]
    size_bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    location: str  # A folder's absolute path, or a name on the Hub.
    config: Mapping[str, Any]
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.location).is_absolute()

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture(self.config)

    @cached_property
    def quantization(self) -> Mapping[str, Any]:
        """The config's `quantization_config`; empty where the weights are plain."""
        found = self.config.get("quantization_config")
        beside = Path(self.location, "hf_quant_config.json")
        if not found and self.is_local and beside.is_file():
            found = {"quant_method": "modelopt", **read_json(beside).get("quantization", {})}
        return found if isinstance(found, dict) else {}

    def read_tensors(self) -> dict[str, StoredTensor]:
        """Empty where the weights are not in safetensors."""
        return _folder_tensors(Path(self.location)) if self.is_local else _hub_tensors(self.location, self.revision)


def is_hub_name(text: str) -> bool:
    return bool(_HUB_NAME.fullmatch(text))


def open_checkpoint(location: str, revision: str | None = None) -> Checkpoint:
    folder = Path(location).expanduser()
    if (folder / CONFIG).is_file():
        return Checkpoint(str(folder.resolve()), read_json(folder / CONFIG))
    if folder.exists() or not is_hub_name(location):
        fault = f"holds no {CONFIG}" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
        raise RepotoolError(f"{location} {fault}.", "Give a Hugging Face model's folder, or its name, as OWNER/MODEL.")
    import huggingface_hub

    with asking_hub(location):
        file = huggingface_hub.hf_hub_download(location, CONFIG, revision=revision)
    return Checkpoint(location, read_json(Path(file)), revision)


def read_json(path: Path) -> dict[str, Any]:
    help = "Download or export the model again."
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise RepotoolError(f"{path} is larger than 100 MiB.", help)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RepotoolError(f"{path} is not JSON: {error}.", help) from error
    if not isinstance(content, dict):
        raise RepotoolError(f"{path} holds no JSON object.", help)
    return content


def read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise RepotoolError(f"{path} is a Git LFS pointer, and not the weights.", "Run `git lfs pull`.")
        size = int.from_bytes(start, "little")
        try:
            entries = json.loads(file.read(size if size <= _MOST_JSON_BYTES else 0))
            return {
                name: _stored(entry["dtype"], entry["shape"], entry["data_offsets"])
                for name, entry in entries.items()
                if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise RepotoolError(f"{path} has no safetensors header.", "Download the file again.") from error


def _stored(dtype: str, shape: list[int], offsets: tuple[int, int]) -> StoredTensor:
    start, end = offsets
    return StoredTensor(str(dtype), tuple(map(int, shape)), int(end) - int(start))


def _folder_tensors(folder: Path) -> dict[str, StoredTensor]:
    if (folder / _WEIGHTS).exists():
        files = [folder / _WEIGHTS]
    elif (folder / _INDEX).exists():
        shards = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise RepotoolError(f"{folder / _INDEX} has no weight_map.", "Download the file again.")
        files = [folder / name for name in sorted(set(map(str, shards.values())))]
    else:
        files = [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith(_NOT_THE_MODEL)]
    if absent := [file.name for file in files if not file.is_file()]:
        raise RepotoolError(f"{folder} lacks {absent[0]}, a part of its weights.", "Download the model again.")
    return {name: tensor for file in files for name, tensor in read_header(file).items()}


def _hub_tensors(name: str, revision: str | None) -> dict[str, StoredTensor]:
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, _WEIGHTS, revision=revision), str):
        return read_header(Path(cached))
    with asking_hub(name):
        try:
            files = huggingface_hub.HfApi().get_safetensors_metadata(name, revision=revision).files_metadata
        except huggingface_hub.errors.NotASafetensorsRepoError:
            return {}
    return {
        key: _stored(tensor.dtype, tensor.shape, tensor.data_offsets)
        for file in files.values()
        for key, tensor in file.tensors.items()
    }


@contextmanager
def asking_hub(name: str) -> Iterator[None]:
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    try:
        yield
    except Exception as error:  # The library lets its HTTP client's own errors through, and changes that client.
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)[:200]
        raise RepotoolError(
            f"{name} is no folder here, and could not be read from the Hugging Face Hub: {reason}",
            "Check the name. A gated or private model needs HF_TOKEN; without a network, give a folder.",
        ) from error

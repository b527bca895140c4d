"""Finding a checkpoint's files, on the Hub or in a folder. None of its code is fetched."""

import re
from dataclasses import dataclass
from pathlib import Path

from repotool.errors import RepotoolError
from repotool.llm.checkpoint import CONFIG, asking_hub, is_hub_name

_MARK = re.compile(rb'"(model_type|architectures|pretrained_cfg)"')  # A repository may hold a config.json too.
_SMALL_FILES = ["*.json"]
_VOCABULARIES = ["*.txt", "*.model", "*.codes"]
_SAFE_WEIGHTS = ["model*.safetensors", "[0-9]_*/*.safetensors", "[0-9]_*/*.bin"]  # The last two: layers after pooling.
_PICKLED_WEIGHTS = ["pytorch_model*.bin"]  # The libraries read only their tensors.
_MODEL_FILE_ENDINGS = {".onnx", ".pt", ".pt2", ".pth", ".plan", ".engine", ".xml", ".json", ".ubj", ".txt", ".py"}


@dataclass(frozen=True)
class Snapshot:
    source: str  # As the user named it.
    folder: Path
    revision: str | None  # The commit. None for a folder.


def names_checkpoint(path: Path) -> bool:
    """A mistyped path must get the message for one, and must not be sent to the Hub."""
    if path.exists():
        is_tritons = (path / "config.pbtxt").exists() or (path / "model.onnx").exists()
        return not is_tritons and (path / CONFIG).is_file() and bool(_MARK.search((path / CONFIG).read_bytes()))
    is_name = len(path.parts) == 2 and is_hub_name(path.as_posix())
    return is_name and path.suffix.lower() not in _MODEL_FILE_ENDINGS and not path.parent.is_dir()


def open_snapshot(path: Path, revision: str | None) -> Snapshot:
    """Without the weights."""
    if not path.exists():
        folder = _download(path.as_posix(), revision, _SMALL_FILES)
        if not (folder / CONFIG).is_file():
            help = "For a model file in it, use `hf download`, and give that file to `repotool init`."
            raise RepotoolError(f"{path} on the Hugging Face Hub has no {CONFIG}.", help)
        return Snapshot(path.as_posix(), folder, folder.name)
    if revision:
        raise RepotoolError(f"{path} is a folder, which has no revisions.", "Leave --revision out.")
    return Snapshot(str(path), path, None)


def fetch_weights(snapshot: Snapshot) -> None:
    for weights in (_SAFE_WEIGHTS, _PICKLED_WEIGHTS):
        if snapshot.revision:
            _download(snapshot.source, snapshot.revision, [*_VOCABULARIES, *weights])
        if any(snapshot.folder.glob(weights[0])):
            return
    raise RepotoolError(
        f"{snapshot.source} has neither model.safetensors nor pytorch_model.bin.",
        "Save it with save_pretrained. If it comes as ONNX, give that file to `repotool init`.",
    )


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    import huggingface_hub

    with asking_hub(name):
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))

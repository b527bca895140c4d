"""Drafting the configs that a repository lacks, for model files that are already in their places."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from repotool.authoring.configs import KIND_BY_FORMAT
from repotool.authoring.drafting import Draft, draft_from_signature, read_model, require_compiled
from repotool.authoring.hints import Hints
from repotool.authoring.versions import version_numbers
from repotool.errors import RepotoolError
from repotool.formats.tensorflow import SAVED_MODEL_FILE
from repotool.repository import model_folders
from repotool.repository.model import CONFIG_FILE
from repotool.spelling import near_miss

_MODEL_SUFFIXES = (".onnx", ".plan", ".engine", ".pt", ".pth", ".pt2", ".xml", ".ubj", ".savedmodel", ".graphdef")
_LESS_TELLING_SUFFIXES = (".py", ".json", ".txt", ".model")
_NEARLY_THE_SAME = 0.85


def is_model_in_folder_form(folder: Path) -> bool:
    """An ONNX model with its external data, or a SavedModel: a folder, yet one model file to Triton."""
    return (folder.suffix == ".onnx" and (folder / "model.onnx").exists()) or (folder / SAVED_MODEL_FILE).exists()


def visible_models(path: Path) -> list[Path]:
    """Triton takes hidden folders for models too. `validate` reports those, and they need no config."""
    if folders := [folder for folder in model_folders(path) if not folder.name.startswith(".")]:
        return folders
    loose = next((entry for entry in sorted(path.iterdir()) if entry.suffix in _MODEL_SUFFIXES), "MODEL_FILE")
    raise RepotoolError(f"{path} holds no model folders.", f"To add a model: `repotool init {loose} --repo DIR`.")


def draft_missing_config(folder: Path, hints: Hints, *, one_of_many: bool) -> Draft:
    """The config for the newest version, which is the one that Triton serves by default."""
    names = [entry.name for entry in folder.iterdir() if entry.suffix not in (".json", ".yaml", ".py")]
    if miss := near_miss(CONFIG_FILE, names, _NEARLY_THE_SAME):
        raise RepotoolError(f"{folder / miss} looks like a misnamed config.", f"Rename it {CONFIG_FILE}, or remove it.")
    file = _model_file(folder)
    signature = read_model(file)
    require_compiled(signature)
    try:
        return draft_from_signature(signature, folder.name, hints, file.name)
    except RepotoolError:
        if not one_of_many or not hints.max_batch_size:
            raise
        # One size was given for the whole repository, and some models can't take it.
        return draft_from_signature(signature, folder.name, replace(hints, max_batch_size=None), file.name)


def _model_file(folder: Path) -> Path:
    versions = version_numbers(folder)
    if not versions:
        raise RepotoolError(
            f"{folder} has no version folder.",
            f"Put the model file in {folder / '1'}. If this is no model, move it out: Triton takes it for one.",
        )
    version = folder / str(versions[-1])
    candidates = next(filter(None, _candidates(sorted(version.iterdir()))), [])
    if not candidates:
        raise RepotoolError(
            f"{version} holds no model file.",
            "Put one there. For an ensemble: `repotool init --scaffold ensemble --name NAME --step A --step B`.",
        )
    if candidates[1:]:
        names = " and ".join(entry.name for entry in candidates)
        raise RepotoolError(f"{version} holds {names}, and one of them must be the model.", "Move the others away.")
    return candidates[0]


def _candidates(entries: list[Path]) -> Iterator[list[Path]]:
    """From the surest guess to the least. A `model.py` beside other model files is there to load them."""
    usual_names = {kind.filename for kind in KIND_BY_FORMAT.values()}
    yield [entry for entry in entries if entry.name == "model.py"]
    yield [entry for entry in entries if entry.name in usual_names]
    yield [entry for entry in entries if entry.suffix in _MODEL_SUFFIXES]
    yield [entry for entry in entries if entry.suffix in _LESS_TELLING_SUFFIXES]

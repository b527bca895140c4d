"""From a path that the user gave to the folders of its models."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from repotool.config import read_config_text
from repotool.config.document import parse_document
from repotool.errors import RepotoolError
from repotool.repository.folders import Listing, exists, list_folder
from repotool.repository.model import CONFIG_FILE
from repotool.settings import SETTINGS_FILE

EXPECTED_TREE = "Triton expects:\n  REPOSITORY/\n    MODEL/\n      config.pbtxt\n      1/\n        model.onnx"


def locate(path: Path) -> tuple[Path, str | None]:
    """The repository that `path` is or lies in, and the model's name if `path` is one model's folder or config."""
    if path.name == CONFIG_FILE and path.is_file():
        path = path.parent
    elif not path.is_dir():
        if path.is_file():
            raise RepotoolError(
                f"{path} is a file, not a repository.", f"Lay one out: `repotool init {path} --repo models`."
            )
        fault = "is a link that leads nowhere, or in a circle" if path.is_symlink() else "does not exist"
        raise RepotoolError(f"{path} {fault}.", "Give a model repository, or one model's folder.")
    listing = list_folder(path)
    if listing.failure:
        raise RepotoolError(f"{path} can't be read: {listing.failure}.")
    if not _is_model_folder(path, listing):
        return path, None
    if path.name in ("", ".."):
        # Not `resolve`: a linked model is known by its link's name.
        return path / "..", Path(os.path.normpath(path.absolute())).name
    return path.parent, path.name


def model_folders(path: Path) -> list[Path]:
    """Every folder that Triton would take for a model, or the one that `path` is."""
    root, name = locate(path)
    return [root / name] if name else [root / name for name in list_folder(root).folders]


def model_folder_of(file: Path) -> Path | None:
    """The model that a file really lies in, past any links."""
    parents = Path(os.path.realpath(file)).parents
    return next((each for each in parents if exists(each / CONFIG_FILE) and _has_versions(list_folder(each))), None)


def refuse_repository_file(path: Path | None) -> None:
    """Naming a file for a report or a log is consent to replace it, unless models are made of it."""
    if path is None or not path.is_file():
        return
    real, model = path.resolve(), model_folder_of(path)
    if real.name == SETTINGS_FILE or (model and _is_part_of(real, model)):
        raise RepotoolError(f"{path} is part of a repository, and would be overwritten.", "Name another file.")


def _is_part_of(file: Path, model: Path) -> bool:
    is_named = f'"{file.name}"'.encode() in (model / CONFIG_FILE).read_bytes()  # As labels are.
    is_golden = file in (model / "golden.json", model / "golden.npz")
    return is_named or is_golden or file.suffix == ".pbtxt" or file.relative_to(model).parts[0].isdecimal()


def shared_configs(root: Path, texts: Mapping[Path, str]) -> dict[Path, Path]:
    """Of these new texts for configs, those that a link would also give to a model that has not asked for them."""
    if not texts:
        return {}
    users = defaultdict(list)
    for name in list_folder(root).folders:
        for config in (root / name / CONFIG_FILE, *(root / name / "configs").glob("*.pbtxt")):
            users[os.path.realpath(config)].append(config)
    shared = {}
    for path, text in texts.items():
        others = [other for other in users[os.path.realpath(path)] if texts.get(other) != text]
        # A model elsewhere, under another name, would be broken by taking this one's.
        home = model_folder_of(path)
        if home and _names(read_config_text(path), home) and not _names(text, home):
            others.append(home / CONFIG_FILE)
        if others:
            shared[path] = others[0]
    return shared


def _names(text: str, folder: Path) -> bool:
    return parse_document(text).config.name == folder.name


def _is_model_folder(path: Path, listing: Listing) -> bool:
    has_config, has_versions = CONFIG_FILE in listing.files, _has_versions(listing)
    if has_config == has_versions:
        return has_config
    for name in listing.folders:  # With one sign alone, it is a repository if it holds a model.
        inner = list_folder(path / name)
        if not name.startswith(".") and (_has_versions(inner) or (CONFIG_FILE in inner.files and not name.isdecimal())):
            return False
    return True


def _has_versions(listing: Listing) -> bool:
    return any(name.isdecimal() for name in listing.folders)

"""Adding a version to a model whose config is already written."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from repotool.authoring.drafting import version_files
from repotool.authoring.layout import holds, link_contents
from repotool.config import ModelConfig, copy_config, normalized, parse_config, read_config_text
from repotool.errors import RepotoolError
from repotool.formats.signature import Signature
from repotool.repository import LoadOptions
from repotool.repository.folders import served_numbers
from repotool.repository.model import CONFIG_FILE
from repotool.validate import load_model


def version_numbers(folder: Path) -> list[int]:
    names = [entry.name for entry in folder.iterdir() if entry.is_dir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if name.isascii() and name.isdecimal() and name == str(int(name)))


def next_version(folder: Path, files: Mapping[str, Path | str]) -> int:
    """One past the newest; or the newest itself if it holds these files, so that a rerun adds nothing."""
    newest = max(version_numbers(folder), default=0)
    is_there = all(holds(folder / str(newest) / place, source) for place, source in files.items())
    return newest if is_there else newest + 1


def written_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG_FILE
    return parse_config(read_config_text(path), str(path))


def files_for_config(signature: Signature, config: ModelConfig) -> dict[str, Path]:
    """The files of a version, under the name that this config looks for."""
    filename = config.default_model_filename
    if Path(filename).name != filename:
        raise RepotoolError(f"default_model_filename {filename!r} is not a plain name.", "Copy the file by hand.")
    return version_files(signature, filename)


def require_fit(folder: Path, config: ModelConfig, files: Mapping[str, Path], source: Path) -> None:
    """Refuse a version that Triton would not load with this config: it would take the whole model down."""
    trial = copy_config(config)
    trial.ClearField("version_policy")
    with tempfile.TemporaryDirectory() as scratch:
        stand_in = Path(scratch) / folder.name
        link_contents({stand_in / entry.name: entry for entry in folder.iterdir() if not entry.name[0].isdecimal()})
        link_contents({stand_in / "1" / place: file for place, file in files.items()})
        errors = load_model(stand_in, LoadOptions(), trial).errors
    if errors:
        faults = "".join(f"\n  {error.message}" for error in errors)
        raise RepotoolError(
            f"{source} does not fit {folder / CONFIG_FILE}, so Triton would not load it. Nothing was changed.{faults}",
            "Give --name to make it a model of its own, or --force to add it all the same.",
        )


def policy_note(config: ModelConfig, folder: Path, version: int) -> str:
    served = served_numbers(normalized(config), sorted({*version_numbers(folder), version}))
    return "" if version in served else f"The model's version_policy does not select version {version}."

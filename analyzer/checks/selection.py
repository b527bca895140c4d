"""Which of a repository's models a command is about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from analyzer.subject import with_callees
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.repository.discovery import EXPECTED_TREE, locate, model_folders
from repotool.repository.model import CONFIG_FILE
from repotool.validate import load_repository
from repotool.validate.review import Scope, with_settings
from repotool.validate.rules.layout import STRAY_FOLDER

GOLDEN_FILE = "golden.json"


@dataclass(frozen=True)
class Selection:
    """`entries` are the models that were named or, where none was, those that no other model calls."""

    root: Path
    models: Sequence[Model]
    entries: frozenset[str]
    needs: Mapping[str, Sequence[Model]]  # For each of `models`: itself, then all that it calls.
    is_whole: bool  # No model was named.
    excluded: Sequence[str]  # The models that the settings leave out.

    @property
    def everything(self) -> list[Model]:
        return list({each.name: each for needed in self.needs.values() for each in needed}.values())

    @cached_property
    def members(self) -> frozenset[str]:
        """The models that an ensemble runs for every request."""
        return frozenset(name for model in self.everything for name in model.member_names)


def _is_stray(model: Model) -> bool:
    """A folder with goldens was a model, whatever it has lost since."""
    return any(each.code == STRAY_FOLDER.code for each in model.errors) and not (model.folder / GOLDEN_FILE).exists()


def select_models(path: Path, names: Sequence[str]) -> Selection:
    """Folders that the settings exclude from `validate` are left out here too."""
    scope = with_settings(Scope(path, only=tuple(dict.fromkeys(names)) or None))
    repository = load_repository(path, scope.options, scope.only)
    models = [model for model in repository.models.values() if not _is_stray(model)]
    if not models:
        raise RepotoolError(f"{path} holds no models, so there is nothing to check.", EXPECTED_TREE)
    needs = {model.name: with_callees([model], repository) for model in models}
    called = {callee.name for needed in needs.values() for callee in needed[1:]}
    entries = needs.keys() if names else (needs.keys() - called) or needs.keys()
    is_whole = not names and locate(path)[1] is None
    others = [folder for folder in model_folders(path) if folder.name not in repository.models] if is_whole else []
    excluded = [folder.name for folder in others if (folder / CONFIG_FILE).exists() or (folder / GOLDEN_FILE).exists()]
    return Selection(repository.root, models, frozenset(entries), needs, is_whole, excluded)

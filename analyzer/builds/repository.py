"""A build as the next version of its model: in a scratch repository, or in the user's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from analyzer.builds.making import Made
from analyzer.subject import Subject, open_subject
from analyzer.targets.links import link_repository
from repotool.authoring.layout import link_contents
from repotool.authoring.versions import version_numbers
from repotool.config import copy_config, normalized, rewrite_config
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.repository.model import CONFIG_FILE
from repotool.validate import load_repository


def next_version(model: Model) -> int:
    return max(version_numbers(model.folder)) + 1


def require_newest_only(model: Model) -> None:
    """An older version may not fit a build's config, and Triton would then refuse the whole model."""
    everything = load_repository(model.folder.absolute().parent).models.values()
    steps = (step for each in everything for step in each.config.ensemble_scheduling.step)
    is_pinned = any(step.model_name == model.name and step.model_version >= 0 for step in steps)
    if is_pinned or normalized(model.written).version_policy.latest.num_versions != 1:
        raise RepotoolError(
            f"A build becomes the next version of {model.name!r}, which does not serve just its newest.",
            "Remove its version_policy, and give each ensemble's step model_version: -1.",
        )


def subject_with(made: Made, subject: Subject, model: Model, repository: Path) -> Subject:
    """Raises RepotoolError where Triton would not load it."""
    link_repository(subject.models, repository)
    changed = (each for each in subject.models if each.name in made.configs)
    link_contents(
        {repository / each.name / CONFIG_FILE: rewrite_config(each.text, made.configs[each.name]) for each in changed}
    )
    link_contents({repository / model.name / place: file for place, file in version_contents(made, model).items()})
    return replace(open_subject(repository, [subject.entries[0].name], repository), repository=subject.repository)


def version_contents(made: Made, model: Model) -> dict[str, Path]:
    """By their place in the model's folder."""
    return {f"{next_version(model)}/{place}": file for place, file in made.files.items()}


def way_back(model: Model, changed: list[Model]) -> tuple[str, Mapping[Path, str]]:
    """A name for Triton's --model-config-name, and the configs under that name which serve the original again."""
    name, config = f"version-{model.versions[-1].number}", copy_config(model.written)
    config.version_policy.specific.versions[:] = [model.versions[-1].number]
    texts = {each.folder: each.text for each in changed} | {model.folder: rewrite_config(model.text, config)}
    return name, {folder / "configs" / f"{name}.pbtxt": text for folder, text in texts.items()}

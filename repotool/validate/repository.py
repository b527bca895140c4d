"""A repository: its models, and its ensembles checked against their members."""

from collections.abc import Collection
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from repotool.errors import RepotoolError
from repotool.repository.diagnostics import Diagnostic, Related
from repotool.repository.discovery import EXPECTED_TREE, locate
from repotool.repository.folders import list_folder
from repotool.repository.model import LoadOptions, Model
from repotool.spelling import did_you_mean
from repotool.validate.loader import check_ensemble, load_model
from repotool.validate.rules.ensemble_graph import ENSEMBLE_CYCLE, read_steps
from repotool.validate.rules.ensemble_members import is_decoupled
from repotool.validate.rules.layout import STRAY_FOLDER


@dataclass
class Repository:
    root: Path
    models: dict[str, Model] = field(default_factory=dict)  # Those that were asked for.
    dependencies: dict[str, Model] = field(default_factory=dict)  # The other members of their ensembles.

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [each for model in (self.models | self.dependencies).values() for each in model.diagnostics]

    def choose(self, name: str | None) -> Model:
        """The model that `--model` names. It may be left out where all others are members of one."""
        candidates = {
            key: model for key, model in self.models.items() if all(e.code != STRAY_FOLDER.code for e in model.errors)
        }
        if not candidates:
            raise RepotoolError(f"{self.root} holds no models.", EXPECTED_TREE)
        if name is not None:
            if name not in (everything := self.models | self.dependencies):
                raise RepotoolError(f"{self.root} has no model '{name}'.", did_you_mean(name, candidates))
            return everything[name]
        members = {member for model in candidates.values() for member in model.member_names}
        candidates = {key: model for key, model in candidates.items() if key not in members} or candidates
        if len(candidates) > 1:
            listed = ", ".join(list(candidates)[:12]) + (" and others" if len(candidates) > 12 else "")
            raise RepotoolError(
                f"{self.root} holds {len(candidates)} models: {listed}.", "Choose one with --model NAME."
            )
        return next(iter(candidates.values()))

    def members(self, model: Model) -> list[Model]:
        """The models that an ensemble runs, those of its inner ensembles included."""
        everything, found, pending = self.models | self.dependencies, {}, model.member_names
        while pending:
            name = pending.pop(0)
            if name in everything and name not in found and name != model.name:
                found[name] = everything[name]
                pending += found[name].member_names
        return list(found.values())


def load_repository(path: Path, options: LoadOptions | None = None, only: Collection[str] | None = None) -> Repository:
    """`path` is a repository or one model's folder. Raises RepotoolError only if it is neither."""
    root, lone = locate(path)
    listing = list_folder(root)
    names = sorted(listing.folders + listing.broken)
    present = set(names)
    if unknown := [name for name in only or () if name not in present]:
        raise RepotoolError(f"{root} has no model '{unknown[0]}'.", did_you_mean(unknown[0], names))
    wanted = list(only) if only is not None else [lone] if lone else names
    repository = Repository(root, {name: load_model(root / name, options) for name in wanted})
    pending = [name for model in repository.models.values() for name in model.member_names]
    while pending:
        name = pending.pop()
        if name in present and name not in repository.models and name not in repository.dependencies:
            repository.dependencies[name] = load_model(root / name, options)
            pending += repository.dependencies[name].member_names
    _check_ensembles(repository.models | repository.dependencies, names)
    return repository


def _check_ensembles(models: dict[str, Model], names: list[str]) -> None:
    """Inner ensembles come first, since a decoupled member makes its ensemble decoupled."""
    ensembles = {name: model for name, model in models.items() if model.is_ensemble}
    graph = {name: [each for each in model.member_names if each in ensembles] for name, model in ensembles.items()}
    for name in _innermost_first(graph, ensembles):
        model = ensembles[name]
        model.diagnostics += check_ensemble(model, models, names)
        model.diagnostics.sort(key=lambda each: (str(each.file), each.line or 0))
        model.config.model_transaction_policy.decoupled = is_decoupled(model, models)


def _innermost_first(graph: dict[str, list[str]], ensembles: dict[str, Model]) -> list[str]:
    """Each circle is reported once, and cut."""
    while True:
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            circle = error.args[1][::-1]
            graph[circle[0]].remove(circle[1])
            outer, inner = (ensembles[name] for name in circle[:2])
            where = next(step.path for step in read_steps(outer) if step.model_name == inner.name)
            message = f"Ensembles contain each other: {' -> '.join(circle)}."
            following = Related(inner.place(("ensemble_scheduling",)), "the next in the circle")
            related = () if inner is outer else (following,)
            outer.diagnostics.append(ENSEMBLE_CYCLE.at(outer, (*where, "model_name"), message, related=related))

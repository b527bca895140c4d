"""The models under experiment: those that get the traffic, and those that they call."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from repotool.authoring.drafting import draft_model
from repotool.authoring.layout import link_model
from repotool.errors import RepotoolError
from repotool.formats.onnx_indices import index_limits
from repotool.formats.signature import ModelFormat
from repotool.repository import Model, model_folders
from repotool.validate import Repository, load_repository


@dataclass(frozen=True)
class Subject:
    """`entries` get the traffic. `models` adds those that they call, each after its caller."""

    entries: Sequence[Model]
    models: Sequence[Model]
    from_file: bool
    repository: Path  # Where the ensembles around the entries are.
    notes: Sequence[str] = ()


def open_subject(path: Path, names: Sequence[str], scratch: Path) -> Subject:
    """`path` is a repository, a model's folder, or a model file, which is given a config under `scratch`."""
    if not path.exists():
        raise RepotoolError(f"{path} does not exist.", "Give a model file, a model's folder, or a repository.")
    from_file = path.is_file()
    notes: Sequence[str] = ()
    if from_file:
        if len(names) > 1:
            raise RepotoolError(f"{path} is one model, and --model names several.", "Give a repository instead.")
        draft = draft_model(path, names[0] if names else None)
        path, notes = link_model(draft, scratch / "drafted"), draft.notes
    repository = load_repository(path)
    entries = [repository.choose(name) for name in dict.fromkeys(names)] or [repository.choose(None)]
    models = with_callees(entries, repository)
    for model in models:
        model.require_loadable()
    return Subject(entries, models, from_file, entries[0].folder.absolute().parent, notes)


def with_callees(entries: Sequence[Model], repository: Repository) -> list[Model]:
    """These models and all that they call, each after its callers."""
    models: dict[str, Model] = {}
    for entry in entries:
        _add_with_callees(entry, repository, models, callers=())
    return list(models.values())


def _add_with_callees(model: Model, repository: Repository, found: dict[str, Model], callers: Sequence[str]) -> None:
    if model.name in callers:
        return
    found.pop(model.name, None)  # Moved to the end, behind this caller too.
    found[model.name] = model
    for callee in [*repository.members(model), *_named_in_code(model, repository)]:
        _add_with_callees(callee, repository, found, [*callers, model.name])


def _named_in_code(model: Model, repository: Repository) -> Iterator[Model]:
    """The models that a BLS model may call: those whose names stand in its code or its parameters."""
    if not model.spec.runs_script:
        return
    texts, calls_models = {parameter.string_value for parameter in model.config.parameters.values()}, False
    for source in (source for version in model.versions for source in version.folder.glob("*.py")):
        with suppress(SyntaxError, ValueError):
            code = source.read_bytes()
            calls_models |= b"InferenceRequest" in code
            constants = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
            texts |= {value for value in constants if isinstance(value, str)}
    for folder in model_folders(model.folder.parent) if calls_models else ():
        if folder.name in texts and folder.name != model.name:
            yield repository.models.get(folder.name) or load_repository(folder).choose(None)


def table_sizes(model: Model, models: Sequence[Model]) -> dict[str, int]:
    """For each of the model's inputs that indexes a table in an ONNX graph, the table's size."""
    signature = model.versions[-1].signature if model.versions else None
    if signature and signature.format is ModelFormat.ONNX:
        return index_limits(signature.path)
    members = {member.name: member for member in models}
    sizes: dict[str, int] = {}
    for step in model.config.ensemble_scheduling.step:
        for name, size in table_sizes(members[step.model_name], models).items():
            if tensor := step.input_map.get(name):
                sizes[tensor] = min(size, sizes.get(tensor, size))
    return sizes

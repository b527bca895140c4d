"""The models under experiment, and the scratch repository of links that stands in for the user's."""

import ast
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from analyzer.search.setting import asks_for_gpu, moved_to_cpu
from repotool.authoring.drafting import draft_model
from repotool.authoring.layout import link_model
from repotool.config import render_config
from repotool.errors import RepotoolError
from repotool.formats.onnx_indices import index_limits
from repotool.repository import Model, Repository, load_repository, model_folders

_HASHED_PARTS = 32
_HASHED_PART_BYTES = 1 << 20


@dataclass(frozen=True)
class Subject:
    """`entries` get the traffic. `models` adds those that they call, each after its caller."""

    entries: Sequence[Model]
    models: Sequence[Model]
    from_file: bool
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
    return Subject(entries, models, from_file, notes)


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
    if model.backend != "python":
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


def link_repository(models: Sequence[Model], repository: Path, on_cpu: bool = False) -> None:
    """A server's logs and caches then land beside the links, and not in the user's model folders."""
    for model in models:
        folder = repository / model.name
        folder.mkdir(parents=True)
        for entry in model.folder.iterdir():
            if on_cpu and entry == model.config_path and asks_for_gpu(model.written):
                # Triton loads an ensemble's members from their files, before any override reaches them.
                (folder / entry.name).write_text(render_config(moved_to_cpu(model.written)))
            else:
                link_entry(entry, folder / entry.name)


def link_entry(source: Path, link: Path) -> None:
    """A folder of Python code is linked file by file, since Triton writes a `__pycache__` beside what it imports."""
    if source.is_dir() and any(source.glob("*.py")):
        link.mkdir()
        for entry in source.iterdir():
            link_entry(entry, link / entry.name)
    elif source.name != "__pycache__":
        link.symlink_to(source.resolve())


def table_sizes(model: Model, models: Sequence[Model]) -> dict[str, int]:
    """For each of the model's inputs that indexes a table in an ONNX graph, the table's size."""
    if model.backend == "onnxruntime":
        return index_limits(model.versions[-1].file) if model.versions[-1].file else {}
    members = {member.name: member for member in models}
    sizes: dict[str, int] = {}
    for step in model.config.ensemble_scheduling.step:
        for name, size in table_sizes(members[step.model_name], models).items():
            if tensor := step.input_map.get(name):
                sizes[tensor] = min(size, sizes.get(tensor, size))
    return sizes


def content_digest(paths: Sequence[Path]) -> str:
    """Of these files and folders, wherever they lie. Large files are sampled, since hashing would eat the budget."""
    digest = hashlib.sha256()
    for root in paths:
        files = sorted(root.rglob("*")) if root.is_dir() else [root]
        for path in (path for path in files if path.is_file() and "__pycache__" not in path.parts):
            size = path.stat().st_size
            digest.update(f"{path.relative_to(root)} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(_HASHED_PART_BYTES, size // _HASHED_PARTS)):
                    file.seek(offset)
                    digest.update(file.read(_HASHED_PART_BYTES))
    return digest.hexdigest()

"""Load one model in the order that Triton does, going on past each fault to find the rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from repotool.config import ModelConfig, copy_config, normalized, read_config_text
from repotool.config.document import Document, parse_document
from repotool.config.syntax import Block
from repotool.config.text import ConfigTooLargeError, Span
from repotool.config.tokens import MAX_PROBLEMS
from repotool.repository.completion import with_backend
from repotool.repository.diagnostics import Diagnostic, Severity
from repotool.repository.folders import Listing, exists, list_folder, served_numbers, version_numbers
from repotool.repository.model import CONFIG_FILE, LoadOptions, Model, Version
from repotool.validate.by_backend import check_config, compare_with_file
from repotool.validate.language_models import open_language_model
from repotool.validate.rule import Diagnostics
from repotool.validate.rules import (
    backend,
    batching,
    ensemble_graph,
    ensemble_members,
    files,
    instances,
    labels,
    layout,
    sequences,
    syntax,
    tensors,
    warmup,
)
from repotool.validate.rules.signatures import RUNTIME_MISMATCH
from repotool.validate.versions import open_version

_ANY_MODEL = (
    tensors.check_tensors,
    batching.check_batching,
    sequences.check_sequences,
    layout.check_gpu_files,
    labels.check_labels,
)
_BACKEND_MODEL = (
    instances.check_instances,
    warmup.check_warmup,
    backend.check_parameters,
    files.check_environment,
    check_config,
)
# Nearly every rule depends on these. "" stands for a placeholder in the place of whole fields.
_FOUNDATIONS = {("max_batch_size",), ("backend",), ("platform",), ("default_model_filename",), ("",)}
# Without one of these, names would seem to be missing elsewhere.
_NAMING_FIELDS = {"", "name", "key", "value", "model_name", "input_name", "output_name", "input", "output", "step"}
_NAMING_FIELDS |= {"input_map", "output_map", "state", "control_input", "batch_input", "sequence_batching"}
# What Triton's core checks in a config as it polls the repository, before it looks for a version to load.
_CHECKED_WHEN_POLLED = {
    layout.UNREADABLE_PATH, layout.STRAY_FOLDER, layout.NAME_MISMATCH, backend.NO_BACKEND, backend.PLATFORM_MISMATCH,
    backend.UNKNOWN_AGENT, batching.INVALID_BATCH_SIZE, batching.INVALID_PRIORITY, batching.ORDERING_CONFLICT,
    batching.CACHE_CONFLICT, batching.INVALID_METRICS, sequences.INVALID_CONTROL, sequences.SLOT_UTILIZATION,
    ensemble_graph.INVALID_ENSEMBLE, syntax.LIMIT_EXCEEDED,
}  # fmt: skip


def load_model(folder: Path, options: LoadOptions | None = None, override: ModelConfig | None = None) -> Model:
    """`override` takes the place of the config file. For an ensemble, `check_ensemble` does the rest."""
    model = Model(folder.name, folder, options or LoadOptions())
    if any("\udc80" <= each <= "\udcff" for each in model.name):
        model.diagnostics = [layout.UNREADABLE_PATH.at(model, folder, "The folder's name is not UTF-8.", "Rename it.")]
        return model
    model.config.name = model.name
    model.diagnostics = _tidied(model, _examine(model, override))
    return model


def check_ensemble(model: Model, members: Mapping[str, Model], choices: Sequence[str] = ()) -> list[Diagnostic]:
    """The faults in an ensemble's wiring. A member's own faults stay with the member."""
    if not _is_followable(model) or _has_lost_names(model):
        return []
    return _tidied(model, ensemble_members.check_members(model, members, choices))


def fails_when_polled(model: Model) -> bool:
    """Triton then gives the model no state at all, and answers a load call with 500 rather than 400."""
    codes = {rule.code for rule in _CHECKED_WHEN_POLLED}
    return bool(model.document.problems) or any(error.code in codes for error in model.errors)


def _examine(model: Model, override: ModelConfig | None) -> Diagnostics:
    listing = list_folder(model.folder)
    yield from layout.check_listing(model, listing)
    if listing.failure or CONFIG_FILE in listing.broken:
        return
    if override is None:
        yield from _read_config(model)
    else:
        model.document = Document("", copy_config(override), Block([], Span(0, 0)))
    if override is None and layout.is_stray(model, listing):
        yield from layout.stray_folder(model, listing)
        return
    model.config = normalized(with_backend(model.written, model.folder, listing))
    numbers = served_numbers(model.config, version_numbers(listing))
    model.versions = [Version(number, model.folder / str(number), model.config) for number in numbers]
    if not any(path[0] == "version_policy" for path in model.document.lost):
        yield from layout.check_versions(model, listing)
    if not _is_followable(model):
        return
    yield from layout.check_name(model)
    is_absent = model.config_path is None and override is None and bool(model.versions)
    absence = next(layout.check_config_file(model, listing), None) if is_absent else None
    if absence is None:
        yield from _check_model(model, listing)
        return
    yield absence
    if absence.severity is not Severity.ERROR:
        yield from (each for each in _check_model(model, listing) if each.code != tensors.NO_TENSORS.code)


def _read_config(model: Model) -> Diagnostics:
    name = model.options.config_name
    paths = [model.folder / "configs" / f"{name}.pbtxt"] if name else []
    model.config_path = next(filter(exists, [*paths, model.folder / CONFIG_FILE]), None)
    if (path := model.config_path) is None:
        model.document = parse_document("")
    elif not path.is_file():
        yield layout.UNREADABLE_PATH.at(model, path, f"{path.name} is not a file.", "Replace it with the config.")
    else:
        try:
            texts = model.options.texts
            model.document = parse_document(texts[path] if path in texts else read_config_text(path))
        except ConfigTooLargeError:
            yield syntax.LIMIT_EXCEEDED.at(
                model, path, "The config is larger than 1 MiB, the most that repotool reads."
            )
        except OSError as error:
            yield layout.UNREADABLE_PATH.at(model, path, f"The config can't be read: {error.strerror}.")
        yield from syntax.check_text(model)


def _check_model(model: Model, listing: Listing) -> Diagnostics:
    yield from backend.check_agents(model)
    yield from backend.check_release_fields(model)
    if model.is_ensemble:
        yield from ensemble_graph.check_ensemble_fields(model)
    else:
        yield from backend.check_backend(model, listing)
        model.open_ended = not model.versions and model.options.auto_complete
        for version in model.versions:
            yield from open_version(model, version, listing)
            yield from open_language_model(model, version)
        model.config = model.versions[-1].config if model.versions else model.config
    older = [replace(model, config=version.config) for version in model.versions if version.config != model.config]
    for view in (model, *older):
        for check in _ANY_MODEL if model.is_ensemble else (*_ANY_MODEL, *_BACKEND_MODEL):
            yield from check(view)
    if not _has_lost_names(model) and model.config.max_batch_size >= 0:
        for version in model.versions:
            yield from compare_with_file(model, version)


def _is_followable(model: Model) -> bool:
    return model.document.tree is not None and not model.document.lost & _FOUNDATIONS


def _has_lost_names(model: Model) -> bool:
    return any(path[-1] in _NAMING_FIELDS and path[0] != "parameters" for path in model.document.lost)


def _tidied(model: Model, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """In the order of the text, without repeats, and without what merely follows from a value that didn't parse."""
    kept: list[Diagnostic] = []
    errors = 0
    for diagnostic in diagnostics:
        is_error = diagnostic.severity is Severity.ERROR
        if (is_error or len(kept) - errors < MAX_PROBLEMS) and not _is_echo(model.document, diagnostic):
            kept.append(diagnostic)
            errors += is_error
        if errors >= MAX_PROBLEMS:
            break
    kept = syntax.blamed_on_line_ends(model, syntax.without_refused_placeholders(_without_consequences(kept)))
    if errors or any(each.code == RUNTIME_MISMATCH.code for each in kept):  # Speed can wait until it answers rightly.
        kept = [diagnostic for diagnostic in kept if diagnostic.severity is not Severity.HINT]
    return sorted(dict.fromkeys(kept), key=lambda each: (str(each.file), each.line or 0, each.column or 0))


def _without_consequences(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    explained = [(path, cause) for cause in diagnostics for path in cause.explains]
    return [
        each
        for each in diagnostics
        if not any(each.config_field[: len(path)] == path and each.code != cause.code for path, cause in explained)
    ]


def _is_echo(document: Document, diagnostic: Diagnostic) -> bool:
    field = diagnostic.config_field
    for lost in document.lost if field else ():
        block = lost[:-1]
        is_inside = field[: len(lost)] == lost or lost[: len(field)] == field
        is_beside = bool(block) and field[: len(block)] == block
        if is_inside or (is_beside and (field not in document.spans or lost[-1] in ("dims", "data_type"))):
            return True
    return False

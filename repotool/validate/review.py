"""What `validate` reports: the loader's diagnostics under the repository's settings, and the safe fixes for them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from repotool.backends.releases import parse_release
from repotool.config import copy_config, encode_config_text, rewrite_config
from repotool.config.document import parse_document
from repotool.config.text import apply_edits
from repotool.errors import RepotoolError
from repotool.files import write_together
from repotool.repository.diagnostics import ChangeConfig, CreateFile, Diagnostic, EditText, Severity
from repotool.repository.discovery import EXPECTED_TREE, locate, shared_configs
from repotool.repository.folders import list_folder
from repotool.repository.model import KEEP_TEXT, LoadOptions
from repotool.settings import SETTINGS_FILE, read_settings
from repotool.validate.catalog import RULES, find_rule
from repotool.validate.repository import Repository, load_repository
from repotool.validate.rules import alternatives
from repotool.validate.rules.gpu_memory import check_gpu_memory
from repotool.validate.rules.suppression import without_suppressed

# A fix can uncover another: first characters, then syntax, then names, then what the config means.
_MOST_ROUNDS = 20


@dataclass(frozen=True)
class Scope:
    """What to check, and against which Triton."""

    path: Path
    options: LoadOptions = field(default_factory=LoadOptions)
    only: tuple[str, ...] | None = None
    ignored: frozenset[str] = frozenset()
    strict: bool = False
    gpu: str | None = None  # The card that the models must fit on.


@dataclass
class Review:
    models: list[str]
    diagnostics: list[Diagnostic]
    texts: dict[Path, str]  # Of each config that may be fixed.
    passed: bool


@dataclass
class Fixes:
    before: Mapping[Path, str]
    after: dict[Path, str] = field(default_factory=dict)
    new_files: set[Path] = field(default_factory=set)
    shared: dict[Path, Path] = field(
        default_factory=dict
    )  # Configs left alone, each with another that is the same file.

    def apply(self) -> None:
        write_together(
            dict.fromkeys(self.new_files, KEEP_TEXT.encode())
            | {path: encode_config_text(text) for path, text in self.after.items()}
        )


def with_settings(scope: Scope) -> Scope:
    """Add the `[validate]` table of repotool.toml. What the command line gave comes first."""
    root, lone = locate(scope.path)
    settings = read_settings(
        root,
        "validate",
        triton_release=scope.options.triton_release,
        backends=scope.options.custom_backends,
        strict=scope.strict,
        gpu=scope.gpu,
    )
    ignored = {find_rule(code, str(root / SETTINGS_FILE)).code for code in settings.get("ignore", ())}
    release = settings.get("triton_release")
    options = replace(
        scope.options,
        triton_release=parse_release(release) if release else None,
        custom_backends=tuple(settings.combined("backends")),
    )
    only = scope.only
    if only is None and lone is None and (patterns := settings.get("exclude")):
        listing = list_folder(root)
        names = sorted(listing.folders + listing.broken)
        only = tuple(name for name in names if not any(fnmatchcase(name, each.rstrip("/")) for each in patterns))
    return Scope(scope.path, options, only, scope.ignored | ignored, settings.get("strict", False), settings.get("gpu"))


def review(scope: Scope) -> Review:
    repository = load_repository(scope.path, scope.options, scope.only)
    if not repository.models:
        raise RepotoolError(f"{scope.path} holds no models, so there is nothing to check.", EXPECTED_TREE)
    found, texts = [], {}
    for model in (repository.models | repository.dependencies).values():
        found += [*without_suppressed(model, RULES), *alternatives.check_fallback(model)]
        if model.config_path and model.name in repository.models:
            texts[model.config_path] = model.text
    found += check_gpu_memory(list((repository.models | repository.dependencies).values()), scope.gpu)
    if scope.options.config_name is None:
        found += _review_alternatives(scope, repository, texts)
    # A member that was not asked for is reported, since its ensemble needs it, but is never changed.
    diagnostics = [
        each if each.model in repository.models else replace(each, fix=None)
        for each in sorted(found, key=lambda each: each.model)
        if each.code not in scope.ignored and (each.model in repository.models or each.severity is Severity.ERROR)
    ]
    failing = (Severity.ERROR, Severity.WARNING) if scope.strict else (Severity.ERROR,)
    return Review(
        list(repository.models), diagnostics, texts, all(each.severity not in failing for each in diagnostics)
    )


def _review_alternatives(scope: Scope, repository: Repository, texts: dict[Path, str]) -> list[Diagnostic]:
    owners = defaultdict(list)
    for model in repository.models.values():
        for name in alternatives.alternative_names(model):
            owners[name].append(model.name)
    found: list[Diagnostic] = []
    for name, models in owners.items():
        for model in load_repository(scope.path, replace(scope.options, config_name=name), models).models.values():
            errors = [each for each in without_suppressed(model, RULES) if each.severity is Severity.ERROR]
            known = {each.message for each in repository.models[model.name].errors}
            found += alternatives.as_alternative(
                name, (each for each in errors if each.message not in known and each.code not in scope.ignored)
            )
            texts |= {model.config_path: model.text} if model.config_path else {}
    return found


def plan_fixes(scope: Scope, first: Review) -> Fixes:
    """Fix in memory until nothing is left to fix. No file is touched."""
    fixes, current = Fixes(first.texts), first
    for _ in range(_MOST_ROUNDS):
        by_file = defaultdict(list)
        for diagnostic in current.diagnostics:
            if isinstance(diagnostic.fix, CreateFile):
                fixes.new_files.add(diagnostic.fix.path)
            elif diagnostic.fix and diagnostic.file in current.texts:
                by_file[diagnostic.file].append(diagnostic)
        fixed = {path: _fixed(current.texts[path], diagnostics) for path, diagnostics in by_file.items()}
        if all(text == current.texts[path] for path, text in fixed.items()):
            break
        fixes.after |= {path: text for path, text in fixed.items() if text != current.texts[path]}
        current = review(replace(scope, options=replace(scope.options, texts=fixes.after)))
    fixes.shared = shared_configs(locate(scope.path)[0], fixes.after)
    fixes.after = {path: text for path, text in fixes.after.items() if path not in fixes.shared}
    return fixes


def _fixed(text: str, diagnostics: Iterable[Diagnostic]) -> str:
    fixes = [diagnostic.fix for diagnostic in diagnostics]
    if edits := {edit for fix in fixes if isinstance(fix, EditText) for edit in fix.edits}:
        return apply_edits(text, edits)
    document = parse_document(text)
    if document.problems:
        return text
    wanted = copy_config(document.config)
    for fix in fixes:
        if isinstance(fix, ChangeConfig):
            fix.change(wanted)
    return rewrite_config(text, wanted)

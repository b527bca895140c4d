"""What it takes to add a model file to a repository, as a new model or as a new version of one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from repotool.authoring import versions
from repotool.authoring.drafting import check_name, draft_from_signature, read_model, require_compiled
from repotool.authoring.hints import Hints
from repotool.authoring.layout import Contents, contents_of
from repotool.authoring.torch_tools import compile_export
from repotool.errors import RepotoolError
from repotool.formats.signature import ModelFormat, Signature
from repotool.repository.model import CONFIG_FILE


@dataclass(frozen=True)
class Addition:
    source: Path
    repository: Path
    name: str
    hints: Hints
    new_version: bool = False
    version: int | None = None  # With this or `new_version`, a config that is there is kept.
    may_compile: bool = False
    force: bool = False
    ragged: bool = False
    pad_batch: bool = False


def prepare(addition: Addition, scratch: Path) -> tuple[Contents, list[str]]:
    """The files to install, and notes for the user. A compiled package is made in `scratch`."""
    check_name(addition.name)
    signature = read_model(addition.source)
    if not addition.may_compile:
        require_compiled(signature)
    folder = addition.repository / addition.name
    keeps_config = (addition.new_version or addition.version is not None) and (folder / CONFIG_FILE).exists()
    if addition.ragged or addition.pad_batch:
        from repotool.authoring.padded_models import padded_copy

        signature, size = padded_copy(signature, addition.ragged, scratch)
        _require_within(addition.hints.max_batch_size, size, addition.source)
        if keeps_config:
            _require_within(versions.written_config(folder).max_batch_size, size, addition.source)
        elif size:
            addition = replace(
                addition, hints=replace(addition.hints, max_batch_size=addition.hints.max_batch_size or size)
            )
    package = scratch / "model.pt2" if signature.format is ModelFormat.TORCH_EXPORT else None
    contents, notes = (_another_version if keeps_config else _whole_model)(addition, signature, package)
    if package:
        notes.append(
            f"The package is compiled for this machine's {signature.details['device']} and this PyTorch version. "
            "Triton needs the same."
        )
    return contents, notes


def _require_within(max_batch_size: int | None, size: int | None, source: Path) -> None:
    if size and (max_batch_size or 0) > size:
        raise RepotoolError(
            f"{source} takes {size} rows, and max_batch_size is {max_batch_size}.", f"Use {size} or less."
        )


def _version_number(addition: Addition, files: Mapping[str, Path | str]) -> int:
    if addition.version is not None:
        return addition.version
    return versions.next_version(addition.repository / addition.name, files) if addition.new_version else 1


def _whole_model(addition: Addition, signature: Signature, package: Path | None) -> tuple[Contents, list[str]]:
    # The export is drafted from, not the package: it describes every output, and a fault is found before the wait.
    draft = draft_from_signature(signature, addition.name, addition.hints)
    if package:
        compile_export(signature.path, package)
        made = read_model(package)  # Its bounds are often tighter, and its arguments have become keywords.
        inputs = tuple(
            replace(each, aliases=own.aliases) for each, own in zip(signature.inputs, made.inputs, strict=True)
        )
        compiled = replace(signature, path=package, inputs=inputs, profiles=made.profiles)
        draft = draft_from_signature(compiled, addition.name, addition.hints)
    folder = addition.repository / addition.name
    version = _version_number(addition, draft.files)
    notes = list(draft.notes)
    if addition.new_version and not folder.exists():
        notes.append(f"{addition.repository} had no model {addition.name!r}. To add to another one, give --name.")
    if (newest := max(versions.version_numbers(folder), default=0)) > version:
        notes.append(f"Version {newest} is also there, and Triton serves only the newest.")
    return contents_of(draft, addition.repository, version), notes


def _another_version(addition: Addition, signature: Signature, package: Path | None) -> tuple[Contents, list[str]]:
    folder = addition.repository / addition.name
    if addition.hints != Hints():
        raise RepotoolError(
            f"A new version keeps {folder / CONFIG_FILE} as it is, so flags that describe a config can't apply.",
            "Leave them out, and edit the config if it must change.",
        )
    config = versions.written_config(folder)
    if package:
        compile_export(signature.path, package)
        signature = read_model(package)
    files = versions.files_for_config(signature, config)
    if not addition.force:
        versions.require_fit(folder, config, files, addition.source)
    version = _version_number(addition, files)
    note = versions.policy_note(config, folder, version)
    return {folder / str(version) / place: source for place, source in files.items()}, [note] if note else []

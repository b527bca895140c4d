"""Putting a draft on disk: all of it or none, and never over something different unless told to."""

import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from repotool.authoring.drafting import Draft
from repotool.errors import RepotoolError
from repotool.files import replacing
from repotool.repository.model import CONFIG_FILE

Contents = Mapping[Path, Path | str]  # For each file to make: the file to copy, or the text to write.


def contents_of(draft: Draft, repository: Path, version: int = 1) -> dict[Path, Path | str]:
    folder = repository / draft.name
    files = {folder / str(version) / place: source for place, source in draft.files.items()}
    return {folder / CONFIG_FILE: draft.config_text, **files}


def link_model(draft: Draft, repository: Path) -> Path:
    """Lay the draft out in a scratch repository, with links in place of copies. Returns the model's folder."""
    link_contents(contents_of(draft, repository))
    return repository / draft.name


def link_contents(contents: Contents) -> None:
    for target, source in contents.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if isinstance(source, str):
            target.write_bytes(source.encode())
        else:
            target.symlink_to(source.resolve())


def install(contents: Contents, *, force: bool = False) -> list[Path]:
    """Make the files that are not already as wanted, and return those. Conflicts are found before any is written."""
    pending = {target: source for target, source in contents.items() if not holds(target, source)}
    _refuse_conflicts(list(pending), force)
    with ExitStack() as stack:
        staging_folders: dict[Path, Path] = {}
        for target, source in pending.items():
            new_folder = next((folder for folder in reversed(target.parents) if not folder.exists()), None)
            if new_folder is None:
                scratch = stack.enter_context(_replacing_entry(target))
            else:
                if new_folder not in staging_folders:
                    staging_folders[new_folder] = stack.enter_context(_staging(new_folder))
                scratch = staging_folders[new_folder] / target.relative_to(new_folder)
                scratch.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, str):
                scratch.write_bytes(source.encode())
            else:
                shutil.copyfile(source, scratch)
    return list(pending)


def holds(target: Path, source: Path | str) -> bool:
    if not target.is_file():
        return False
    if isinstance(source, Path):
        return target.samefile(source) or filecmp.cmp(source, target, shallow=False)
    return target.read_bytes().replace(b"\r\n", b"\n") == source.encode()  # Git may have changed the line ends.


def _refuse_conflicts(targets: list[Path], force: bool) -> None:
    for target in targets:
        if target.is_dir():
            raise RepotoolError(f"{target} is a folder, where a file must go.", "Move it away, or give another --name.")
        for folder in target.parents:
            if os.path.lexists(folder) and not folder.is_dir():
                raise RepotoolError(f"{folder} is not a folder.", "Move it away, or give another --repo or --name.")
    existing = [str(target) for target in targets if os.path.lexists(target)]
    if existing and not force:
        verbs = "already exist, and differ" if existing[1:] else "already exists, and differs"
        raise RepotoolError(
            f"{' and '.join(existing)} {verbs} from what init would write. Nothing was changed.",
            "Give --new-version to add a version, --name to make another model, or --force to overwrite.",
        )


@contextmanager
def _replacing_entry(target: Path) -> Iterator[Path]:
    """A link is replaced, not written through: its other end may be a download cache, or another version."""
    if not target.is_symlink():
        with replacing(target) as scratch:
            yield scratch
        return
    scratch = _scratch_name(target)
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A new folder appears whole, so that a Triton that polls the repository never loads half a version."""
    staging = _scratch_name(folder)
    try:
        staging.mkdir()
    except OSError as error:
        raise RepotoolError(f"{folder} can't be made: {error.strerror}.", "Give another --repo.") from error
    try:
        yield staging
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")

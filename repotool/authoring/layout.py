"""Putting a draft on disk: all of it or none, and never over something different unless told to."""

import filecmp
import os
from collections.abc import Mapping
from pathlib import Path

from repotool.authoring.drafting import Draft
from repotool.errors import RepotoolError
from repotool.files import changing_files
from repotool.repository.discovery import model_folder_of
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
    with changing_files() as change:
        # Configs go last: a server that polls must never see a new one without the files that it describes.
        for target, source in sorted(pending.items(), key=lambda item: item[0].name == CONFIG_FILE):
            if new_folder := next((folder for folder in reversed(target.parents) if not folder.exists()), None):
                change.add_folder(new_folder)  # Nor half a version.
            # The other end of a link to weights may be a download cache, and any link's may be another model's file.
            change.write(target, source, through_link=isinstance(source, str) and not model_folder_of(target))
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

"""A folder's content, and the versions that Triton finds in it.

Only `iterdir`, `is_dir`, `is_file`, `is_symlink`, `exists`, `stat` and `open` are asked of a path, in the rules too.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from repotool.config import ModelConfig

# C++'s stoll reads a number from the start of a name and ignores the rest.
_LEADING_NUMBER = re.compile(r"\s*[+-]?[0-9]+")


@dataclass
class Listing:
    """Names in string order, which is Triton's."""

    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # Links that lead nowhere, or in a circle.
    failure: str = ""  # Why the folder could not be listed.

    def __contains__(self, name: str) -> bool:
        return name in self.files or name in self.folders


def list_folder(folder: Path) -> Listing:
    listing = Listing()
    try:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            names = listing.folders if entry.is_dir() else listing.files if entry.exists() else listing.broken
            names.append(entry.name)
    except OSError as error:
        listing.failure = error.strerror or "unreadable"
    return listing


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def exists(path: Path) -> bool:
    """For names taken from a config, which may be too long for the system."""
    try:
        return path.exists()
    except OSError:
        return False


def version_number(name: str) -> int | None:
    """The version that Triton takes a folder for. `2_old` is 2, though its files are then sought in `2`."""
    match = _LEADING_NUMBER.match(name)
    return int(match[0]) if match and not (name.startswith("0") and len(name) > 1) else None


def version_numbers(listing: Listing) -> list[int]:
    return sorted({number for name in listing.folders if (number := version_number(name)) is not None})


def served_numbers(config: ModelConfig, present: list[int]) -> list[int]:
    """The versions that a normalized config's policy selects."""
    policy = config.version_policy
    if policy.HasField("specific"):
        return [number for number in present if number in policy.specific.versions]
    if policy.HasField("latest"):
        return present[max(0, len(present) - policy.latest.num_versions) :]
    return present

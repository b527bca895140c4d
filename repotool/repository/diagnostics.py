"""What a rule found, where, and how to fix it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from repotool.config import FieldPath, ModelConfig
from repotool.config.text import Edit


class Severity(StrEnum):
    ERROR = "error"  # Triton would refuse to load it.
    WARNING = "warning"  # It loads, and then misbehaves.
    HINT = "hint"  # It could be faster.
    NOTE = "note"  # Something could not be checked.


@dataclass(frozen=True)
class Place:
    """A file or folder and, in a text, a stretch of one line. Lines and columns count from 1."""

    file: Path
    line: int | None = None
    column: int | None = None
    width: int = 1
    source: Sequence[str] = field(default=(), compare=False, repr=False)  # The file's lines, where they are at hand.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else str(self.file)


@dataclass(frozen=True)
class Related:
    place: Place
    message: str


@dataclass(frozen=True)
class EditText:
    """Fixes a config that doesn't parse."""

    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class ChangeConfig:
    """Fixes a config that parses. `change` alters the config as written, and leaves lists in their order."""

    change: Callable[[ModelConfig], object]


@dataclass(frozen=True)
class CreateFile:
    path: Path


Fix = EditText | ChangeConfig | CreateFile


@dataclass(frozen=True)
class Diagnostic:
    code: str
    severity: Severity
    model: str
    place: Place
    message: str
    help: str = ""
    related: tuple[Related, ...] = ()
    fix: Fix | None = field(default=None, compare=False)
    config_field: FieldPath = field(default=(), compare=False)
    explains: tuple[FieldPath, ...] = field(default=(), compare=False)  # What is reported in these follows from it.

    @property
    def file(self) -> Path:
        return self.place.file

    @property
    def line(self) -> int | None:
        return self.place.line

    @property
    def column(self) -> int | None:
        return self.place.column

    def __str__(self) -> str:
        return f"{self.place}: {self.message} {' '.join(self.help.split())}".rstrip() + f" [{self.code}]"

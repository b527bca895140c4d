"""A user's file of data, and the account of what was read from it."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from repotool.errors import RepotoolError
from repotool.files import open_text
from repotool.units import counted

_Item = TypeVar("_Item")
_LINES_NAMED = 5
_log = logging.getLogger("repotool.data")


@dataclass
class InputFile:
    path: Path
    skipped: list[int] = field(default_factory=list)  # Line numbers.
    notes: list[str] = field(default_factory=list)

    @property
    def ending(self) -> str:
        return self.path.suffix.lower()

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def check(self, endings: Collection[str]) -> None:
        help = f"Give a file that ends in one of {', '.join(endings)}; docs/input-data.md describes them."
        if not self.path.exists():
            raise RepotoolError(f"{self.path} does not exist.", help)
        if self.ending not in endings or self.path.is_dir():
            raise RepotoolError(f"{self.path} is not a kind of input data that can be read.", help)
        with self.path.open("rb") as file:
            if file.read(40).startswith(b"version https://git-lfs"):
                raise RepotoolError(f"{self.path} is a Git LFS pointer, not the data.", "Run `git lfs pull`.")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not empty."""
        with open_text(self.path) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, line.removesuffix("\n")
                else:
                    self.skipped.append(number)

    def counting(self, items: Iterable[_Item], noun: str) -> Iterator[_Item]:
        """Log what was read, once the file ends or the caller has had enough."""
        count = 0
        try:
            for item in items:
                count += 1
                yield item
        except GeneratorExit:
            self._report(f"{counted(count, noun)} from the start of")
            raise
        if not count:
            raise RepotoolError(self._account(f"{self.path} holds no {noun}s"), "Give a file with at least one.")
        self._report(f"{counted(count, noun)} from")

    def _report(self, amount: str) -> None:
        _log.info("%s", self._account(f"Read {amount} {self.path}"))

    def _account(self, opening: str) -> str:
        parts = [opening, *self.notes]
        if self.skipped:
            named = ", ".join(map(str, self.skipped[:_LINES_NAMED]))
            more = ", ..." if len(self.skipped) > _LINES_NAMED else ""
            parts.append(f"skipped {counted(len(self.skipped), 'line')} without data: {named}{more}")
        return "; ".join(parts) + "."

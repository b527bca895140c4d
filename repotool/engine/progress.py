"""How long work tells of its progress, without knowing where that is shown."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


class Progress:
    """Shows nothing. Commands pass a subclass that draws bars."""

    def update(self, stage: str, done: int, total: int) -> None:
        """A stage is over once `done` reaches `total`."""

    def track(self, items: Sequence[_Item], stage: str) -> Iterator[_Item]:
        try:
            for done, item in enumerate(items):
                self.update(stage, done, len(items))
                yield item
        finally:
            self.update(stage, len(items), len(items))

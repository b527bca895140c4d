"""How long work reports its progress. Libraries take a `Progress`, and commands pass the one of `show_progress`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import rich.progress

_Item = TypeVar("_Item")


class Progress:
    """Shows nothing."""

    def update(self, step: str, done: float, total: float | None) -> None:
        """A step is over once `done` reaches `total`, which is None while its length is unknown."""

    def track(self, items: Sequence[_Item], step: str) -> Iterator[_Item]:
        with self.step(step):
            for done, item in enumerate(items):
                self.update(step, done, len(items))
                yield item

    @contextmanager
    def step(self, step: str) -> Iterator[None]:
        self.update(step, 0, None)
        try:
            yield
        finally:
            self.update(step, 1, 1)


class _Bars(Progress):
    def __init__(self, bars: "rich.progress.Progress") -> None:
        self._bars = bars
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._logged: set[str] = set()

    def update(self, step: str, done: float, total: float | None) -> None:
        if self._bars.disable and step not in self._logged:
            self._logged.add(step)
            self._bars.console.print(f"{step}...")
        if step not in self._tasks:
            self._tasks[step] = self._bars.add_task(step, total=total)
        self._bars.update(self._tasks[step], completed=done, total=total)
        if total is not None and done >= total:
            self._bars.remove_task(self._tasks.pop(step))


@contextmanager
def show_progress(*, log: bool = True) -> Iterator[Progress]:
    """Bars on a terminal. Elsewhere, a line on stderr for each step, or nothing without `log`."""
    from rich import progress  # Slow to load, and `validate` must start fast.

    from repotool.output.console import stderr

    if not (log or stderr.is_terminal):
        yield Progress()
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        redirect_stdout=False,
        refresh_per_second=4,  # Drawing takes CPU from a server that is being measured.
    ) as bars:
        yield _Bars(bars)


@contextmanager
def show_step(step: str, *, log: bool = False) -> Iterator[None]:
    """One step of unknown length, for a command that prints between its steps."""
    with show_progress(log=log) as progress, progress.step(step):
        yield

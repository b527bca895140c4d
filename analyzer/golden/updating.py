"""What `golden record` does with each model's file: write it, leave it, or show how it would change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from analyzer.checks.result import Check
from analyzer.checks.selection import Selection
from analyzer.checks.server import ModelServer
from analyzer.golden.cases import Goldens
from analyzer.golden.changes import describe_changes
from analyzer.golden.member_cases import cases_reaching
from analyzer.golden.reading import find_golden_file, golden_path
from analyzer.golden.recording import UnrecordableError, record
from analyzer.golden.requests import RequestOptions
from analyzer.golden.rules import OutputRule
from analyzer.golden.writing import write_goldens
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.units import counted, format_size

_Read = TypeVar("_Read")


@dataclass(frozen=True)
class RecordOutcome:
    summary: str
    details: Sequence[str] = ()
    in_batches: Check | None = None
    withheld: bool = False  # The file differs, and was left for want of --force.


class Recorder:
    def __init__(
        self,
        selection: Selection,
        requests: RequestOptions,
        rules: Mapping[str, OutputRule],
        *,
        fresh: bool,
        force: bool,
    ) -> None:
        self._entries = selection.entries
        self._requests = requests
        self._rules = rules
        self._fresh = fresh
        self._force = force
        self._of_entries: dict[str, Goldens] = {}
        self._files = {model.name: self._if_readable(partial(find_golden_file, model)) for model in selection.models}

    def update(self, server: ModelServer, model: Model) -> RecordOutcome:
        """A model that others call may need inputs that only they can make, so it is recorded only if it can be.

        Entries must come first: their cases go on to the older versions of their members, which no caller tries.
        """
        served, file, path = server.serve(model.name), self._files[model.name], golden_path(model)
        is_entry = model.name in self._entries
        requests = self._requests if is_entry else replace(self._requests, path=None, shapes={})
        old = self._if_readable(partial(file.read, served.interface)) if file else None
        kept = None if self._fresh else old
        has_hidden_versions = not is_entry and len(served.versions) > 1
        from_callers = cases_reaching(server, model.name, self._of_entries if has_hidden_versions else {})
        try:
            resend = kept is not None and kept.cases and requests == RequestOptions()
            recording = record(server, served, None if resend else requests, kept, self._rules, from_callers)
        except UnrecordableError as error:
            if is_entry or file:
                raise
            return RecordOutcome("not recorded, so it is checked only through its callers.", [error.cause])
        if is_entry:
            self._of_entries[model.name] = recording.goldens
        unreadable = ["The file there can't be read."] if path.exists() else []
        changes = describe_changes(old, recording.goldens) if old else unreadable
        if old and not changes:
            return RecordOutcome("unchanged.", (), recording.in_batches)
        if changes and not self._force:
            return RecordOutcome(f"differs from {path}.", changes, recording.in_batches, withheld=True)
        written = write_goldens(path, recording.goldens, self._requests.path, self._force)
        cases, size = counted(len(recording.goldens.cases), "case"), sum(each.stat().st_size for each in written)
        summary = f"{cases} in {' and '.join(map(str, written))} ({format_size(size)})."
        return RecordOutcome(summary, [*changes, *recording.notes], recording.in_batches)

    def _if_readable(self, read: Callable[[], _Read]) -> _Read | None:
        try:
            return read()
        except RepotoolError as error:
            if self._fresh:
                return None
            raise RepotoolError(error.cause, f"{error.help} Or start over, with --fresh --force.".lstrip()) from error

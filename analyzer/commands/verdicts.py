"""The options and the output that `golden`, `gate` and `drill` share."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from typer import Argument, Option

from analyzer.checks.reports import as_json, as_junit, as_markdown, check_lines, closing_line
from analyzer.checks.result import Check, Report, Status, timed
from repotool.cloud import with_urls
from repotool.errors import ExitStatus, RepotoolError
from repotool.files import write_atomically
from repotool.gpus import Device
from repotool.output.console import stderr, stdout
from repotool.output.formats import FORMAT_OPTION, Format
from repotool.validate.reports import printable

Repo = Annotated[str, Argument(metavar="REPO", help="A repository, or one model's folder.")]
Models = Annotated[list[str] | None, Option("--model", help="Only this model; may be repeated. [default: all]")]
TargetOption = Annotated[str, Option("--target", metavar="embedded|triton|URL", help="The server to run on.")]
DeviceOption = Annotated[Device, Option("--device", help="cpu runs a KIND_GPU repository without a GPU.")]
FormatOption = Annotated[Literal[Format.TEXT, Format.JSON, Format.MARKDOWN], FORMAT_OPTION]
Junit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Also write JUnit XML.", dir_okay=False)]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write JSON.", dir_okay=False)]
Markdown = Annotated[
    Path | None, Option("--markdown", metavar="FILE", help="Also write a summary for a pull request.", dir_okay=False)
]
ServerLog = Annotated[
    Path | None, Option("--server-log", metavar="FILE", help="Keep the log of the server started.", dir_okay=False)
]
_EXIT = {Status.PASSED: ExitStatus.OK, Status.FAILED: ExitStatus.FAILED, Status.INCONCLUSIVE: ExitStatus.INCONCLUSIVE}


def show_status(text: str) -> None:
    stderr.print(printable(text), style="dim")


@contextmanager
def workspace(server_log: Path | None) -> Iterator[tuple[Path, Path]]:
    """A scratch folder, and the path for the server's log."""
    with tempfile.TemporaryDirectory(prefix="repotool-") as name:
        log = server_log or Path(name, "server.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        yield Path(name), log


@dataclass
class Verdicts:
    """Prints each check as it comes, and in the end writes the files and exits."""

    command: str
    repository: str
    form: Format
    junit: Path | None
    json: Path | None
    markdown: Path | None
    target: str = "no server"
    checks: tuple[Check, ...] = ()

    def add(self, checks: Iterable[Check]) -> None:
        for check in timed(checks):
            check = replace(check, summary=with_urls(check.summary), details=list(map(with_urls, check.details)))
            self.checks += (check,)
            if self.form is Format.TEXT:
                stdout.print(check_lines(check))

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """A run that breaks off still leaves its files, so that CI never shows an earlier run's pass."""
        try:
            yield
        except (RepotoolError, OSError) as error:
            broken = Check("", self.command, Status.INCONCLUSIVE, "it could not run", [with_urls(str(error))])
            self._write(Report(self.command, self.repository, self.target, [*self.checks, broken]))
            raise

    def conclude(self) -> NoReturn:
        report = Report(self.command, self.repository, self.target, self.checks)
        self._write(report)
        if self.form is Format.TEXT:
            stdout.print(closing_line(report))
        else:
            typer.echo(as_json(report) if self.form is Format.JSON else as_markdown(report), nl=False)
        raise typer.Exit(_EXIT[report.status])

    def _write(self, report: Report) -> None:
        for path, render in ((self.junit, as_junit), (self.json, as_json), (self.markdown, as_markdown)):
            if path:
                write_atomically(path, render(report))

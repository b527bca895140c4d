"""The options and the output that `golden`, `gate` and `drill` share."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from rich.text import Text
from typer import Argument, Option

from analyzer.checks.reports import as_json, as_junit, as_markdown, check_lines, closing_line
from analyzer.checks.result import Check, CheckReport, CheckStatus, timed
from repotool.cloud import with_urls
from repotool.errors import ExitStatus, RepotoolError
from repotool.files import is_stream, refuse_input, write_together
from repotool.gpus import Device
from repotool.output.console import stderr, stdout
from repotool.output.formats import FORMAT_OPTION, Format
from repotool.repository.discovery import refuse_repository_file

Repo = Annotated[str, Argument(metavar="REPO", help="A repository, or one model's folder.")]
Models = Annotated[list[str] | None, Option("--model", help="Only this model; may be repeated. [default: all]")]
server_option = partial(Option, rich_help_panel="Server")
_file = partial(Option, metavar="FILE", dir_okay=False, rich_help_panel="Files to write")
TargetOption = Annotated[str, server_option("--target", metavar="embedded|triton|URL", help="The server to run on.")]
DeviceOption = Annotated[Device, server_option("--device", help="cpu runs a KIND_GPU repository without a GPU.")]
FormatOption = Annotated[Literal[Format.TEXT, Format.JSON, Format.MARKDOWN], FORMAT_OPTION]
Junit = Annotated[Path | None, _file("--junit", help="The result as JUnit XML.")]
JsonFile = Annotated[Path | None, _file("--json", help="The result as JSON.")]
Markdown = Annotated[Path | None, _file("--markdown", help="A summary for a pull request.")]
ServerLog = Annotated[Path | None, _file("--server-log", help="The log of the server that is started.")]
_EXIT = {
    CheckStatus.PASSED: ExitStatus.OK,
    CheckStatus.FAILED: ExitStatus.FAILED,
    CheckStatus.INCONCLUSIVE: ExitStatus.INCONCLUSIVE,
}


def print_beside_progress(text: str | Text) -> None:
    """On a terminal, only the console that draws the bars can print without garbling them."""
    (stderr if stdout.is_terminal and stderr.is_terminal else stdout).print(text)


@contextmanager
def workspace(server_log: Path | None) -> Iterator[tuple[Path, Path]]:
    """A scratch folder, and the path for the server's log."""
    refuse_repository_file(server_log)
    with tempfile.TemporaryDirectory(prefix="repotool-") as name:
        log = server_log or Path(name, "server.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        yield Path(name), log


@dataclass
class CheckReporter:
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
                print_beside_progress(check_lines(check))

    @contextmanager
    def reporting_errors(self, input_data: Path | str | None = None) -> Iterator[None]:
        """The files say "inconclusive" from the start, so that however the run ends, CI shows no earlier pass."""
        for path in (self.junit, self.json, self.markdown):
            refuse_repository_file(path)
            refuse_input(path, [Path(input_data) if input_data else None], "Name another file.")
        self._write(self._broken_off("it did not finish"), early=True)
        try:
            yield
        except (RepotoolError, OSError) as error:
            self._write(self._broken_off("it could not run", with_urls(str(error))))
            raise
        except KeyboardInterrupt:
            self._write(self._broken_off("it was cancelled"), early=True)
            raise

    def conclude(self) -> NoReturn:
        report = CheckReport(self.command, self.repository, self.target, self.checks)
        self._write(report)
        if self.form is Format.TEXT:
            stdout.print(closing_line(report))
        else:
            typer.echo(as_json(report) if self.form is Format.JSON else as_markdown(report), nl=False)
        raise typer.Exit(_EXIT[report.status])

    def _broken_off(self, summary: str, *details: str) -> CheckReport:
        broken = Check("", self.command, CheckStatus.INCONCLUSIVE, summary, list(details))
        return CheckReport(self.command, self.repository, self.target, [*self.checks, broken])

    def _write(self, report: CheckReport, early: bool = False) -> None:
        """A pipe gets one report, the last."""
        files = ((self.junit, as_junit), (self.json, as_json), (self.markdown, as_markdown))
        write_together({path: render(report) for path, render in files if path and not (early and is_stream(path))})

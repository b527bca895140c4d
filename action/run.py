"""The GitHub Action's second step. action.yml passes its inputs in the environment."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from repotool.errors import ExitStatus, RepotoolError
from repotool.repository.discovery import locate
from repotool.settings import read_settings

_REPOTOOL = [sys.executable, "-P", "-m", "repotool"]
_NEED_A_BASELINE = ("--max-slowdown", "--budget", "--removed")
_COMMANDS = ("gate", "validate", "golden check", "drill")
_REPORTS = {"--junit": "junit.xml", "--json": "report.json", "--markdown": "summary.md"}
_STATUSES: dict[int, str] = {
    ExitStatus.OK: "passed",
    ExitStatus.FAILED: "failed",
    ExitStatus.INCONCLUSIVE: "inconclusive",
}


def main() -> int:
    reports = Path(tempfile.mkdtemp(prefix="repotool-reports-", dir=os.environ["RUNNER_TEMP"]))
    try:
        exit_status = _run(reports)
    except RepotoolError as error:
        print(f"error: {error}", file=sys.stderr)
        exit_status = ExitStatus.COULD_NOT_RUN
    _append("GITHUB_OUTPUT", f"status={_STATUSES.get(exit_status, 'error')}\nreports={reports}\n")
    if (summary := reports / _REPORTS["--markdown"]).exists():
        _append("GITHUB_STEP_SUMMARY", summary.read_text(encoding="utf-8"))
    if exit_status == ExitStatus.INCONCLUSIVE and os.environ["ALLOW_INCONCLUSIVE"].lower() == "true":
        print("::warning title=repotool::The result is inconclusive, which allow-inconclusive lets through.")
        return ExitStatus.OK
    return exit_status


def _run(reports: Path) -> int:
    command, repository = os.environ["COMMAND"], os.environ["REPOSITORY"]
    if command not in _COMMANDS:
        raise RepotoolError(f"The input 'command' is {command!r}.", f"Write one of: {', '.join(_COMMANDS)}.")
    try:
        line = [*_REPOTOOL, *command.split(), repository, *shlex.split(os.environ["ARGUMENTS"])]
    except ValueError as error:
        raise RepotoolError(f"The input 'arguments' can't be split into words: {error}.") from error
    if command == "validate":
        sarif = subprocess.run([*line, "--format=sarif"], capture_output=True).stdout
        if sarif:
            (reports / "validate.sarif").write_bytes(sarif)
        return subprocess.call([*line, "--format=github"])
    if command == "gate" and not any(word.startswith("--baseline") for word in line):
        if baseline := _baseline(repository):
            line.append(f"--baseline={baseline}")
        elif any(word.startswith(_NEED_A_BASELINE) for word in line) and not _has_own_baseline(Path(repository)):
            line.append("--skip=regression")  # One workflow serves pull requests and pushes, which have no base.
    return subprocess.call([*line, *(f"{flag}={reports / name}" for flag, name in _REPORTS.items())])


def _has_own_baseline(repository: Path) -> bool:
    return repository.is_dir() and "baseline" in read_settings(locate(repository)[0], "gate")


def _baseline(repository: str) -> str | None:
    baseline, commit = os.environ["BASELINE"], os.environ["BASE_COMMIT"]
    if baseline != "auto":
        return None if baseline == "none" else baseline
    if not commit or not Path(repository).is_dir():  # A URL has no revisions.
        return None
    # actions/checkout fetches one commit unless it is told otherwise. --depth would cut a full clone short.
    shallow = _git(repository, "rev-parse", "--is-shallow-repository") == "true"
    fetch = ["fetch", "--quiet", "--no-tags", *(["--depth=1"] if shallow else []), "origin", commit]
    if _git(repository, "cat-file", "-t", commit) is None and _git(repository, *fetch) is None:
        raise RepotoolError(
            f"The pull request's base, {commit}, could not be fetched.",
            "Give actions/checkout `fetch-depth: 0`, or set the input 'baseline' to none.",
        )
    return commit


def _git(folder: str, *arguments: str) -> str | None:
    """The output, or None if the command failed."""
    process = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
    return None if process.returncode else process.stdout.strip()


def _append(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.write(text)


if __name__ == "__main__":
    sys.exit(main())

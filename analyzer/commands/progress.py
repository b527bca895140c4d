"""Showing a search as it goes: a line for each run, and on a terminal a bar for the budget with the current step."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from analyzer.candidate import Candidate
from analyzer.tuning.budget import Budget
from analyzer.tuning.trials import Observer
from perf.figures import figure
from perf.measurement import Measurement
from repotool.output.console import stderr


@contextmanager
def showing_progress(budget: Budget) -> Iterator[Observer]:
    status = ""

    def clock() -> str:
        if budget.limited:
            return f"{max(0.0, budget.seconds - budget.elapsed):3.0f} s left"
        return f"{budget.elapsed:3.0f} s so far"

    def bar() -> RenderableType:
        line = Table.grid(padding=(0, 1))
        progress = ProgressBar(budget.seconds if budget.limited else None, budget.elapsed, width=20)
        line.add_row(progress, Text(clock(), no_wrap=True), Text(status))
        return line

    def on_note(text: str) -> None:
        stderr.print(f"[{clock()}] {text}")

    def on_status(text: str) -> None:
        nonlocal status
        status, is_new = text, text != status
        if is_new and not (stderr.is_terminal or text.startswith("Measuring")):  # That one's line is the run's own.
            on_note(text)

    def on_run(candidate: Candidate, run: Measurement) -> None:
        figures = f"p95 {figure(run.latency_ms['p95'], 'ms')}"
        if run.stream:
            first, later = (figure(each.latency_ms["p95"], "ms") for each in (run.stream.ttft, run.stream.itl))
            figures = f"TTFT p95 {first} and ITL p95 {later}"
        load = (
            f"at {figure(run.rate)}/s" if run.offered_rps else f"at {figure(run.rate)}/s with {run.concurrency} at once"
        )
        on_note(f"{candidate}: {'overloaded' if run.overloaded else figures} {load}")

    # Twice a second, since drawing takes CPU from the server.
    with Live(
        get_renderable=bar, console=stderr, transient=True, refresh_per_second=2, auto_refresh=stderr.is_terminal
    ):
        yield Observer(on_status, on_run, on_note)

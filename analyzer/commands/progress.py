"""Showing a search as it goes: a bar with the time left on a terminal, and a line for each step in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from analyzer.analysis import Observer
from analyzer.reports.content import trial_state
from analyzer.result import Trial
from analyzer.search.budget import Budget
from perf.figures import figure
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

    def on_status(text: str) -> None:
        nonlocal status
        status, is_new = text, text != status
        if is_new and not (stderr.is_terminal or text.startswith("Measuring")):  # That one's line is the trial's own.
            stderr.print(f"[{clock()}] {text}")

    def on_trial(trial: Trial) -> None:
        figures = f"{figure(trial.max_rate_rps)}/s at p95 {figure(trial.p95_ms, 'ms')}"
        if trial.stream:
            first, later = (figure(each.latency_ms["p95"], "ms") for each in (trial.stream.ttft, trial.stream.itl))
            figures = f"{figure(trial.max_rate_rps)}/s at TTFT p95 {first} and ITL p95 {later}"
        stderr.print(f"[{clock()}] {trial.label}: {trial_state(trial) or figures}")

    # Twice a second, since drawing takes CPU from the server.
    with Live(
        get_renderable=bar, console=stderr, transient=True, refresh_per_second=2, auto_refresh=stderr.is_terminal
    ):
        yield Observer(on_status, on_trial)

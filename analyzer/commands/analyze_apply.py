"""`analyze --apply`, and what it says."""

from collections.abc import Sequence

from analyzer.apply import apply_best
from analyzer.result import Outcome, Result
from repotool.authoring.layout import Contents
from repotool.output.console import stdout
from repotool.repository import Model


def apply_result(result: Result, models: Sequence[Model], additions: Contents | None = None) -> bool:
    if result.best is None or result.outcome is not Outcome.CONFIRMED:
        stdout.print(f"Nothing was applied to {result.model}, since no config was confirmed.")
        return False
    for changed in apply_best(result.best, models, additions):
        stdout.print(f"Applied to {changed}")
    return True

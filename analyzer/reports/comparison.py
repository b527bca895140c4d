"""Two results side by side."""

from collections.abc import Callable

from analyzer.reports.content import TextTable, variants_table
from analyzer.result import Result
from repotool.units import counted


def comparison(first: Result, second: Result, labels: list[str]) -> tuple[TextTable, list[str]]:
    """The table, and each way in which the two were not measured alike."""
    facts: dict[str, Callable[[Result], str]] = {
        "SLO": lambda result: " and ".join(map(str, result.question.objectives)) or "none",
        "target": lambda result: f"{result.setup.target} ({result.setup.server}) over {result.setup.protocol}",
        "device": lambda result: f"{result.setup.device} on {result.setup.hardware}",
        "inputs": lambda result: "; ".join(
            [*result.setup.inputs.values(), counted(result.setup.rows_per_request, "row")]
        ),
    }
    return variants_table([first, second], labels), [
        f"They differ in {name}: {fact(first)}, against {fact(second)}."
        for name, fact in facts.items()
        if fact(first) != fact(second)
    ]

"""Progress bars and results of `quantize` and `build-engine`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.table import Table

from repotool.console import show, stderr, stdout
from repotool.engine.progress import Progress
from repotool.units import format_size

_MOST_LAYERS_LISTED = 40
_SYNTHETIC = "The samples were SYNTHETIC, so this says little about real inputs: give --calibration to prove accuracy."


class _Bars(Progress):
    """Where stderr is no terminal, one line for each stage."""

    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._announced: set[str] = set()

    def update(self, stage: str, done: int, total: int) -> None:
        if not stderr.is_terminal and stage not in self._announced:
            self._announced.add(stage)
            stderr.print(f"{stage}...")
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage, total=total)
        self._bars.update(self._tasks[stage], completed=done)
        if done >= total:
            self._bars.remove_task(self._tasks.pop(stage))


@contextmanager
def progress_bars() -> Iterator[Progress]:
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = label, rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), rich.progress.TimeRemainingColumn()
    with rich.progress.Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bars:
        yield _Bars(bars)


def print_quantization(result: Mapping[str, Any]) -> None:
    left, share = result["float_layers"], result["quantized_weight_share"]
    rest = f", the rest in {result['base_precision'].upper()}" * (result["base_precision"] != result["precision"])
    weights = "" if share is None else f", holding {share:.1%} of the layers' weights"
    stdout.print(
        f"{result['precision'].upper()} in {result['layers'] - len(left)} of {result['layers']} layers{weights}{rest}."
    )
    for layer in left[:_MOST_LAYERS_LISTED]:
        stdout.print(f"  left in float: {layer['name']} ({layer['weights']:,} weights; {layer['reason']})")
    if left[_MOST_LAYERS_LISTED:]:
        stdout.print(f"  and {len(left) - _MOST_LAYERS_LISTED} more, which --format json lists")
    stdout.print(f"Size: {format_size(result['source_bytes'])} -> {format_size(result['result_bytes'])}")
    samples = result["samples"]
    stdout.print(
        f"\nAccuracy of the graph on {samples['held_out']} held-out samples ({samples['calibration']} others "
        f"calibrated, {samples['tuning']} chose the layers):"
    )
    print_verdict(result)


def print_verdict(verdict: Mapping[str, Any]) -> None:
    table = Table("output", "cosine", "worst", "largest error", "top-1", "decided top-1", box=None)
    for column in table.columns:
        column.overflow = "fold"
    for name, output in verdict["outputs"].items():
        decided = output["decided_top1_agreement"]
        table.add_row(
            name,
            _figure(output["cosine"], ".5f"),
            _figure(output["worst_cosine"], ".5f"),
            _figure(output["largest_error"], ".3g"),
            _figure(output["top1_agreement"], ".1%"),
            "no classifier" if decided is None else f"{decided:.1%} of {output['decided_answers']}",
        )
    show(table)
    limits = verdict["thresholds"]
    if verdict["passed"]:
        stdout.print(
            f"The gate passed: it asks a cosine of {limits['cosine']:g}, and of a classifier a decided top-1 of "
            f"{limits['top1']:.1%}."
        )
    for fault in verdict["faults"]:
        stdout.print(f"The gate FAILED: {fault}.")
    if verdict["synthetic_data"]:
        stdout.print(_SYNTHETIC)


def print_refusal(consequence: str) -> None:
    stderr.print(
        f"The accuracy is gone, so {consequence}. Try a higher precision, more samples, or a lower --min-quantized; "
        "if this loss is acceptable, say so with --min-cosine or --min-top1."
    )


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)

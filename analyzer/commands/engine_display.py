"""The results of `quantize` and `build-engine`."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from repotool.errors import ExitStatus
from repotool.output.console import show, stderr, stdout
from repotool.quantize.measures import Measure, Verdict
from repotool.units import format_size

_MOST_LAYERS_LISTED = 40
_SYNTHETIC = "The samples were SYNTHETIC, so this says little about real inputs: give --calibration to prove accuracy."


def print_quantization(result: Mapping[str, Any]) -> None:
    left, share = result["float_layers"], result["quantized_weight_share"]
    rest = (
        "" if result["base_precision"] == result["precision"] else f", the rest in {result['base_precision'].upper()}"
    )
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
    if task := verdict.get("task"):  # An older engine's record has none.
        for measure in (Measure(**each) for each in (task["agreement"], task["accuracy"]) if each):
            stdout.print(f"{task['output']}: {measure}, the 95% interval of {measure.samples} samples.")
        if task["verdict"] == Verdict.FAILED and verdict["passed"]:
            stdout.print("WARNING: in the task's own terms it has lost accuracy, though it is within the limits below.")
        if task["note"]:
            stdout.print(task["note"])
    if verdict.get("inconclusive"):
        stdout.print(f"INCONCLUSIVE: {verdict['inconclusive']}. Give more.")
    elif verdict["passed"]:
        stdout.print(
            f"The gate passed: it asks a cosine of {limits['cosine']:g}, and of a classifier a decided top-1 of "
            f"{limits['top1']:.1%}."
        )
    for fault in verdict["faults"]:
        stdout.print(f"The gate FAILED: {fault}.")
    if verdict["synthetic_data"]:
        stdout.print(_SYNTHETIC)


def print_refusal(verdict: Mapping[str, Any], consequence: str) -> ExitStatus:
    if verdict.get("inconclusive"):
        stderr.print(f"The accuracy is not proved, so {consequence}. Give a few hundred samples.")
        return ExitStatus.INCONCLUSIVE
    stderr.print(
        f"The accuracy is gone, so {consequence}. Try a higher precision, more samples, or a lower --min-quantized; "
        "if this loss is acceptable, say so with --min-cosine or --min-top1."
    )
    return ExitStatus.FAILED


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)

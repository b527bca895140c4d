"""What a gate asks for. A flag comes first, then `[gate.models.NAME]` in repotool.toml, then `[gate]`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from analyzer.checks.selection import Selection
from perf.slo import Objective, parse_objectives
from perf.workload import InputChoice
from repotool.cloud import is_url
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import RepotoolError
from repotool.repository import model_folders
from repotool.settings import SETTINGS_FILE, check_keys, read_table
from repotool.spelling import did_you_mean
from repotool.units import parse_duration, parse_size

DEFAULT_SLOWDOWN = "15%"
DEFAULT_BUDGET = "2min"
DEFAULT_DURATION = "5s"
_PERCENTILES = ("p50", "p95", "p99")
_TABLE: Any = dict  # Whose keys are checked in their turn.
_MODEL_KEYS = {
    **dict.fromkeys(
        [*(f"slo_{each}" for each in _PERCENTILES), "duration", "max_slowdown", "budget", "input_data"], str
    ),
    "rate": float,
    "shapes": list[str],
}
_KEYS = {**_MODEL_KEYS, "baseline": str, "max_gpu_memory": str, "skip": list[str], "models": dict[str, _TABLE]}


class Part(StrEnum):
    VALIDATE = "validate"
    CONTRACT = "contract"
    GOLDENS = "goldens"
    SLO = "slo"
    GPU_MEMORY = "gpu-memory"
    REGRESSION = "regression"


@dataclass(frozen=True)
class ModelSettings:
    rate: float | None
    objectives: list[Objective]
    duration_s: float
    max_slowdown: float  # 0.15 for 15%.
    budget_s: float
    inputs: InputChoice | None  # None for those of the goldens.


@dataclass(frozen=True)
class GateSettings:
    models: Mapping[str, ModelSettings]  # Those that are measured.
    baseline: str | None
    max_gpu_memory: int | None
    skip: frozenset[Part]


def read_gate_settings(selection: Selection, flags: Mapping[str, Any]) -> GateSettings:
    """`flags` has the keys of the table, with None for what was not typed."""
    root, typed = selection.root, {key: value for key, value in flags.items() if value is not None}
    table = _anchored(read_table(root, "gate", _KEYS), root)
    own = {name: _anchored(entry, root) for name, entry in table.get("models", {}).items()}
    present = [folder.name for folder in model_folders(root)] if own else []
    for name, entry in own.items():
        where = f"{root / SETTINGS_FILE}: [gate.models.{name}]"
        if name not in present:
            raise RepotoolError(f"{where} names no model.", did_you_mean(name, present))
        check_keys(entry, _MODEL_KEYS, where)
    names = [model.name for model in selection.models if model.name in selection.entries or model.name in own]
    models = {name: _model_settings(name, {**table, **own.get(name, {}), **typed}) for name in names}
    given = {key for source in (table, typed, *own.values()) for key in source}
    if "rate" in given and not any(key.startswith("slo_") for key in given):
        raise RepotoolError("The rate has no SLO to go with it.", "Add a limit, such as --slo-p95 50ms.")
    cap = typed.get("max_gpu_memory", table.get("max_gpu_memory"))
    return GateSettings(
        models=models,
        baseline=typed.get("baseline", table.get("baseline")) or None,
        max_gpu_memory=None if cap is None else parse_size(cap, "--max-gpu-memory"),
        skip=frozenset([*(_part(name, root) for name in table.get("skip", [])), *typed.get("skip", [])]),
    )


def _anchored(table: Mapping[str, Any], root: Path) -> dict[str, Any]:
    """Paths in the file start from its own folder."""
    anchored = dict(table)
    if isinstance(data := table.get("input_data"), str):
        anchored["input_data"] = str(root / data)
    if isinstance(baseline := table.get("baseline"), str) and baseline and not is_url(baseline):
        anchored["baseline"] = str(root / baseline) if (root / baseline).is_dir() else baseline
    return anchored


def _part(name: str, root: Path) -> Part:
    try:
        return Part(name.lower().replace("_", "-"))
    except ValueError:
        cause = f"{root / SETTINGS_FILE}: [gate] skips {name!r}, which is no check."
        raise RepotoolError(cause, did_you_mean(name, map(str, Part))) from None


def _model_settings(name: str, values: Mapping[str, Any]) -> ModelSettings:
    limits = {each: [values[f"slo_{each}"]] for each in _PERCENTILES if f"slo_{each}" in values}
    objectives, rate = parse_objectives(limits, [name]), values.get("rate")
    if objectives and rate is None:
        raise RepotoolError(
            f"The SLO of {name!r} has no rate, and latency depends on it.", "Add --rate, or rate = 100 in the settings."
        )
    if rate is not None and not 0 < rate < math.inf:
        raise RepotoolError(f"--rate {rate} is not a rate.", "Give requests per second, such as 100.")
    path, shapes = values.get("input_data"), parse_shape_ranges(values.get("shapes", []))
    if path and not Path(path).is_file():
        raise RepotoolError(f"{path} does not exist.", "Fix input_data, or leave it out to send the goldens' inputs.")
    return ModelSettings(
        rate=rate,
        objectives=objectives,
        duration_s=parse_duration(values.get("duration", DEFAULT_DURATION), "--duration"),
        max_slowdown=_parse_share(values.get("max_slowdown", DEFAULT_SLOWDOWN)),
        budget_s=parse_duration(values.get("budget", DEFAULT_BUDGET), "--budget"),
        inputs=InputChoice(Path(path) if path else None, shapes) if path or shapes else None,
    )


def _parse_share(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*%\s*", text)
    if not match or not float(match[1]):
        raise RepotoolError(f"--max-slowdown {text!r} is not understood.", "Write a percentage above 0, such as 15%.")
    return float(match[1]) / 100

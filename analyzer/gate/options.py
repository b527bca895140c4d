"""What a gate asks for. A flag comes first, then `[gate.models.NAME]` in repotool.toml, then `[gate]`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from analyzer.checks.selection import Selection
from perf.slo import Objective, parse_objectives
from perf.workload import InputChoice
from repotool.data.synthetic import parse_shape_ranges
from repotool.errors import RepotoolError
from repotool.repository import model_folders
from repotool.settings import SETTINGS_FILE, Settings
from repotool.spelling import did_you_mean
from repotool.units import parse_duration, parse_percentage, parse_size

DEFAULT_SLOWDOWN = "15%"
DEFAULT_BUDGET = "2min"
DEFAULT_DURATION = "5s"
_PERCENTILES = ("p50", "p95", "p99")


class GateCheck(StrEnum):
    VALIDATE = "validate"
    CONTRACT = "contract"
    GOLDENS = "goldens"
    SLO = "slo"
    GPU_MEMORY = "gpu-memory"
    REGRESSION = "regression"


@dataclass(frozen=True)
class GateLoadOptions:
    rate: float | None
    objectives: list[Objective]
    duration_s: float
    max_slowdown: float  # 0.15 for 15%.
    budget_s: float
    inputs: InputChoice | None  # None for those of the goldens.


@dataclass(frozen=True)
class GateOptions:
    models: Mapping[str, GateLoadOptions]  # Those that are measured.
    baseline: str | None
    max_gpu_memory: int | None
    skip: frozenset[GateCheck]
    removed: frozenset[str]  # Models of the baseline that are meant to be gone.


def make_gate_options(selection: Selection, settings: Settings) -> GateOptions:
    own = settings.get("models", {})
    present = [folder.name for folder in model_folders(settings.root)] if own else []
    if unknown := next((name for name in own if name not in present), None):
        where = f"{settings.root / SETTINGS_FILE}: [gate.models.{unknown}]"
        raise RepotoolError(f"{where} names no model.", did_you_mean(unknown, present))
    names = [model.name for model in selection.models if model.name in selection.entries or model.name in own]
    models = {name: _load_options(name, settings.for_model(name)) for name in names}
    cap = settings.get("max_gpu_memory")
    options = GateOptions(
        models=models,
        baseline=_baseline(settings),
        max_gpu_memory=None if cap is None else parse_size(cap, settings.source("max_gpu_memory")),
        skip=frozenset(_parse_check(name, settings.root) for name in settings.combined("skip")),
        removed=frozenset(settings.combined("removed")),
    )
    _refuse_unread_files(selection)
    _refuse_idle_settings(options, settings)
    return options


def _refuse_unread_files(selection: Selection) -> None:
    read = selection.root / SETTINGS_FILE
    folders = [model.folder for model in selection.models]
    folders += [] if read.exists() else [selection.root.resolve().parent]
    for path in (folder / SETTINGS_FILE for folder in folders):
        if path.is_file() and b"[gate" in path.read_bytes() and not (read.exists() and read.samefile(path)):
            raise RepotoolError(f"{path} is not read: settings belong at the repository's root.", f"Move it to {read}.")


def _refuse_idle_settings(options: GateOptions, settings: Settings) -> None:
    """The file may hold what only some runs use, such as a limit for a baseline that CI names. A flag may not."""
    own = settings.get("models", {})
    keys = {*settings.flags, *settings.stored}.union(*own.values())
    idle = [name for name, each in options.models.items() if "rate" in own.get(name, ()) and not each.objectives]
    if idle or ("rate" in keys and not any(key.startswith("slo_") for key in keys)):
        whose = f" of {idle[0]!r}" if idle else ""
        raise RepotoolError(f"The rate{whose} has no SLO to go with it.", "Add a limit, such as --slo-p95 50ms.")
    has_slo = GateCheck.SLO in options.skip or any(each.objectives for each in options.models.values())
    has_baseline = GateCheck.REGRESSION in options.skip or bool(options.baseline)
    has_load = has_slo or has_baseline or options.max_gpu_memory is not None
    needs = {
        **dict.fromkeys(["rate", "duration"], None if has_slo else "an SLO, such as --slo-p95 50ms"),
        **dict.fromkeys(["max_slowdown", "budget", "removed"], None if has_baseline else "a --baseline"),
        **dict.fromkeys(["input_data", "shapes"], None if has_load else "an SLO or a --baseline"),
    }
    for key in settings.flags:
        if needed := needs.get(key):
            raise RepotoolError(f"{settings.source(key)} does nothing without {needed}.", "Add that, or drop the flag.")


def _baseline(settings: Settings) -> str | None:
    """It is a path only if there is such a folder."""
    text, path = settings.get("baseline"), settings.path("baseline")
    return str(path) if path and path.is_dir() and "baseline" not in settings.flags else text or None


def _parse_check(name: str, root: Path) -> GateCheck:
    try:
        return GateCheck(name.lower().replace("_", "-"))
    except ValueError:
        cause = f"{root / SETTINGS_FILE}: [gate] skips {name!r}, which is no check."
        raise RepotoolError(cause, did_you_mean(name, map(str, GateCheck))) from None


def _load_options(name: str, settings: Settings) -> GateLoadOptions:
    objectives = parse_objectives({each: settings.as_list(f"slo_{each}") for each in _PERCENTILES}, [name])
    rate = settings.get("rate")
    if objectives and rate is None:
        raise RepotoolError(
            f"The SLO of {name!r} has no rate, and latency depends on it.", "Add --rate, or rate = 100 in the settings."
        )
    if rate is not None and not 0 < rate < math.inf:
        raise RepotoolError(
            f"{settings.source('rate')} {rate} is not a rate.", "Give requests per second, such as 100."
        )
    path, shapes = settings.path("input_data"), parse_shape_ranges(settings.as_list("shapes"))
    if path and not path.is_file():
        raise RepotoolError(f"{path} does not exist.", "Fix input_data, or leave it out to send the goldens' inputs.")
    slowdown = parse_percentage(settings.get("max_slowdown", DEFAULT_SLOWDOWN), settings.source("max_slowdown"))
    if not slowdown:
        raise RepotoolError(f"{settings.source('max_slowdown')} is 0%.", "Write a percentage above 0, such as 15%.")
    return GateLoadOptions(
        rate=rate,
        objectives=objectives,
        duration_s=parse_duration(settings.get("duration", DEFAULT_DURATION), settings.source("duration")),
        max_slowdown=slowdown,
        budget_s=parse_duration(settings.get("budget", DEFAULT_BUDGET), settings.source("budget")),
        inputs=InputChoice(path, shapes) if path or shapes else None,
    )

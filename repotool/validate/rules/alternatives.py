"""The configs in `configs/`, among which `--model-config-name` chooses."""

from collections.abc import Iterable
from dataclasses import replace

from repotool.repository.diagnostics import Diagnostic
from repotool.repository.folders import list_folder
from repotool.repository.model import Model
from repotool.spelling import near_miss
from repotool.validate.rule import NOTE, WARNING, Diagnostics, Rule

BROKEN_ALTERNATIVE = Rule(
    "broken-alternative",
    WARNING,
    "A config in `configs/` has an error. Triton reads it only when started with `--model-config-name`.",
    "Validate with that `--model-config-name`, and fix what it reports.",
)
CONFIG_FALLBACK = Rule(
    "config-fallback",
    NOTE,
    "The model has configs in `configs/`, but none of the name given, so Triton silently uses `config.pbtxt`.",
    "Check the name.",
)


def alternative_names(model: Model) -> list[str]:
    files = list_folder(model.folder / "configs").files
    return [name.removesuffix(".pbtxt") for name in files if name.endswith(".pbtxt") and name != ".pbtxt"]


def check_fallback(model: Model) -> Diagnostics:
    chosen, names = model.options.config_name, alternative_names(model)
    if chosen and names and chosen not in names:
        near = near_miss(chosen, names)
        message = f"There is no configs/{chosen}.pbtxt, so config.pbtxt was checked."
        yield CONFIG_FALLBACK.at(model, model.folder / "configs", message, f"Did you mean '{near}'?" if near else "")


def as_alternative(name: str, errors: Iterable[Diagnostic]) -> Diagnostics:
    for error in errors:
        message = f"With --model-config-name {name}: {error.message}"
        yield replace(error, code=BROKEN_ALTERNATIVE.code, severity=WARNING, message=message)

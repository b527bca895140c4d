"""Setting a drill up: a scratch repository, a server that follows it, and traffic."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from analyzer.checks.result import OnStatus
from analyzer.checks.stage import Served, describe_served
from analyzer.drill.rollout import Rollout, place_file
from analyzer.drill.steps import POLL_S, Drill
from analyzer.drill.watch import watching
from analyzer.golden.cases import Case
from analyzer.golden.playing import play_alone
from analyzer.golden.reading import find_golden_file
from analyzer.golden.requests import DEFAULT_COUNT, RequestChoice, cases_from_file, synthetic_cases
from analyzer.subject import table_sizes
from analyzer.targets.choice import TargetChoice
from analyzer.targets.links import link_repository
from analyzer.targets.local import local_target
from repotool.config import render_config
from repotool.config.devices import moved_to_cpu
from repotool.errors import RepotoolError
from repotool.repository import Model
from repotool.repository.model import CONFIG_FILE
from repotool.spelling import did_you_mean


class ControlMode(StrEnum):
    POLL = "poll"
    EXPLICIT = "explicit"


@dataclass(frozen=True)
class DrillPlan:
    models: Sequence[Model]  # The one that gets the traffic, then those that it calls.
    member: str | None
    target: TargetChoice
    mode: ControlMode
    strict_readiness: bool
    requests: RequestChoice
    rate: float
    timeout_s: float


@contextmanager
def open_drill(plan: DrillPlan, scratch: Path, log: Path, on_status: OnStatus) -> Iterator[Drill]:
    choice, entry, changed = plan.target, plan.models[0], _model_to_change(plan)
    repository, moves = scratch / "repository", choice.on_cpu and choice.kind == "triton"
    link_repository(plan.models, repository)
    configs = {model.name: moved_to_cpu(model.written) if moves else model.written for model in plan.models}
    for name, config in configs.items() if moves else ():
        place_file(repository / name / CONFIG_FILE, render_config(config), scratch)
    rollout = Rollout(changed, configs[changed.name], repository, scratch)
    polls = plan.mode is ControlMode.POLL
    flags = [f"--repository-poll-secs={POLL_S}"] if polls else ["--load-model=*"]
    control = [f"--model-control-mode={plan.mode}", f"--strict-readiness={str(plan.strict_readiness).lower()}", *flags]
    on_status("Starting the server")
    with local_target(choice.kind, repository, choice.protocol, choice.on_cpu, log, control) as target:
        target.wait_until_live()
        served = describe_served(target.client, entry.name, [model.name for model in plan.models[1:]])
        with watching(served, _traffic(served, plan), plan.rate) as watch:
            yield Drill(target, entry.name, rollout, watch, polls, plan.timeout_s, on_status)


def _model_to_change(plan: DrillPlan) -> Model:
    """An ensemble has no file to corrupt. Of its members, the largest takes longest to replace."""
    for model in plan.models:
        model.require_loadable()
    files = {model.name: file for model in plan.models if (file := model.versions[-1].file)}
    if not files:
        raise RepotoolError(f"{plan.models[0].name!r} has no model file that a drill could corrupt.")
    if plan.member and plan.member not in files:
        cause = f"--member {plan.member!r} is no member with a file."
        raise RepotoolError(cause, did_you_mean(plan.member, files))
    name = plan.member or plan.models[0].name
    name = name if name in files else max(files, key=lambda each: _size(files[each].parent))
    return next(model for model in plan.models if model.name == name)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _traffic(served: Served, plan: DrillPlan) -> list[Case]:
    """The user's data, or else the goldens' requests, or else synthetic ones. Each is tried first."""
    entry, choice = plan.models[0], plan.requests
    file = None if choice.path or choice.shapes else find_golden_file(entry)
    cases = list(file.read(served.interface).cases) if file else []
    if not cases:
        source = (
            cases_from_file(served.interface, choice)
            if choice.path
            else synthetic_cases(served.interface, choice, table_sizes(entry, plan.models), signed=False)
        )
        cases = list(itertools.islice(source, DEFAULT_COUNT))
    for case in cases:
        if error := next((answer.error for answer in play_alone(served, case) if answer.error), None):
            raise RepotoolError(
                f"{entry.name!r} refused {case.name!r}: {error}",
                "Give real inputs with --input-data, or record goldens.",
            )
    return cases

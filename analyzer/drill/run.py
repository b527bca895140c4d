"""Setting a drill up: a scratch repository, a server that follows it, and traffic."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from analyzer.checks.server import Served, describe_served
from analyzer.drill.rollout import Rollout
from analyzer.drill.steps import POLL_S, Drill
from analyzer.drill.watch import watching
from analyzer.golden.cases import Case
from analyzer.golden.playing import play_alone
from analyzer.golden.reading import find_golden_file
from analyzer.golden.requests import DEFAULT_COUNT, RequestOptions, cases_from_file, synthetic_cases
from analyzer.subject import table_sizes
from analyzer.targets.choice import TargetChoice
from analyzer.targets.links import link_repository
from analyzer.targets.local import local_target
from embedded_server.options import ControlMode
from repotool.errors import RepotoolError
from repotool.output.progress import Progress
from repotool.repository import Model
from repotool.repository.folders import folder_bytes
from repotool.spelling import did_you_mean


@dataclass(frozen=True)
class DrillOptions:
    models: Sequence[Model]  # The one that gets the traffic, then those that it calls.
    member: str | None
    target: TargetChoice
    mode: ControlMode
    strict_readiness: bool
    requests: RequestOptions
    rate: float
    timeout_s: float


@contextmanager
def open_drill(options: DrillOptions, scratch: Path, log: Path, progress: Progress) -> Iterator[Drill]:
    choice, entry, changed = options.target, options.models[0], _model_to_change(options)
    repository = scratch / "repository"
    link_repository(options.models, repository, choice.on_cpu)
    rollout = Rollout(changed, repository, scratch)
    polls = options.mode is ControlMode.POLL
    control = [f"--model-control-mode={options.mode}", f"--strict-readiness={str(options.strict_readiness).lower()}"]
    control.append(f"--repository-poll-secs={POLL_S}" if polls else "--load-model=*")
    with local_target(choice.kind, repository, choice.protocol, choice.on_cpu, log, control) as target:
        with progress.step("Starting the server"):
            target.wait_until_live()
        served = describe_served(target.client, entry.name, [model.name for model in options.models[1:]])
        with watching(served, _traffic(served, options), options.rate) as watch:
            yield Drill(target, entry.name, rollout, watch, polls, options.timeout_s, progress)


def _model_to_change(options: DrillOptions) -> Model:
    """An ensemble has no file to corrupt. Of its members, the largest takes longest to replace."""
    for model in options.models:
        model.require_loadable()
    files = {model.name: file for model in options.models if (file := model.versions[-1].file)}
    if not files:
        raise RepotoolError(f"{options.models[0].name!r} has no model file that a drill could corrupt.")
    if options.member and options.member not in files:
        cause = f"--member {options.member!r} is no member with a file."
        raise RepotoolError(cause, did_you_mean(options.member, files))
    name = options.member or options.models[0].name
    name = name if name in files else max(files, key=lambda each: folder_bytes(files[each].parent))
    return next(model for model in options.models if model.name == name)


def _traffic(served: Served, options: DrillOptions) -> list[Case]:
    """The user's data, or else the goldens' requests, or else synthetic ones. Each is tried first."""
    entry, choice = options.models[0], options.requests
    file = None if choice.path or choice.shapes else find_golden_file(entry)
    cases = file.read(served.interface).for_load if file else []
    if not cases:
        source = (
            cases_from_file(served.interface, choice)
            if choice.path
            else synthetic_cases(served.interface, choice, table_sizes(entry, options.models), signed=False)
        )
        cases = list(itertools.islice(source, DEFAULT_COUNT))
    for case in cases:
        if error := next((answer.error for answer in play_alone(served, case) if answer.error), None):
            raise RepotoolError(
                f"{entry.name!r} refused {case.name!r}: {error}",
                "Give real inputs with --input-data, or record goldens.",
            )
    return cases

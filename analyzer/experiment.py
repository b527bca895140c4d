"""Setting up an analysis: the target, the load, and what can be tuned. Only here do language models differ."""

import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from analyzer.candidate import Candidate, Fields
from analyzer.preprocessing import examples_for
from analyzer.question import Question
from analyzer.result import ConfigChange, Setup, unified_diff
from analyzer.subject import Subject, table_sizes
from analyzer.targets.base import Target
from analyzer.targets.choice import TargetChoice, open_target
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.budget import Budget
from analyzer.tuning.constants import LONG, SHORT
from analyzer.tuning.context import SearchOptions
from analyzer.tuning.engine import EngineSpace, LimitChoices, find_engine
from analyzer.tuning.harness import BatchingHarness, EngineHarness, Harness
from analyzer.tuning.lengths import Lengths, trace_lengths
from analyzer.tuning.model_space import ModelSpace, listed_space, model_space
from analyzer.tuning.routes import Route, route_of
from analyzer.tuning.search import SimulatorFactory
from analyzer.tuning.simulator import Traffic
from analyzer.tuning.space import Narrowing, Space
from analyzer.tuning.timing import build_simulator
from analyzer.tuning.tunable import Tunable
from embedded_server.scheduling.settings import has_fixed_shapes
from perf.hardware import describe_hardware
from perf.measurement import Measurement
from perf.members import Ensembles
from perf.meter import Load, Meter, MeterOptions
from perf.streams.meter import StreamMeter
from perf.streams.prompts import PromptChoice
from perf.workload import InputChoice, build_workload, describe_model
from repotool.config import rewrite_config
from repotool.config.devices import asks_for_gpu, moved_to_cpu
from repotool.errors import RepotoolError
from repotool.processes import usable_cores
from repotool.repository import Model


@dataclass(frozen=True)
class TensorOptions:
    inputs: Mapping[str, InputChoice]  # For each model that gets traffic.
    narrowing: Narrowing
    # By model, values for any fields of its config. Given any, the sweep keeps to them and to `narrowing`.
    choices: Mapping[str, Sequence[Fields]] = field(default_factory=dict)


@dataclass(frozen=True)
class StreamOptions:
    prompts: PromptChoice
    limits: LimitChoices


@dataclass(frozen=True)
class Experiment:
    subject: Subject
    question: Question
    target: TargetChoice
    load: TensorOptions | StreamOptions
    options: SearchOptions
    budget: Budget
    out: Path
    storage: str | None = None
    command: str | None = None
    log_name: str = "server.log"

    @property
    def input_files(self) -> list[Path]:
        if isinstance(self.load, TensorOptions):
            return [path for choice in self.load.inputs.values() for path in choice.paths]
        return [self.load.prompts.path] if self.load.prompts.path else []

    @property
    def values(self) -> object:
        """What the user chose, beside the question and the files."""
        if isinstance(self.load, TensorOptions):
            extras = self.load.choices, self.options.concurrency
            return (self.load.narrowing, extras) if any(extras) else self.load.narrowing
        return replace(self.load, prompts=replace(self.load.prompts, path=None))


@dataclass(frozen=True)
class Rig:
    """A running target, ready for a search."""

    harness: Harness
    space: Space
    setup: Setup
    config_changes: Callable[[Candidate], dict[str, ConfigChange]]
    build_simulator: SimulatorFactory | None = None
    cautions: Sequence[str] = ()


def set_up(experiment: Experiment, stack: ExitStack) -> Rig:
    if isinstance(experiment.load, StreamOptions):
        rig = _set_up_streams(experiment, experiment.load, stack)
    else:
        rig = _set_up_tensors(experiment, experiment.load, stack)
    if experiment.question.max_gpu_memory_mib and rig.setup.device != "gpu":
        raise RepotoolError("--max-gpu-memory can't be checked, since nothing runs on a GPU.", "Drop the option.")
    return rig


def _set_up_tensors(experiment: Experiment, load: TensorOptions, stack: ExitStack) -> Rig:
    """Serve the user's own configs first: only the server knows for sure how it completes them."""
    models, entries, question = experiment.subject.models, experiment.subject.entries, experiment.question
    target = _open(experiment, models, stack)
    configs = {model.name: model.written for model in models}
    target.deploy(configs)
    tunables = {each.name: Tunable(each, target.served_config(each.name)) for each in models if not each.is_ensemble}
    workloads = [
        replace(
            build_workload(
                describe_model(target.client, entry.name),
                load.inputs[entry.name],
                table_sizes(entry, models),
                partial(examples_for, experiment.subject.repository / entry.name),
            ),
            share=question.shares[entry.name],
        )
        for entry in entries
    ]
    meter = stack.enter_context(Meter(target.endpoint, workloads, MeterOptions(gpu_probe=target.gpu_probe)))
    on_gpu = any(
        each.on_gpu and (each.model.spec.computes_on_gpu or asks_for_gpu(each.model.written))
        for each in tunables.values()
    )
    on_gpu = on_gpu or (
        any(each.chooses_device for each in tunables.values()) and bool(_is_seen_on_gpu(target, meter.measure))
    )
    rows = max(statistics.median_low(workload.rows) for workload in workloads)
    most_rows = max(max(workload.rows) for workload in workloads)
    routes = {entry.name: route_of(entry, {model.name: model for model in models}) for entry in entries}
    lengths = {
        each.model.name: trace_lengths(
            each, [tunables[visit.model].served for visit in routes[each.model.name]], Ensembles.on(target.client), rows
        )
        for each in workloads
    }
    harness = BatchingHarness(target, meter.measure, configs, on_gpu, tunables, workloads, routes, lengths, rows)
    space = BatchingSpace(
        {name: _model_space(each, experiment, load, most_rows) for name, each in tunables.items()}, rows
    )
    traffic = _traffic(routes, list(lengths.values()), tunables, rows)

    def config_changes(candidate: Candidate) -> dict[str, ConfigChange]:
        changes = {}
        for model in models:
            config = (
                tunables[model.name].config(candidate.settings[model.name]) if model.name in tunables else model.written
            )
            # `--device cpu` shows only where the config asked for a GPU, or where the placement changes.
            text = rewrite_config(
                model.text, moved_to_cpu(config) if target.on_cpu and asks_for_gpu(config) else config
            )
            changes[model.name] = ConfigChange(text, unified_diff(model.text, text, f"{model.name}/config.pbtxt"))
        return changes

    setup = _describe(target, on_gpu, {workload.model.name: workload.description for workload in workloads}, rows)
    swept = {(name, path) for name, model in space.models.items() for each in model.listed for path, _ in each.fields}
    cautions = [
        f"{path} may have no effect on {name}: {reason}."
        for name, path in sorted(swept)
        if (reason := tunables[name].why_ignored(path, target.kind == "embedded"))
    ]
    # The simulator has no sequence batcher, sees no other fields, and knows a closed loop only when it saturates.
    is_blind = any(workload.model.stateful for workload in workloads) or swept or experiment.options.concurrency
    simulator = None if is_blind else partial(build_simulator, question, space, harness, traffic)
    return Rig(harness, space, setup, config_changes, simulator, cautions)


def _set_up_streams(experiment: Experiment, load: StreamOptions, stack: ExitStack) -> Rig:
    """A running server is measured as it is, since the load API can't change an engine's arguments."""
    models, choice, name = experiment.subject.models, experiment.target, experiment.subject.entries[0].name
    engine, engine_file, served = None if choice.endpoint else find_engine(models), None, models
    if not experiment.question.objectives and not experiment.question.rate_rps:
        raise RepotoolError(
            "A language model's rate depends on how long its users will wait, and no SLO was given.",
            "Give limits such as --slo-ttft-p95 500ms --slo-itl-p95 50ms.",
        )
    if engine:
        copy, engine_file = engine.copy_to(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repotool-"))))
        served = [copy if each is engine.model else each for each in models]
    elif load.limits != LimitChoices():
        raise RepotoolError(
            "The engine's limits can be changed only for a vLLM or LLM API model, on a server that analyze starts.",
            "Drop --max-sequences and --max-batched-tokens.",
        )
    target, configs = _open(experiment, served, stack), {model.name: model.written for model in models}
    if not choice.endpoint:
        target.deploy(configs)
    model, options = describe_model(target.client, name), MeterOptions(gpu_probe=target.gpu_probe)
    meter = stack.enter_context(
        StreamMeter(target.endpoint, model, load.prompts, experiment.question.objectives, options)
    )
    seen = _is_seen_on_gpu(target, meter.measure)
    # Where nothing can be seen: Triton's own engines run only on GPUs.
    on_gpu = target.client.server_metadata().get("name") == "triton" if seen is None else seen
    space = EngineSpace(engine.own if engine else None, load.limits, engine.fewest_batched_tokens if engine else 1)

    def config_changes(candidate: Candidate) -> dict[str, ConfigChange]:
        changes = {each.name: ConfigChange(each.text, "") for each in models}
        if engine and candidate.limits:
            text, place = engine.text(candidate.limits), engine.file.path.relative_to(engine.model.folder).as_posix()
            diff = unified_diff(engine.file.text, text, f"{engine.model.name}/{place}")
            changes[engine.model.name] = ConfigChange(engine.model.text, diff, {place: text})
        return changes

    harness = EngineHarness(target, meter.measure, configs, on_gpu, engine, engine_file, space.own)
    return Rig(harness, space, _describe(target, on_gpu, {name: meter.prompts.description}, 1), config_changes)


def _open(experiment: Experiment, models: Sequence[Model], stack: ExitStack) -> Target:
    return stack.enter_context(open_target(experiment.target, models, experiment.out / experiment.log_name))


def _is_seen_on_gpu(target: Target, measure: Callable[[Load], Measurement]) -> bool | None:
    """For code that chooses its own device, wherever it was placed. None where there is no way to see."""
    if target.on_cpu or target.has_loaded_cuda() is False:
        return False
    use = measure(Load(1.0, concurrency=2, timeout=300)).gpu if target.gpu_probe else None  # NVML averages over 1 s.
    if use is None:
        return None if target.kind == "remote" else False
    return use.utilization != 0 and use.memory_mib != 0


def _describe(target: Target, on_gpu: bool, inputs: dict[str, str], rows: int) -> Setup:
    server = target.client.server_metadata()
    name, device = f"{server.get('name')} {server.get('version')}", "gpu" if on_gpu else "cpu"
    return Setup(target.kind, name, target.endpoint.protocol.value, device, describe_hardware(), inputs, rows)


def _model_space(tunable: Tunable, experiment: Experiment, load: TensorOptions, rows: int) -> ModelSpace:
    """A member must take as many rows as its ensemble does, and a script may send its callee any number."""
    subject, name = experiment.subject, tunable.model.name
    ensembles = [each.config.max_batch_size for each in subject.models if name in each.member_names]
    is_called_by_code = not ensembles and name not in experiment.question.shares
    least = max(rows, tunable.served.max_batch_size if is_called_by_code else 0, *ensembles)
    if load.choices:
        return listed_space(tunable, load.choices.get(name, [()]), load.narrowing, least)
    return model_space(tunable, load.narrowing, None if experiment.target.endpoint else usable_cores(), least)


def _traffic(
    routes: Mapping[str, Route], traced: Sequence[Lengths], tunables: Mapping[str, Tunable], rows: int
) -> Traffic:
    relative = {name: (each, each.relative(name)) for each in traced for name in each.elements}
    return Traffic(
        routes,
        {name: keys for each in traced for name, keys in each.shape_keys.items()},
        rows,
        {name: each.copies for name, each in tunables.items()},
        {name for name, each in tunables.items() if has_fixed_shapes(each.model.config)},
        {name: own for name, (_, own) in relative.items()},
        {name: (own[each.at(SHORT)], own[each.at(LONG)]) for name, (each, own) in relative.items()},
    )

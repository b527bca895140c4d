"""One analysis from start to end: set up a target and a study, search, and gather the result."""

import hashlib
import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import ceil
from pathlib import Path

from analyzer.findings import explain
from analyzer.question import Question
from analyzer.result import FORMAT_VERSION, Best, ConfigChange, Outcome, Result, Setup, Trial, unified_diff
from analyzer.search.bench import Bench
from analyzer.search.budget import Budget
from analyzer.search.confirmation import Winner
from analyzer.search.digest import content_digest
from analyzer.search.routes import route_of
from analyzer.search.setting import Tunable
from analyzer.search.simulator import Simulator
from analyzer.search.space import Narrowing, Space, build_space
from analyzer.search.study import Study, open_storage, sqlite_url
from analyzer.search.survey import Survey
from analyzer.search.sweep import Sweep
from analyzer.subject import Subject, table_sizes
from analyzer.targets.base import Target
from analyzer.targets.choice import TargetChoice, open_target
from perf.hardware import describe_hardware
from perf.limit import rate_of
from perf.meter import Meter, MeterOptions
from perf.workload import InputChoice, Workload, build_workload, describe_model, shape_key
from repotool import __version__
from repotool.config import ModelConfig, rewrite_config
from repotool.config.devices import asks_for_gpu, moved_to_cpu
from repotool.errors import RepotoolError
from repotool.processes import usable_cores
from repotool.repository import Model


@dataclass(frozen=True)
class Experiment:
    subject: Subject
    question: Question
    target: TargetChoice
    inputs: Mapping[str, InputChoice]  # For each model that gets traffic.
    narrowing: Narrowing
    exhaustive: bool
    budget: Budget
    out: Path
    storage: str | None = None
    seed: int = 0


@dataclass(frozen=True)
class Observer:
    on_status: Callable[[str], None] = lambda status: None
    on_trial: Callable[[Trial], None] = lambda trial: None


def run_analysis(experiment: Experiment, observer: Observer) -> Result:
    subject = experiment.subject
    experiment.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        observer.on_status("Starting the server")
        target = stack.enter_context(open_target(experiment.target, subject.models, experiment.out / "server.log"))
        storage = stack.enter_context(open_storage(experiment.storage or sqlite_url(experiment.out / "study.db")))
        bench, workloads = set_up_bench(experiment, target, stack)
        server = target.client.server_metadata()
        setup = Setup(
            target=target.kind,
            server=f"{server.get('name')} {server.get('version')}",
            protocol=target.endpoint.protocol.value,
            device=bench.device,
            hardware=describe_hardware(),
            inputs={workload.model.name: workload.description for workload in workloads},
            rows_per_request=bench.rows,
        )
        spaces = _spaces(experiment, bench)
        study = Study(storage, _fingerprint(experiment, setup), spaces, experiment.seed)
        resumed = study.trials()
        for trial in resumed:
            observer.on_trial(trial)
        shape_keys = {workload.model.name: _shape_keys(workload) for workload in workloads}
        simulator = Simulator(experiment.question, bench.tunables, bench.routes, shape_keys, bench.rows)
        survey = Survey(bench, simulator, spaces, study.profiles(), study.save_profiles, observer.on_status)
        survey.run()
        sweep = Sweep(bench, survey, study, observer.on_status, observer.on_trial)
        trials, winner = sweep.run(experiment.exhaustive)
        study.finish()
        observer.on_status("Stopping")
    result = Result(
        format_version=FORMAT_VERSION,
        repotool_version=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=" + ".join(experiment.question.shares),
        outcome=Outcome.NOT_MET if not winner else Outcome.CONFIRMED if winner.confirmed else Outcome.UNCONFIRMED,
        best=_best(winner, experiment, bench) if winner else None,
        question=experiment.question,
        setup=setup,
        budget_s=experiment.budget.seconds if experiment.budget.limited else None,
        elapsed_s=experiment.budget.elapsed,
        idle_latency_ms=sweep.idle_ms,
        resumed_trials=len(resumed),
        findings=[],
        trials=trials,
    )
    shapes_vary = any(len(set(keys)) > 1 for keys in shape_keys.values())
    return replace(result, findings=explain(result, bench.tunables, shapes_vary))


def set_up_bench(experiment: Experiment, target: Target, stack: ExitStack) -> tuple[Bench, list[Workload]]:
    """Serve the user's own configs first: only the server knows for sure how it completes them."""
    models, question = experiment.subject.models, experiment.question
    on_cpu = experiment.target.on_cpu
    configs = {model.name: moved_to_cpu(model.written) if on_cpu else model.written for model in models}
    target.deploy(configs)
    tunables = {
        model.name: Tunable(model, configs[model.name], target.served_config(model.name))
        for model in models
        if model.backend != "ensemble"
    }
    if question.max_gpu_memory_mib and not any(tunable.on_gpu for tunable in tunables.values()):
        raise RepotoolError("--max-gpu-memory can't be checked, since nothing runs on a GPU.", "Drop the option.")
    if not any(tunable.on_gpu for tunable in tunables.values()):
        target.gpu_probe = None
    workloads = [
        replace(
            build_workload(
                describe_model(target.client, entry.name), experiment.inputs[entry.name], table_sizes(entry, models)
            ),
            share=question.shares[entry.name],
        )
        for entry in experiment.subject.entries
    ]
    meter = stack.enter_context(Meter(target.endpoint, workloads, MeterOptions(gpu_probe=target.gpu_probe)))
    by_name = {model.name: model for model in models}
    routes = {entry.name: route_of(entry, by_name) for entry in experiment.subject.entries}
    rows = max(choice.rows for choice in experiment.inputs.values())
    budget = replace(experiment.budget, set_up=experiment.budget.elapsed)
    return Bench(target, meter, question, tunables, configs, routes, rows, budget, experiment.seed), workloads


def _spaces(experiment: Experiment, bench: Bench) -> dict[str, Space]:
    models, spaces = experiment.subject.models, {}
    cores = None if experiment.target.endpoint else usable_cores()
    called = {model.name for model in models} - {entry.name for entry in experiment.subject.entries}
    for name, tunable in bench.tunables.items():
        # A member must take as many rows as its ensemble does, and a BLS model may send its callee any number.
        ensembles = [
            each.config for each in models if name in (s.model_name for s in each.config.ensemble_scheduling.step)
        ]
        from_code = tunable.served.max_batch_size if name in called and not ensembles else 0
        least = max(bench.rows, from_code, *(ensemble.max_batch_size for ensemble in ensembles))
        spaces[name] = build_space(tunable, experiment.narrowing, cores, least, bench.question.tightest_limit_ms)
    return spaces


def _shape_keys(workload: Workload) -> list[int]:
    numbers: dict[object, int] = {}
    return [numbers.setdefault(shape_key(request), len(numbers)) for request in itertools.chain(*workload.sequences)]


def _fingerprint(experiment: Experiment, setup: Setup) -> str:
    """Of all that a trial's figures depend on, so that a study is resumed or shared only where they still hold."""
    files = [choice.path for choice in experiment.inputs.values() if choice.path]
    content = content_digest([*(model.folder for model in experiment.subject.models), *files])
    remote = experiment.target.endpoint.address if experiment.target.endpoint else None
    facts = (content, setup, remote, experiment.question, experiment.narrowing, experiment.exhaustive, experiment.seed)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def _best(winner: Winner, experiment: Experiment, bench: Bench) -> Best:
    settings, run, wanted = winner.trial.settings, winner.run, experiment.question.rate_rps
    configs = {}
    for model in experiment.subject.models:
        tunable = bench.tunables.get(model.name)
        # `--device cpu` shows in the result only where the config asked for a GPU, or where the placement changes.
        base = bench.own_configs[model.name] if asks_for_gpu(model.written) else model.written
        config = tunable.config(settings[model.name], base) if tunable else base
        configs[model.name] = _change(model, config)
    return Best(
        trial=winner.trial.number,
        settings=settings,
        max_rate_rps=rate_of(run),
        p95_ms=run.latency_ms["p95"],
        gpu_memory_mib=run.gpu.memory_mib if run.gpu else None,
        replicas=ceil(wanted / rate_of(run)) if wanted else None,
        run=run,
        curve=winner.curve,
        configs=configs,
    )


def _change(model: Model, config: ModelConfig) -> ConfigChange:
    text = rewrite_config(model.text, config)
    return ConfigChange(text, unified_diff(model.text, text, f"{model.name}/config.pbtxt"))

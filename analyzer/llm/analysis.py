"""One analysis of a language model, from start to end."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import ceil
from pathlib import Path

from analyzer.analysis import Observer
from analyzer.llm.engine import TunableEngine, find_engine
from analyzer.llm.findings import explain
from analyzer.llm.limits import EngineLimits, LimitChoices
from analyzer.llm.sweep import LimitSweep
from analyzer.question import Question
from analyzer.result import FORMAT_VERSION, Best, ConfigChange, Outcome, Result, Setup, Trial, unified_diff
from analyzer.search.budget import Budget
from analyzer.subject import Subject
from analyzer.targets.base import Target
from analyzer.targets.choice import TargetChoice, open_target
from perf.hardware import describe_hardware
from perf.limit import rate_of
from perf.measurement import Measurement
from perf.meter import MeterOptions
from perf.slo import Verdict, verdict
from perf.streams.meter import StreamMeter
from perf.streams.prompts import PromptChoice
from perf.workload import describe_model
from repotool import __version__
from repotool.config.devices import moved_to_cpu
from repotool.errors import RepotoolError
from repotool.gpus import visible_gpus
from repotool.llm.requests import generates_text
from repotool.repository import Model

DEFAULT_BUDGET_S = 600.0


@dataclass(frozen=True)
class LanguageExperiment:
    subject: Subject
    question: Question
    target: TargetChoice
    prompts: PromptChoice
    choices: LimitChoices
    budget: Budget
    out: Path


def is_language_model(model: Model) -> bool:
    return generates_text(
        [tensor.name for tensor in model.config.input], model.config.model_transaction_policy.decoupled
    )


def run_language_analysis(experiment: LanguageExperiment, observer: Observer) -> Result:
    question, name = experiment.question, experiment.subject.entries[0].name
    engine = None if experiment.target.endpoint else find_engine(experiment.subject.models)
    _require_answerable(experiment, engine)
    experiment.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        observer.on_status("Starting the server")
        stage = _Stage(experiment, engine, stack)
        target = stage.target
        options = MeterOptions(gpu_probe=target.gpu_probe)
        model = describe_model(target.client, name)
        meter = stack.enter_context(
            StreamMeter(target.endpoint, model, experiment.prompts, question.objectives, options)
        )
        setup = _setup(experiment, target, {name: meter.prompts.description})
        sweep = LimitSweep(
            meter,
            engine,
            stage.restart,
            experiment.choices,
            experiment.budget,
            experiment.prompts.seed,
            question.max_gpu_memory_mib,
            observer.on_status,
            observer.on_trial,
        )
        winner = sweep.run()
        observer.on_status("Stopping")
    is_confirmed = winner and verdict(winner[1], question.objectives) is Verdict.MET
    result = Result(
        format_version=FORMAT_VERSION,
        repotool_version=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=name,
        outcome=Outcome.CONFIRMED if is_confirmed else Outcome.UNCONFIRMED if winner else Outcome.NOT_MET,
        best=_best(*winner, experiment, engine) if winner else None,
        question=question,
        setup=setup,
        budget_s=experiment.budget.seconds if experiment.budget.limited else None,
        elapsed_s=experiment.budget.elapsed,
        idle_latency_ms=sweep.trials[0].runs[0].latency_ms["p50"],
        resumed_trials=0,
        findings=[],
        trials=sweep.trials,
    )
    return replace(result, findings=explain(result, engine is not None, sweep.untried))


def _require_answerable(experiment: LanguageExperiment, engine: TunableEngine | None) -> None:
    if not experiment.question.objectives:
        raise RepotoolError(
            "A language model's rate depends on how long its users will wait, and no SLO was given.",
            "Give limits such as --slo-ttft-p95 500ms --slo-itl-p95 50ms.",
        )
    if engine is None and experiment.choices != LimitChoices():
        raise RepotoolError(
            "The engine's limits can be changed only for a vLLM or LLM API model, on a server that analyze starts.",
            "Drop --max-sequences and --max-batched-tokens.",
        )
    if experiment.question.max_gpu_memory_mib and not (
        experiment.target.metrics_url or _has_local_gpu(experiment.target)
    ):
        raise RepotoolError("--max-gpu-memory can't be checked, since no GPU can be watched.", "Drop the option.")


class _Stage:
    """The target, serving the models. A running server is measured as it is."""

    def __init__(self, experiment: LanguageExperiment, engine: TunableEngine | None, stack: ExitStack) -> None:
        choice, self._engine = experiment.target, engine
        models: Sequence[Model] = experiment.subject.models
        self._configs = {each.name: moved_to_cpu(each.written) if choice.on_cpu else each.written for each in models}
        if engine:
            copy, self._file = engine.copy_to(
                Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repotool-")))
            )
            models = [copy if each is engine.model else each for each in models]
        self.target = stack.enter_context(open_target(choice, models, experiment.out / "server.log"))
        # Only the end of a process is sure to free a GPU for the next engine, and Triton unloads in the background.
        self._reloads_in_place = choice.kind == "embedded" and len(models) == 1 and not _has_local_gpu(choice)
        if not choice.endpoint:
            self.target.deploy(self._configs)

    def restart(self, limits: EngineLimits) -> None:
        assert self._engine is not None
        self.target.free_gpu_memory(thoroughly=not self._reloads_in_place)
        self._file.write_bytes(self._engine.text(limits).encode())
        self.target.deploy(self._configs)


def _has_local_gpu(choice: TargetChoice) -> bool:
    return not (choice.on_cpu or choice.endpoint) and bool(visible_gpus())


def _setup(experiment: LanguageExperiment, target: Target, inputs: dict[str, str]) -> Setup:
    server, choice = target.client.server_metadata(), experiment.target
    # A config doesn't say where an engine runs, but Triton's own run only on GPUs.
    is_remote_triton = choice.endpoint and not choice.on_cpu and server.get("name") == "triton"
    return Setup(
        target=target.kind,
        server=f"{server.get('name')} {server.get('version')}",
        protocol=target.endpoint.protocol.value,
        device="gpu" if is_remote_triton or _has_local_gpu(choice) else "cpu",
        hardware=describe_hardware(),
        inputs=inputs,
        rows_per_request=1,
    )


def _best(trial: Trial, run: Measurement, experiment: LanguageExperiment, engine: TunableEngine | None) -> Best:
    configs = {model.name: ConfigChange(model.text, "") for model in experiment.subject.models}
    if engine and trial.limits:
        text, place = engine.text(trial.limits), engine.file.path.relative_to(engine.model.folder).as_posix()
        diff = unified_diff(engine.file.text, text, f"{engine.model.name}/{place}")
        configs[engine.model.name] = ConfigChange(engine.model.text, diff, {place: text})
    rate, wanted = rate_of(run), experiment.question.rate_rps
    return Best(
        trial=trial.number,
        settings={},
        max_rate_rps=rate,
        p95_ms=run.latency_ms["p95"],
        gpu_memory_mib=run.gpu.memory_mib if run.gpu else None,
        replicas=ceil(wanted / rate) if wanted else None,
        run=run,
        curve=sorted((each for each in trial.runs if each.offered_rps), key=lambda each: each.offered_rps or 0.0),
        configs=configs,
        limits=trial.limits,
    )

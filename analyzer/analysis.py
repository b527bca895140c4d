"""One analysis from start to end: set up a target and a study, search, and gather the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import ceil
from pathlib import Path

from analyzer.experiment import Experiment, Rig, set_up
from analyzer.reports.folder import STUDY_FILE
from analyzer.result import FORMAT_VERSION, BatchCosts, Best, Outcome, Result, Setup
from analyzer.tuning.budget import Budget
from analyzer.tuning.confirmation import Winner
from analyzer.tuning.constants import CLOSING_S
from analyzer.tuning.digest import fingerprint
from analyzer.tuning.findings import explain
from analyzer.tuning.search import SearchOutcome, run_search
from analyzer.tuning.study import Study, open_storage, sqlite_url
from analyzer.tuning.summary import summarize_sweep, summarize_trials
from analyzer.tuning.trials import Observer, Trials
from analyzer.tuning.turns import Rival, limits_in_turns
from perf.pairs import Ratio
from repotool import __version__
from repotool.errors import RepotoolError
from repotool.files import file_sha256


@dataclass(frozen=True)
class Analysis:
    experiment: Experiment
    result: Result
    outcome: SearchOutcome | None = None  # None where it could not be measured.


def run_analysis(experiment: Experiment, observer: Observer) -> Analysis:
    question, subject = experiment.question, experiment.subject
    experiment.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        observer.on_status("Starting the server")
        storage = stack.enter_context(open_storage(experiment.storage or sqlite_url(experiment.out / STUDY_FILE)))
        rig = set_up(experiment, stack)
        for caution in rig.cautions:
            observer.on_note(caution)
        hashes = _hashes(experiment)
        address = experiment.target.endpoint.address if experiment.target.endpoint else None
        paths = [*(model.folder for model in subject.models), *experiment.input_files]
        study = Study(storage, fingerprint(paths, rig.setup, address, question, experiment.values, experiment.options))
        budget = experiment.budget.after_set_up()
        trials = Trials(rig.harness, rig.space, study, budget, observer, question.max_gpu_memory_mib)
        outcome = run_search(question, experiment.options, trials, rig.build_simulator)
        observer.on_status("Stopping")
    winner, simulator = outcome.winner, outcome.search.estimator.simulator
    result = replace(
        _without_answer(experiment, rig.setup),
        outcome=Outcome.NOT_MET if not winner else Outcome.CONFIRMED if winner.confirmed else Outcome.UNCONFIRMED,
        best=_best(winner, trials, experiment, rig) if winner else None,
        idle_latency_ms=outcome.search.scale.idle.latency_ms["p50"],
        resumed_trials=outcome.resumed_trials,
        trials=summarize_trials(outcome),
        sweep=summarize_sweep(outcome),
        confirmation=winner.confirmation if winner else None,
        cost_tables=[BatchCosts(**vars(table)) for table in simulator.tables] if simulator else [],
        sha256=hashes,
    )
    findings = [*explain(result, outcome, subject.models), *rig.cautions]
    return Analysis(experiment, replace(result, findings=findings, elapsed_s=budget.elapsed), outcome)


def run_variant(experiment: Experiment, observer: Observer, first: Result) -> Analysis:
    """One that can't be measured is reported with its cause, and costs the others nothing."""
    try:
        return run_analysis(experiment, observer)
    except RepotoolError as error:
        findings = [f"It could not be measured. {error}"]
        return Analysis(experiment, replace(_without_answer(experiment, first.setup), findings=findings))


def compare_in_turns(analyses: Sequence[Analysis], scratch: Path, budget: Budget) -> list[Ratio] | None:
    """Serves the winner of each at once. The limits of the others, against that of the first."""
    with ExitStack() as stack:
        rivals = []
        for number, each in enumerate(analyses):
            assert each.outcome and each.outcome.winner
            rig = set_up(replace(each.experiment, out=scratch, log_name=f"turns-{number}.log"), stack)
            rivals.append(Rival(each.outcome.search, each.outcome.winner.candidate, rig.harness))
        return limits_in_turns(rivals, lambda: budget.seconds - budget.elapsed - CLOSING_S)


def _without_answer(experiment: Experiment, setup: Setup) -> Result:
    return Result(
        format_version=FORMAT_VERSION,
        repotool_version=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=" + ".join(experiment.question.shares),
        outcome=Outcome.NOT_MET,
        best=None,
        question=experiment.question,
        setup=setup,
        budget_s=experiment.budget.seconds if experiment.budget.limited else None,
        elapsed_s=experiment.budget.elapsed,
        idle_latency_ms=None,
        resumed_trials=0,
        findings=[],
        trials=[],
        command=experiment.command,
    )


def _hashes(experiment: Experiment) -> dict[str, str]:
    files: dict[str, Path] = {path.name: path for path in experiment.input_files}
    for model in experiment.subject.models:
        for version in model.versions:
            own: Sequence[Path] = (
                [version.file] if version.file and version.file.is_file() else sorted(version.folder.glob("*"))
            )
            files |= {f"{model.name}/{version.number}/{path.name}": path for path in own}
    return {name: file_sha256(path) for name, path in files.items() if path.is_file()}


def _best(winner: Winner, trials: Trials, experiment: Experiment, rig: Rig) -> Best:
    trial, run, wanted = trials.get(winner.candidate), winner.run, experiment.question.rate_rps
    assert trial is not None
    runs = [each for each in (*trial.runs, *winner.light_runs, *winner.confirmation.runs) if each.concurrency != 1]
    memories = [each for each in (trial.gpu_memory_mib, run.gpu_memory_mib) if each is not None]
    rate = run.rate
    return Best(
        trial=trial.number,
        settings=trial.settings,
        max_rate_rps=rate,
        p95_ms=run.latency_ms["p95"],
        gpu_memory_mib=max(memories, default=None),
        # A schedule holds a whole number of requests, so its rate is a hair off the one that was asked for.
        replicas=ceil(round(wanted / rate, 2)) if wanted else None,
        run=run,
        curve=sorted(runs, key=lambda each: each.rate),
        configs=rig.config_changes(winner.candidate),
        limits=trial.limits,
    )

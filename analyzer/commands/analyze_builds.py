"""`analyze --variant auto`: tune the original, make other builds, tune the best of those, and keep the winner."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from analyzer.analysis import Analysis, compare_in_turns, run_analysis, run_variant
from analyzer.builds.original import model_to_rebuild, open_original
from analyzer.builds.repository import next_version, require_newest_only, version_contents, way_back
from analyzer.builds.shortlist import BuildCandidate, Shortlist
from analyzer.builds.winner import with_winner
from analyzer.commands.analyze_apply import apply_result
from analyzer.commands.progress import showing_progress
from analyzer.experiment import Experiment, TensorOptions
from analyzer.golden.reading import golden_path
from analyzer.reports.content import describe_accuracy
from analyzer.reports.folder import BEST_FOLDER, variant_log, write_folder
from analyzer.reports.terminal import render_terminal
from analyzer.result import ORIGINAL, Outcome, Result
from analyzer.tuning.budget import Budget
from analyzer.tuning.constants import BUILDS_END, CLOSING_S, DEFAULT_BUDGET_S, MOST_TUNED_BUILDS
from analyzer.tuning.turns import least_seconds
from perf.pairs import Ratio
from repotool.errors import RepotoolError
from repotool.output.console import show, stderr, stdout
from repotool.output.progress import show_progress
from repotool.repository import Model
from repotool.units import format_duration

_TURNS_SHARE = 0.5  # Of the time of an analysis.


def analyze_builds(experiment: Experiment, scratch: Path, *, is_timed: bool, apply: bool, force: bool) -> Result:
    """Unless it `is_timed` by the user, no tuning takes longer than one alone."""
    subject, whole, load = experiment.subject, experiment.budget, experiment.load
    if experiment.target.endpoint or not isinstance(load, TensorOptions):
        raise RepotoolError(
            "--variant auto needs a server that it starts, and no language model.", "Give a file to --variant."
        )
    model = model_to_rebuild(subject)
    require_newest_only(model)

    def share(analyses_left: float) -> Budget:
        part = whole.share(analyses_left, is_first=False)
        return part if is_timed else replace(part, seconds=min(part.seconds, DEFAULT_BUDGET_S))

    length = (
        f"It takes up to {format_duration(whole.seconds)} (--budget)" if whole.limited else "Each has the whole grid"
    )
    stderr.print(f"Tuning {model.name} as it is, then making other builds, and tuning the best one or two. {length}.")
    scratch.mkdir()
    with show_progress() as progress:
        original = open_original(subject, load.inputs[subject.entries[0].name], experiment.target, scratch, progress)
    budget = share(MOST_TUNED_BUILDS + 2)  # The builds take a share too.
    with showing_progress(budget) as observer:
        first = run_analysis(replace(experiment, budget=budget), observer)
    write_folder(first.result, experiment.out, force)

    with show_progress() as progress:
        most_ms = experiment.question.tightest_limit_ms or math.inf
        deadline = BUILDS_END * whole.seconds if whole.limited else math.inf
        shortlist = Shortlist(
            original, first.result.setup.device == "gpu", most_ms, scratch, progress, lambda: whole.elapsed < deadline
        )
        for build in shortlist.make_all():
            stderr.print(f"{build.name}: {build.dropped or describe_accuracy(build)}")
    chosen = shortlist.worth_tuning()
    tuned = [(shortlist.candidates[0], first)]
    assert first.outcome is not None
    turns_s = least_seconds(first.outcome.search, 1 + len(chosen)) + CLOSING_S
    # With a rate, the highest is not the aim. Otherwise the turns get their share only where that is enough.
    wants_turns = not experiment.question.rate_rps
    has_room = wants_turns and turns_s < _TURNS_SHARE * whole.share(len(chosen) + _TURNS_SHARE, is_first=False).seconds
    for index, candidate in enumerate(chosen):
        assert candidate.subject is not None
        budget = share(len(chosen) - index + (_TURNS_SHARE if has_room else 0))
        stderr.print(f"Tuning the build {candidate.build.name}, for {budget.seconds:.0f} s.")
        with showing_progress(budget) as observer:
            analysis = run_variant(
                replace(experiment, subject=candidate.subject, budget=budget, log_name=variant_log(index + 1)),
                observer,
                first.result,
            )
        tuned.append((candidate, analysis))
    ratios = _rate_ratios(tuned, scratch, share(1), turns_s) if wants_turns else {}

    results = [(candidate, analysis.result) for candidate, analysis in tuned]
    winner, result = with_winner(results, ratios, shortlist.candidates, subject.models)
    files = version_contents(winner.made, model) if winner.made else {}
    result = replace(result, elapsed_s=whole.elapsed, budget_s=whole.seconds if whole.limited else None)
    write_folder(
        result, experiment.out, force, {f"{BEST_FOLDER}/{model.name}/{place}": file for place, file in files.items()}
    )
    show(*render_terminal(result), "")
    if apply and winner.made:
        _install(result, files, model, subject.models)
    elif apply:
        apply_result(result, subject.models)
    if files:
        stdout.print(f"Best build: {experiment.out / BEST_FOLDER / model.name}")
    return result


def _rate_ratios(
    tuned: Sequence[tuple[BuildCandidate, Analysis]], scratch: Path, budget: Budget, least_s: float
) -> dict[str, Ratio]:
    """By build. Empty where they can't take turns, and their confirmed rates must decide."""
    confirmed = {each.build.name: analysis for each, analysis in tuned if analysis.result.outcome is Outcome.CONFIRMED}
    if ORIGINAL not in confirmed or len(confirmed) < 2:
        return {}
    ratios, why = None, "The budget left too little time."
    if budget.seconds > least_s:
        try:
            with show_progress() as progress, progress.step("Serving the tuned builds in turns"):
                ratios = compare_in_turns(list(confirmed.values()), scratch, budget)
        except RepotoolError as error:  # As where they don't fit on the GPU together.
            why = error.cause
    if ratios is None:
        stderr.print(f"The builds were not compared in turns, so their ratios hold the machine's swings. {why}")
    return dict(zip(list(confirmed)[1:], ratios, strict=True)) if ratios else {}


def _install(result: Result, files: Mapping[str, Path], model: Model, models: Sequence[Model]) -> None:
    folder = model.folder / str(next_version(model))
    name, configs = way_back(model, [each for each in models if result.best and result.best.configs[each.name].diff])
    if apply_result(result, models, {**{model.folder / place: file for place, file in files.items()}, **configs}):
        stdout.print(f"Installed the build as {folder}. --model-config-name={name} serves the original again.")
        if any(golden_path(each).exists() for each in models):
            stdout.print("The goldens hold the original's answers. `repotool golden record` shows what has changed.")

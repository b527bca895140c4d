"""From the analyses of several builds to one result, which is the winner's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from analyzer.builds.shortlist import BuildCandidate
from analyzer.result import Build, Outcome, Result, unified_diff
from analyzer.tuning.constants import CONTENDER, TIE
from perf.pairs import Ratio
from repotool.repository import Model


def with_winner(
    tuned: Sequence[tuple[BuildCandidate, Result]],
    ratios: Mapping[str, Ratio],
    candidates: Sequence[BuildCandidate],
    models: Sequence[Model],
) -> tuple[BuildCandidate, Result]:
    """`tuned` begins with the original, which wins a tie. `ratios` are from turns. `models` are the user's."""
    results = {each.build.name: _against(replace(result, build=each.build.name), models) for each, result in tuned}

    def merit(pair: tuple[BuildCandidate, Result]) -> tuple[float, ...]:
        bonus, ratio = 1 + TIE if pair is tuned[0] else 1, ratios.get(pair[0].build.name)
        if ratios:
            return pair[1].outcome is Outcome.CONFIRMED, ratio.value if ratio else bonus
        return _merit(pair[1], bonus)

    winner, _ = max(tuned, key=merit)
    builds = [_with_figures(each.build, results.get(each.build.name), ratios) for each in candidates]
    result = results.pop(winner.build.name)
    notes = [winner.made.note] if winner.made and winner.made.note else []
    fastest = max((each for each, _ in tuned), key=lambda each: each.speed)
    if CONTENDER * fastest.speed > winner.speed:
        notes.append(
            f"Outside a server, {fastest.build.name} ran {fastest.speed / winner.speed:.1f} times as fast as "
            "the winner. Either the model is not the bottleneck, or the machine slowed while that build was tuned."
        )
    notes += _on_drift(builds)
    return winner, replace(result, builds=builds, variants=list(results.values()), findings=[*result.findings, *notes])


def _on_drift(builds: Sequence[Build]) -> Iterator[str]:
    for build in builds:
        if (ratio := build.rate_ratio) and build.max_rate_rps and builds[0].max_rate_rps:
            apart = build.max_rate_rps / builds[0].max_rate_rps
            if not ratio.interval[0] <= apart <= ratio.interval[1]:
                yield (
                    f"The confirmed rate of {build.name} is {apart:.2f} times the original's, and its limit in turns "
                    f"{ratio.value:.2f} times. Go by the second: the rates were confirmed minutes apart, each with "
                    "its own headroom."
                )


def _merit(result: Result, bonus: float) -> tuple[float, ...]:
    """By the question that was asked."""
    best, is_confirmed = result.best, result.outcome is Outcome.CONFIRMED
    if best is None:
        return (-1,)
    if result.question.wants_lowest_latency:
        return is_confirmed, bonus / (best.p95_ms or math.inf)
    if best.replicas == 1:  # Each has the cheapest config that carries the rate, so their rates are alike.
        cores = sum(each.instances * (each.threads or result.setup.hardware.cores) for each in best.settings.values())
        return is_confirmed, -1, -cores, bonus
    return is_confirmed, -(best.replicas or 0), bonus * best.max_rate_rps


def _against(result: Result, models: Sequence[Model]) -> Result:
    """A build was tuned from configs of its own, and the user wants the change to theirs."""
    if result.best is None:
        return result
    configs = {
        model.name: replace(change, diff=unified_diff(model.text, change.text, f"{model.name}/config.pbtxt"))
        for model in models
        if (change := result.best.configs.get(model.name))
    }
    return replace(result, best=replace(result.best, configs=configs))


def _with_figures(build: Build, result: Result | None, ratios: Mapping[str, Ratio]) -> Build:
    if result is None:
        return build
    if result.best is None:
        return replace(build, dropped="No config meets the SLO." if result.trials else result.findings[0])
    best = result.best
    return replace(
        build,
        max_rate_rps=best.max_rate_rps,
        rate_ratio=ratios.get(build.name),
        p95_ms=best.p95_ms,
        host_memory_mib=result.trials[best.trial - 1].host_memory_mib,
        gpu_memory_mib=best.gpu_memory_mib,
        dropped=None if result.outcome is Outcome.CONFIRMED else "Its rate was not confirmed.",
    )

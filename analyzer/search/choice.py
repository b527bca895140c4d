"""Which trial wins. Among those that are tied, the simplest does."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from analyzer.question import Question
from analyzer.result import Origin, Trial
from analyzer.search.setting import Candidate, Tunable, placements_of
from perf.capacity import SIMULATOR_ERROR
from perf.confirmation import RATE_MARGIN
from repotool.processes import usable_cores

TIE = 0.03
_BATCHING_ERROR = 0.03  # The simulator's, between two ways to batch on one placement.
_AKIN = 0.3  # Configs whose simulated rates differ by more say little about each other.
_MOST_POOLING, _CONTENTION = 1.5, 1.5  # In standard errors.
_MOST_CONTENDERS = 3
_PROMISING, _FAR_SHORT = 0.8, 0.9  # Of the winner's simulated rate, and of its measured one.
_FEW_RUNS = 3


def cost(candidate: Candidate, tunables: Mapping[str, Tunable]) -> tuple[int, int]:
    """The cores that a candidate may occupy, and its instances, each of which holds a copy of the weights."""
    cores = instances = 0
    for name, setting in candidate.items():
        tunable = tunables[name]
        count = tunable.total_instances(setting)
        cores += count * (setting.threads or (usable_cores() if tunable.thread_parameter else 1))
        instances += count
    return cores, instances


def complexity(candidate: Candidate, tunables: Mapping[str, Tunable]) -> tuple[int, ...]:
    pairs = [(setting, tunables[name].own) for name, setting in candidate.items()]
    return (
        sum(setting.instances for setting, _ in pairs),
        sum(bool(setting.preferred) for setting, _ in pairs),
        sum(bool(setting.delay_us) for setting, _ in pairs),
        # A lower maximum refuses requests that clients may send today.
        sum(setting.max_batch_size < own.max_batch_size for setting, own in pairs),
        sum(setting != own for setting, own in pairs),
        sum(abs(setting.max_batch_size - own.max_batch_size) for setting, own in pairs),
        sum(setting.batching != own.batching for setting, own in pairs),
    )


def pooled_rate(trial: Trial, trials: Sequence[Trial]) -> float:
    """The trial's rate with its luck taken out, as far as its own noise allows.

    Between ways to batch on one placement, the simulator errs less than a few seconds on a noisy machine do. So a trial
    is drawn towards its simulated rate, as corrected by all the trials that are akin to it.
    """
    rate = trial.undisturbed_rate_rps or trial.score
    if not (trial.simulated_rate_rps and trial.interpolation_error):
        return rate
    surprises, weights = [0.0], [1 / SIMULATOR_ERROR**2]
    for other in trials:
        if other.score and other.simulated_rate_rps and other.interpolation_error and _are_akin(trial, other):
            surprises.append(math.log((other.undisturbed_rate_rps or other.score) / other.simulated_rate_rps))
            weights.append(1 / (other.interpolation_error**2 + _BATCHING_ERROR**2))
    error = trial.interpolation_error
    luck = math.log(rate / trial.simulated_rate_rps) - fmean(surprises, weights)
    luck *= error**2 / (error**2 + _BATCHING_ERROR**2)
    return rate * math.exp(-max(-_MOST_POOLING * error, min(luck, _MOST_POOLING * error)))


def _are_akin(one: Trial, other: Trial) -> bool:
    ratio = (one.simulated_rate_rps or 1.0) / (other.simulated_rate_rps or 1.0)
    return placements_of(one.settings) == placements_of(other.settings) and abs(math.log(ratio)) < _AKIN


def _noise_between(one: Trial, other: Trial) -> float:
    return math.hypot(one.interpolation_error or 0.0, other.interpolation_error or 0.0)


def preference(trials: Sequence[Trial], question: Question, tunables: Mapping[str, Tunable]) -> list[Trial]:
    """The trials that met the SLO, the winner first."""
    eligible = [trial for trial in trials if trial.score]
    rates = {trial.number: pooled_rate(trial, eligible) for trial in eligible}
    best = max(eligible, key=lambda trial: rates[trial.number], default=None)
    if best is None:
        return []
    tied = (1 - TIE) * rates[best.number]

    def rank(trial: Trial) -> tuple[object, ...]:
        simplicity, rate = complexity(trial.settings, tunables), rates[trial.number]
        if question.rate_rps and RATE_MARGIN * trial.score >= question.rate_rps:
            return 0, cost(trial.settings, tunables), simplicity, -rate
        if trial.origin is Origin.OWN:  # The user's config is not changed for a gain that may be noise.
            rate *= 1 + max(0.0, _noise_between(trial, best) - TIE)
        return 1, -min(rate, tied), simplicity, -rate

    return sorted(eligible, key=rank)


def contenders(ranked: Sequence[Trial]) -> list[Trial]:
    """The winner, and those that more runs could put in its place: the best of a placement, or one that outran it."""
    close: list[Trial] = []
    for trial in ranked:
        noise = _noise_between(trial, ranked[0])
        gap = abs(math.log(pooled_rate(trial, ranked) / pooled_rate(ranked[0], ranked)))
        siblings = [each for each in close if placements_of(each.settings) == placements_of(trial.settings)]
        is_close = gap <= TIE + _CONTENTION * noise or deserves_second_chance(trial, ranked[0])
        if is_close and all(trial.score > (1 + TIE) * each.score for each in siblings):
            close.append(trial)
    return close[:_MOST_CONTENDERS]


def deserves_second_chance(trial: Trial, winner: Trial) -> bool:
    """Whether the simulator expected as much of it, and a few bad seconds could have spoiled all its runs."""
    expected, of_winner = trial.simulated_rate_rps, winner.simulated_rate_rps
    is_promising = bool(expected and of_winner and expected >= _PROMISING * of_winner)
    return is_promising and 0 < len(trial.runs) <= _FEW_RUNS and trial.score < _FAR_SHORT * winner.score

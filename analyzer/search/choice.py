"""Which trial wins. Among those that are tied, the simplest does."""

from collections.abc import Mapping, Sequence

from analyzer.question import Question
from analyzer.result import Trial
from analyzer.search.setting import Candidate, Tunable
from perf.capacity import RATE_MARGIN
from repotool.processes import usable_cores

# Repeated trials of one config differ by about this much.
TIE = 0.03
_CONTENTION = 0.12
_MOST_CONTENDERS = 3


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


def preference(trials: Sequence[Trial], question: Question, tunables: Mapping[str, Tunable]) -> list[Trial]:
    """The trials that met the SLO, the winner first."""
    eligible = [trial for trial in trials if trial.score]
    tied = (1 - TIE) * max((trial.score for trial in eligible), default=0.0)

    def rank(trial: Trial) -> tuple[object, ...]:
        simplicity = complexity(trial.settings, tunables)
        if question.rate_rps and RATE_MARGIN * trial.score >= question.rate_rps:
            return 0, cost(trial.settings, tunables), simplicity, -trial.score
        return 1, -min(trial.score, tied), simplicity, -trial.score

    return sorted(eligible, key=rank)


def contenders(ranked: Sequence[Trial]) -> list[Trial]:
    """Those near enough to the winner that more runs could change the order."""
    close = [trial for trial in ranked if abs(trial.score / ranked[0].score - 1) < _CONTENTION]
    return close[:_MOST_CONTENDERS]

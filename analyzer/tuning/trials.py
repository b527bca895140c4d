"""Measuring configs, and keeping what was measured. A config that fails is a failed trial, and the search goes on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from analyzer.candidate import Candidate
from analyzer.result import Origin, Trial
from analyzer.tuning.budget import Budget
from analyzer.tuning.harness import Harness
from analyzer.tuning.space import Space
from analyzer.tuning.study import Study
from perf.measurement import Measurement
from perf.meter import Load
from repotool.errors import RepotoolError


@dataclass(frozen=True)
class Observer:
    on_status: Callable[[str], None] = lambda status: None
    on_run: Callable[[Candidate, Measurement], None] = lambda candidate, run: None
    on_note: Callable[[str], None] = lambda note: None


@dataclass
class Trials:
    """One for each config, with all its runs, from this worker or any other."""

    harness: Harness
    space: Space
    study: Study
    budget: Budget
    observer: Observer
    max_gpu_memory_mib: float | None
    load_seconds: float = 0.0  # What the latest change of config took.
    _trials: dict[Candidate, Trial] = field(default_factory=dict)
    _known: set[int] = field(default_factory=set)
    _serving: Candidate | None = None

    def __iter__(self) -> Iterator[Trial]:
        return iter(list(self._trials.values()))

    def get(self, candidate: Candidate) -> Trial | None:
        return self._trials.get(candidate)

    def runs(self, candidate: Candidate) -> list[Measurement]:
        return self._trials[candidate].runs if candidate in self._trials else []

    def register(self, candidate: Candidate, origin: Origin) -> None:
        """Give it its number before it has any run."""
        empty = Trial(len(self._trials) + 1, origin, candidate.settings, [], limits=candidate.limits)
        self._trials.setdefault(candidate, empty)

    def measure(self, candidate: Candidate, origin: Origin, load: Load) -> Measurement | None:
        """None if it failed."""
        try:
            started = self.budget.elapsed
            memory = self.harness.serve(candidate)
            if candidate != self._serving:
                self._serving, self.load_seconds = candidate, self.budget.elapsed - started
            run = self.harness.measure(load)
        except RepotoolError as error:
            self.fail(candidate, origin, error.cause)
            return None
        self.add(candidate, origin, run, memory)
        return run

    def add(self, candidate: Candidate, origin: Origin, run: Measurement, gpu_memory_mib: float | None) -> None:
        memory = _largest(gpu_memory_mib, run.gpu_memory_mib)
        trial = Trial(0, origin, candidate.settings, [run], limits=candidate.limits, gpu_memory_mib=memory)
        self._save(replace(trial, host_memory_mib=self.harness.host_memory_mib()))
        self.observer.on_run(candidate, run)

    def fail(self, candidate: Candidate, origin: Origin, cause: str) -> None:
        self._save(Trial(0, origin, candidate.settings, [], failure=cause, limits=candidate.limits))
        self.observer.on_note(f"{candidate}: failed: {cause}")

    def is_eligible(self, candidate: Candidate) -> bool:
        """Whether it may still win. One that needs the memory of a config that had too little is not worth trying."""
        if trial := self.get(candidate):
            return not (trial.failure or trial.excluded)
        fitted = [each.candidate for each in self if not each.failure and not self._is_over_cap(each)]
        too_large = [
            each.candidate
            for each in self
            if self._is_over_cap(each)
            or (each.failure and not any(self._covers(other, each.candidate) for other in fitted))
        ]
        return self.space.allows(candidate) and not any(self._covers(candidate, each) for each in too_large)

    def exclude(self, candidate: Candidate, reason: str) -> None:
        self._trials[candidate] = replace(self._trials[candidate], excluded=reason)

    def refresh(self) -> None:
        for new in self.study.trials(self._known):
            trial = self.get(new.candidate) or replace(new, number=len(self._trials) + 1, runs=[], excluded=None)
            trial = replace(
                trial,
                runs=[*trial.runs, *new.runs],
                failure=new.failure,
                gpu_memory_mib=_largest(trial.gpu_memory_mib, new.gpu_memory_mib),
                host_memory_mib=_largest(trial.host_memory_mib, new.host_memory_mib),
            )
            self._trials[new.candidate] = replace(trial, excluded=trial.excluded or self._objection(trial))

    def _save(self, trial: Trial) -> None:
        self.study.add(trial)
        self.refresh()

    def _objection(self, trial: Trial) -> str | None:
        if not self.space.allows(trial.candidate):
            return "outside the values asked for"
        if self.max_gpu_memory_mib and trial.gpu_memory_mib is None and not trial.failure:
            return "GPU memory unknown"
        return "over the GPU memory cap" if self._is_over_cap(trial) else None

    def _is_over_cap(self, trial: Trial) -> bool:
        return (trial.gpu_memory_mib or 0.0) > (self.max_gpu_memory_mib or float("inf"))

    def _covers(self, one: Candidate, other: Candidate) -> bool:
        return all(a >= b for a, b in zip(self.space.sizes(one), self.space.sizes(other), strict=True))


def _largest(*values: float | None) -> float | None:
    return max((value for value in values if value is not None), default=None)

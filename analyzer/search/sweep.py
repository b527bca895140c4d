"""The measured half of a search: trials, and a runoff between the closest."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from analyzer.result import Origin, Trial
from analyzer.search.bench import Bench
from analyzer.search.choice import contenders, deserves_second_chance, preference
from analyzer.search.confirmation import Winner, confirm_winner
from analyzer.search.setting import Candidate, describe
from analyzer.search.study import Proposal, Study
from analyzer.search.survey import Survey
from perf.confirmation import seconds_for_a_verdict
from repotool.errors import RepotoolError

_PROBES = {True: 2, False: 3}  # By whether the budget limits the search.
# Shares of the best prediction. The shortlist's is lower, since a noisy second can spoil a placement's profile.
_HOPELESS = 0.95
_HOPELESS_PLACEMENT = 0.65
_MOST_IDLE_PROPOSALS = 25
_MOST_GRID_POINTS = 5000
_FIRST_PROBE = 0.93  # Of the predicted rate.
_RESCUES = 3
_RUNS_IN_A_TURN = 2
_SETTLED = 0.02  # The standard error at which a winner without rivals needs no more runs.
_CONFIRMED_SHARE = 0.8  # Of a trial's interpolated rate, about.


@dataclass
class Sweep:
    bench: Bench
    survey: Survey
    study: Study
    on_status: Callable[[str], None]
    on_trial: Callable[[Trial], None]

    @property
    def idle_ms(self) -> float:
        return min(profile.idle_ms for profile in self.survey.profiles)

    def run(self, exhaustive: bool) -> tuple[list[Trial], Winner | None]:
        own = {name: tunable.own for name, tunable in self.bench.tunables.items()}
        self.study.enqueue(own, Origin.OWN)
        self.study.enqueue({name: each.unbatched for name, each in self.bench.tunables.items()}, Origin.UNBATCHED)
        reachable = self.idle_ms < max((each.limit_ms for each in self.bench.question.objectives), default=math.inf)
        promising = [] if not reachable else self._grid() if exhaustive else self._shortlist()
        for candidate in promising:
            self.study.enqueue(candidate, Origin.GRID if exhaustive else Origin.SIMULATOR)
        self._measure(
            explore=reachable and not exhaustive, probes=_PROBES[self.bench.budget.limited] if reachable else 0
        )
        trials = self._runoff(self._numbered_trials())
        if reachable:
            self._rescue(trials)
        ranked = preference(trials, self.bench.question, self.bench.tunables)
        return trials, confirm_winner(self.bench, ranked, self._idle_ms_of, self.on_status) if ranked else None

    def _rescue(self, trials: list[Trial]) -> None:
        """Where nothing has held, there is nothing to confirm, so that time goes to lower rates."""
        for _ in range(_RESCUES):
            hopeful = [
                trial for trial in trials if trial.interpolated_rate_rps and not (trial.failure or trial.excluded)
            ]
            if not hopeful or any(trial.score for trial in trials) or self.bench.budget.left_for("confirm") <= 0:
                return
            self._probe_again(trials, max(hopeful, key=lambda trial: trial.interpolated_rate_rps or 0.0), "Lower")

    def _probe_again(self, trials: list[Trial], trial: Trial, reason: str, runs: int = 1, rate: float = 0.0) -> None:
        self.on_status(f"{reason}: {describe(trial.settings)}")
        trials[trial.number - 1] = self._judged(self.bench.measure(trial, self._idle_ms_of(trial), rate, runs))

    def _spare_seconds(self, stage: str, trials: Sequence[Trial]) -> float:
        """A slow model needs long runs to confirm its percentile, and time for two comes before more trials."""
        budget, best = self.bench.budget, max((trial.score for trial in trials), default=0.0)
        if not (best and budget.limited and self.bench.question.objectives):
            return budget.left_for(stage)
        needed = seconds_for_a_verdict(_CONFIRMED_SHARE * best, self.bench.question.objectives)
        return min(budget.left_for(stage), budget.left_for("confirm") - min(2 * needed, budget.seconds / 2))

    def _grid(self) -> list[Candidate]:
        spaces = self.survey.spaces
        points = math.prod(len(space.placements) * len(space.batchings) for space in spaces.values())
        if points > _MOST_GRID_POINTS:
            raise RepotoolError(
                f"The grid has {points:,} configs, and the limit is {_MOST_GRID_POINTS:,}.",
                "Narrow it with --instances, --max-batch-sizes, --queue-delays and --preferred-sizes.",
            )
        grid = itertools.product(*(space.settings() for space in spaces.values()))
        return [dict(zip(spaces, settings, strict=True)) for settings in grid]

    def _shortlist(self) -> list[Candidate]:
        shortlist = self.survey.shortlist()
        bar = _HOPELESS_PLACEMENT * self._aim(shortlist)
        return [candidate for candidate in shortlist if (self.survey.predict(candidate) or 0.0) >= bar]

    def _aim(self, candidates: Sequence[Candidate]) -> float:
        """The best prediction among the candidates, or the rate asked for if that is lower."""
        best = max((self.survey.predict(candidate) or 0.0 for candidate in candidates), default=0.0)
        return min(best, self.bench.question.rate_rps or math.inf)

    def _measure(self, explore: bool, probes: int) -> None:
        """The two baselines are always measured. The queue follows, then Optuna's own proposals, while time lasts."""
        idle_proposals, trial_seconds = 0, 0.0
        while self.study.has_queue() or (explore and idle_proposals < _MOST_IDLE_PROPOSALS):
            in_time = self._spare_seconds("measure", self.study.trials()) > trial_seconds
            if not in_time and not self.study.has_queue():
                return
            proposal = self.study.ask()
            if proposal is None or not self._is_worth_measuring(proposal, in_time):
                idle_proposals += 1
                if proposal:
                    self.study.decline(proposal)
                continue
            started = time.monotonic()
            trial = self._measure_one(proposal, probes)
            self.study.tell(proposal, trial)
            self.on_trial(trial)
            idle_proposals, trial_seconds = 0, time.monotonic() - started

    def _is_worth_measuring(self, proposal: Proposal, in_time: bool) -> bool:
        if proposal.origin in (Origin.OWN, Origin.UNBATCHED):
            return True
        if proposal.origin is Origin.SIMULATOR and not any(t.origin is Origin.SIMULATOR for t in self.study.trials()):
            return self.bench.budget.left_for("runoff") > 0  # The favourite may borrow from the runoff.
        if proposal.origin is not Origin.OPTUNA or not in_time:
            return in_time
        measured = [trial.settings for trial in self.study.trials() if trial.score]
        predicted = self.survey.predict(proposal.candidate)
        return bool(predicted) and (predicted or 0.0) >= _HOPELESS * self._aim(measured)

    def _measure_one(self, proposal: Proposal, probes: int) -> Trial:
        self.on_status(f"Measuring {describe(proposal.candidate)}")
        predicted = self.survey.predict(proposal.candidate)
        trial = Trial(proposal.handle.number, proposal.origin, proposal.candidate, [], predicted)
        first_rate = _FIRST_PROBE * (predicted or 0.0) * self._simulator_correction() or self._blind_guess(proposal)
        best = self._aim([profile.settings for profile in self.survey.profiles])
        if self.bench.budget.limited and predicted and predicted < _HOPELESS_PLACEMENT * best:
            probes = min(probes, 1)  # A baseline, which is only there to be compared with.
        return self._judged(self.bench.measure(trial, self._idle_ms_of(trial), first_rate, probes))

    def _blind_guess(self, proposal: Proposal) -> float:
        """A first rate for a config that the simulator can't predict, or predicts to fail."""
        profile = self.survey.profile_for(proposal.candidate)
        return 0.5 * (profile.peak_rps if profile else max(each.peak_rps for each in self.survey.profiles))

    def _simulator_correction(self) -> float:
        errors = [trial.simulator_error for trial in self.study.trials() if trial.simulator_error is not None]
        return 1 / (1 + statistics.median([0.0, *errors]))

    def _idle_ms_of(self, trial: Trial) -> float:
        profile = self.survey.profile_for(trial.settings)
        return profile.idle_ms if profile else self.idle_ms

    def _judged(self, trial: Trial) -> Trial:
        cap = self.bench.question.max_gpu_memory_mib
        if not all(self.survey.spaces[name].allows(setting) for name, setting in trial.settings.items()):
            return replace(trial, excluded="outside the values asked for")
        if cap and not trial.failure and (trial.gpu_memory_mib is None or trial.gpu_memory_mib > cap):
            return replace(trial, excluded="over the GPU memory cap" if trial.gpu_memory_mib else "GPU memory unknown")
        return trial

    def _numbered_trials(self) -> list[Trial]:
        failed = [Trial(0, Origin.SIMULATOR, dict(each), [], failure=cause) for each, cause in self.survey.failures]
        return [replace(trial, number=number) for number, trial in enumerate([*self.study.trials(), *failed], 1)]

    def _runoff(self, trials: list[Trial]) -> list[Trial]:
        """Probe the closest trials again, taking turns, so that a noisy minute favours none of them.

        A winner without rivals is probed alone, since its runs set the rate that will be confirmed.
        """
        bench = self.bench
        deadline = time.monotonic() + self._spare_seconds("runoff", trials)
        while close := contenders(preference(trials, bench.question, bench.tunables)):
            trial = min(close, key=lambda each: len(each.runs))
            if len(close) == 1 and (trial.interpolation_error or 0.0) < _SETTLED:
                break
            runs = int((deadline - time.monotonic() - bench.deploy_seconds) / bench.budget.probe(trial.score))
            if runs < 1:
                break
            least_rate = _FIRST_PROBE * close[0].score if deserves_second_chance(trial, close[0]) else 0.0
            self._probe_again(trials, trial, "Runoff", min(runs, _RUNS_IN_A_TURN), least_rate)
        return trials

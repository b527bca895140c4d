"""Measuring the user's limits, then others one at a time, then confirming the best."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from analyzer.llm.engine import TunableEngine
from analyzer.llm.limits import EngineLimits, LimitChoices, sequence_limits, token_limits
from analyzer.result import Origin, Trial
from analyzer.search.budget import Budget
from perf.confirmation import RATE_MARGIN, seconds_for_a_verdict
from perf.measurement import Measurement
from perf.streams.capacity import StreamSearch
from perf.streams.meter import StreamMeter
from repotool.errors import RepotoolError

# Short runs of streams are noisy, so other limits must beat the best so far by this much, on the same requests.
CLEAR_GAIN = 1.15
_DEFAULT_SEQUENCES = 256
# Shares of the time that the set-up left.
_WAVES_END, _OWN_ENDS = 0.07, 0.18
_SWEEP_ENDS = 0.42, 0.65
_TRIAL_SHARE = 0.07
_CLOSING_S = 3.0


@dataclass
class LimitSweep:
    meter: StreamMeter
    engine: TunableEngine | None  # None where the limits can't be changed.
    restart: Callable[[EngineLimits], None]
    choices: LimitChoices
    budget: Budget
    seed: int
    max_gpu_memory_mib: float | None
    on_status: Callable[[str], None]
    on_trial: Callable[[Trial], None]
    trials: list[Trial] = field(default_factory=list)
    searches: dict[int, StreamSearch] = field(default_factory=dict)  # By the trial's number.
    untried: list[EngineLimits] = field(default_factory=list)

    def run(self) -> tuple[Trial, Measurement] | None:
        """The winner, and the run that its rate comes from."""
        self._began = time.monotonic()
        self._seeds = itertools.count(self.seed + 1)
        self._serving = self.engine.own if self.engine else EngineLimits()
        self.on_status("Measuring your own limits")
        own = StreamSearch(self.meter, self._seeds)
        if not own.measure_alone():
            self._record(Origin.OWN, self._serving, own)
            return None
        own.approach(own.first_rate(self._moment(_WAVES_END)), self._moment(_OWN_ENDS))
        self._set_yardstick(own)
        self._best = self._record(Origin.OWN, self._serving, own)
        for limits in self._candidates(own):
            # However short the budget, one other config is tried.
            if self.budget.limited and len(self.trials) > 1 and time.monotonic() > self._sweep_deadline(own):
                self.untried.append(limits)
            else:
                self._challenge(limits)
        return None if self._best.excluded else self._confirm(self._best)

    def _candidates(self, own: StreamSearch) -> Iterator[EngineLimits]:
        """Sequences first, and then batched tokens with the best of those."""
        if self.engine is None:
            return
        first, choices = self.engine.own, self.choices
        if choices.sequences and choices.batched_tokens:
            grid = itertools.starmap(EngineLimits, itertools.product(choices.sequences, choices.batched_tokens))
            yield from (each for each in grid if each != first)
            return
        latency_s = max(run.latency_ms["mean"] or 0.0 for run in own.runs) / 1e3
        for count in choices.sequences or sequence_limits(first.max_sequences, own.estimate() * latency_s):
            if count != first.max_sequences:
                yield EngineLimits(count, first.max_batched_tokens and max(first.max_batched_tokens, count))
        stream, base = own.waves[0].stream, self._best.limits or first
        prompt = (stream and stream.mean_prompt_tokens) or len(self.meter.prompts.requests[0].prompt.split())
        for count in choices.batched_tokens or token_limits(
            base.max_batched_tokens, prompt, self.engine.fewest_batched_tokens
        ):
            # vLLM refuses fewer batched tokens than sequences.
            sequences = count if count < (base.max_sequences or _DEFAULT_SEQUENCES) else base.max_sequences
            if count != base.max_batched_tokens:
                yield EngineLimits(sequences, count)

    def _set_yardstick(self, search: StreamSearch) -> None:
        """A run at this config's limit, whose very arrivals and prompts each challenger will get."""
        if self.engine:
            load = search.load(search.estimate(), _TRIAL_SHARE * self.budget.seconds, next(self._seeds))
            self._yardstick = load, search.estimate(runs=[search.run(load)])

    def _challenge(self, limits: EngineLimits) -> None:
        self.on_status(f"Measuring {limits}")
        search, (load, to_beat) = StreamSearch(self.meter, self._seeds), self._yardstick
        try:
            self._serve(limits)
        except RepotoolError as error:
            self._record(Origin.GRID, limits, search, error.cause)
            return
        implied = search.estimate(runs=[search.run(load)]) if search.measure_alone() else 0.0
        is_allowed = not self._trial(0, Origin.GRID, limits, search, None).excluded
        wins = is_allowed and implied > (0.0 if self._best.excluded else CLEAR_GAIN * to_beat)
        if wins:
            search.approach(implied, time.monotonic() + _TRIAL_SHARE * self.budget.seconds)
            self._set_yardstick(search)
        trial = self._record(Origin.GRID, limits, search)
        self._best = trial if wins else self._best

    def _confirm(self, best: Trial) -> tuple[Trial, Measurement] | None:
        self.on_status(f"Confirming {best.limits}")
        self._serve(best.limits or EngineLimits())
        search, probes = self.searches[best.number], len(self.searches[best.number].runs)
        deadline = self._moment(1.0) if self.budget.limited else time.monotonic() + self.budget.seconds
        run = search.confirm(deadline)
        # A probe's rate stands in only if no longer run has missed at or below it.
        refuted = min((each.offered_rps or 0.0 for each in search.runs[probes:]), default=float("inf"))
        run = run or search.best_probe(below=refuted)
        self.trials[best.number - 1] = best = self._trial(best.number, best.origin, best.limits, search, None)
        return (best, run) if run else None

    def _serve(self, limits: EngineLimits) -> None:
        if limits != self._serving:
            self._serving = EngineLimits(0, 0)  # Nothing, should the restart fail.
            self.restart(limits)
            self._serving = limits

    def _record(self, origin: Origin, limits: EngineLimits, search: StreamSearch, failure: str | None = None) -> Trial:
        self.trials.append(trial := self._trial(len(self.trials) + 1, origin, limits, search, failure))
        self.searches[trial.number] = search
        self.on_trial(trial)
        return trial

    def _trial(
        self, number: int, origin: Origin, limits: EngineLimits | None, search: StreamSearch, failure: str | None
    ) -> Trial:
        runs, held = [*search.waves, *search.runs], search.best_probe()
        shown = held or min(search.runs, key=lambda run: run.offered_rps or 0.0, default=next(iter(runs), None))
        memory = max((run.gpu.memory_mib for run in runs if run.gpu and run.gpu.memory_mib), default=None)
        is_too_large = memory and self.max_gpu_memory_mib and memory > self.max_gpu_memory_mib
        errors = next((error for run in search.waves[:1] for error in run.error_messages), None)
        return Trial(
            number,
            origin,
            settings={},
            runs=runs,
            interpolated_rate_rps=search.estimate() if search.runs else None,
            max_rate_rps=held.offered_rps if held else None,
            throughput_rps=shown.throughput_rps if shown else None,
            p95_ms=shown.latency_ms["p95"] if shown else None,
            gpu_memory_mib=memory,
            failure=failure or errors,
            excluded="over the limit on GPU memory" if is_too_large else None,
            limits=limits,
            stream=shown.stream if shown else None,
        )

    def _moment(self, share: float) -> float:
        end = self.budget.started + self.budget.seconds - _CLOSING_S
        return self._began + share * (end - self._began)

    def _sweep_deadline(self, own: StreamSearch) -> float:
        """Early enough for two confirming runs with all their samples, where the budget has room for them."""
        needed = seconds_for_a_verdict(RATE_MARGIN * own.estimate(), self.meter.objectives)
        earliest, latest = map(self._moment, _SWEEP_ENDS)
        return min(latest, max(earliest, self._moment(1.0) - 2 * needed))

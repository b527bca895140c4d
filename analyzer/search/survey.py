"""The cheap half of a search: profile the placements, then simulate every way to batch on each."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from analyzer.search.bench import Bench
from analyzer.search.choice import TIE, complexity, cost
from analyzer.search.profile import Profile
from analyzer.search.setting import Candidate, Setting, describe, placements_of, unbatched
from analyzer.search.simulator import Simulator
from analyzer.search.space import Placement, Space, placed
from repotool.errors import RepotoolError

_WORTHWHILE_GAIN = 1.03
_AMPLE = 1.5
_LIGHTLY_USED = 0.5
_STRAIN_TIE = 1.12  # Near the limit, about 3% of the rate.
_SIMULATION_SHARE = 0.03  # Of the budget.


@dataclass
class Survey:
    bench: Bench
    simulator: Simulator
    spaces: Mapping[str, Space]
    profiles: list[Profile]
    on_profile: Callable[[Sequence[Profile]], None]
    on_status: Callable[[str], None]
    failures: list[tuple[Candidate, str]] = field(default_factory=list)
    _predictions: dict[tuple[Setting, ...], float] = field(default_factory=dict)
    _profile_seconds: float = 0.0

    def run(self) -> None:
        """Start from the user's placements, and vary one model's at a time, the busiest model first.

        Meanwhile the lightly used models get only what they need, since their spare threads would take its cores.
        """
        own = {name: tunable.own for name, tunable in self.bench.tunables.items()}
        best = self._profile(placements_of(own))
        if best is None:
            raise RepotoolError(f"The config as it stands could not be measured. {self.failures[-1][1]}")
        lean = {name: placement for name in best.busiest_first[1:] if (placement := self._lean(name, best))}
        layout, varied = placements_of(own) | lean, set[str]()
        while name := next((name for name in best.busiest_first if name not in varied), None):
            varied.add(name)
            is_settled = layout[name] == lean.get(name) and best.busy.get(name, 0.0) < _LIGHTLY_USED
            if is_settled and self.bench.budget.limited:
                continue
            found = [best, *self._vary(name, layout)]
            allowed = [each for each in found if self.spaces[name].allows(unbatched(each.settings[name]))]
            best = max(allowed, key=self._promise, default=best)
            layout = placements_of(best.settings)

    def profile_for(self, candidate: Candidate) -> Profile | None:
        return self._find(placements_of(candidate))

    def predict(self, candidate: Candidate) -> float | None:
        """None where the candidate's placements have not been profiled."""
        profile, key = self.profile_for(candidate), tuple(candidate.values())
        if profile and key not in self._predictions:
            self._predictions[key] = self.simulator.highest_rate(candidate, profile)
        return self._predictions.get(key)

    def shortlist(self) -> list[Candidate]:
        """The best of each placement first, since the simulator is less sure between placements than within one."""
        self.on_status("Simulating")
        allowed = [profile for profile in self.profiles if self._is_allowed(profile)]
        allowed.sort(key=lambda profile: self._rank(profile.settings))
        deadline = time.monotonic() + _SIMULATION_SHARE * self.bench.budget.seconds
        found = [self._best_batchings(profile, deadline) for profile in allowed]
        ranked = sorted(found, key=lambda variants: self._rank(variants[0]))
        return [variants[0] for variants in ranked] + [each for variants in ranked[:1] for each in variants[1:]]

    def _rank(self, candidate: Candidate) -> tuple[object, ...]:
        rate, wanted = self.predict(candidate) or 0.0, self.bench.question.rate_rps
        return (0, cost(candidate, self.bench.tunables)) if wanted and rate >= wanted else (1, -rate)

    def _is_allowed(self, profile: Profile) -> bool:
        return all(self.spaces[name].allows(unbatched(setting)) for name, setting in profile.settings.items())

    def _find(self, placements: Mapping[str, Placement]) -> Profile | None:
        return next((each for each in self.profiles if placements_of(each.settings) == placements), None)

    def _promise(self, profile: Profile) -> float:
        return self.predict(profile.settings) or 0.0

    def _lean(self, name: str, profile: Profile) -> Placement | None:
        """The smallest placement at which the model would still be lightly used. None for one that is busy."""
        tunable, busy = self.bench.tunables[name], profile.busy.get(name)
        if busy is None or busy >= _LIGHTLY_USED:
            return None

        def size(placement: Placement) -> tuple[int, int]:
            return cost({name: placed(tunable.own, placement)}, self.bench.tunables)

        needed = size(profile.settings[name].placement)[0] * busy / _LIGHTLY_USED
        return min((each for each in self.spaces[name].placements if size(each)[0] >= needed), key=size, default=None)

    def _vary(self, name: str, start: Mapping[str, Placement]) -> Iterator[Profile]:
        wanted = self.bench.question.rate_rps
        placements = self.spaces[name].placements
        if wanted:
            placements = sorted(placements, key=lambda placement: placement[0] * (placement[1] or 1))
        previous = 0.0
        for placement in placements:
            layout = {**start, name: placement}
            # A search of one placement is hardly one, so the second may borrow time from the trials.
            stage = "profile" if len(self.profiles) > 1 else "measure"
            if not self._find(layout) and self.bench.budget.left_for(stage) < self._profile_seconds:
                return
            profile = self._profile(layout)
            promise = self._promise(profile) if profile else 0.0
            if profile:
                yield profile
            # Where only the count varies, it is raised for as long as that helps.
            stalled = placement[1] is None and promise <= _WORTHWHILE_GAIN * previous
            if self.bench.budget.limited and (stalled or (wanted and promise > _AMPLE * wanted)):
                return
            previous = promise

    def _profile(self, placements: Mapping[str, Placement]) -> Profile | None:
        if known := self._find(placements):
            return known
        widest, modest = (
            {name: placed(self._widest(name, beyond_own), placement) for name, placement in placements.items()}
            for beyond_own in (True, False)
        )
        for candidate in (widest, modest)[: 1 + (widest != modest)]:  # A model may not take batches beyond the user's.
            self.on_status(f"Profiling {describe(candidate)}")
            started = time.monotonic()
            try:
                self.profiles.append(self.bench.profile(candidate))
            except RepotoolError as error:
                self.failures.append((candidate, error.cause))
                continue
            self._profile_seconds = time.monotonic() - started
            self.on_profile(self.profiles)
            return self.profiles[-1]
        return None

    def _widest(self, name: str, beyond_own: bool) -> Setting:
        """The setting that forms the largest batches without waiting for them."""
        own = self.bench.tunables[name].own.max_batch_size
        return max(
            (each for each in self.spaces[name].batchings if beyond_own or each.max_batch_size <= own),
            key=lambda each: (each.batching, each.max_batch_size, not each.preferred, -each.delay_us),
        )

    def _best_batchings(self, profile: Profile, deadline: float) -> list[Candidate]:
        """Each way to batch is simulated once, at the rate that the best so far holds, one model at a time."""
        variants: list[Candidate] = [profile.settings]
        for name in reversed(profile.busiest_first):
            best, profiled = variants[0], profile.settings[name]
            options = [
                {**best, name: setting}
                for setting in self.spaces[name].at(profiled.placement)
                if setting.max_batch_size <= profiled.max_batch_size or not setting.batching
            ]
            if time.monotonic() > deadline:  # Only the maximum batch, which matters most.
                options = [each for each in options if not (each[name].delay_us or each[name].preferred)]
            variants = self._least_strained(options, profile, 0.95 * (self.predict(best) or 0.0))
        return variants

    def _least_strained(self, options: Sequence[Candidate], profile: Profile, rate: float) -> list[Candidate]:
        if self.bench.question.objectives and rate:
            strains = [self.simulator.strain(option, profile, rate) for option in options]
            tie = _STRAIN_TIE
        else:
            strains = [1 / self.simulator.capacity(option, profile) for option in options]
            tie = 1 + TIE
        # A lower maximum refuses requests that clients may send, and caps a machine that is faster than when profiled.
        strains = [strain * tie ** self._lowered(each) for strain, each in zip(strains, options, strict=True)]
        ranks = [
            (max(strain, tie * min(strains)), complexity(each, self.bench.tunables))
            for strain, each in zip(strains, options, strict=True)
        ]
        simplest, strongest = options[ranks.index(min(ranks))], options[strains.index(min(strains))]
        return [simplest] if simplest == strongest else [simplest, strongest]

    def _lowered(self, candidate: Candidate) -> int:
        tunables = self.bench.tunables
        return sum(each.max_batch_size < tunables[name].own.max_batch_size for name, each in candidate.items())

"""Simulating the grid: the best way to batch on each placement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from analyzer.candidate import Candidate, InstanceLayout
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.constants import CONTENDER, IDLE_LOAD, LEAST_LOAD, LIGHT_LOADS, TIE
from analyzer.tuning.ranking import rank
from analyzer.tuning.simulator import Simulator


@dataclass(frozen=True)
class GridSimulation:
    space: BatchingSpace
    simulator: Simulator
    latency_ms: float
    is_eligible: Callable[[Candidate], bool]
    slowness: Callable[[Candidate], float]
    has_time: Callable[[], bool]

    def leaders(self) -> list[Candidate]:
        """One for each placement of the bottleneck that may win. In a pipeline, the other models get what they need."""
        start = self.space.start()
        for name in self.simulator.visits:
            plain = [
                each
                for placement in self._placements(name)
                for each in self._options(start, name, placement, plain=True)
            ]
            if not plain:
                return []
            start = max(plain, key=lambda each: self._capacity_of(name, each))
        bottleneck = self.bottleneck(start)
        options = {each: self._options(start, bottleneck, each) for each in self._placements(bottleneck)}
        ceilings = {key: max(map(self._capacity, each), default=0.0) for key, each in options.items()}
        leaders: list[Candidate] = []
        for placement in sorted(options, key=lambda each: -ceilings[each]):
            # A placement with no chance of the highest rate may still be the cheapest to carry the user's.
            wanted = self.simulator.question.rate_rps or math.inf
            bar = min(wanted, CONTENDER * max(map(self.score, leaders[:1]), default=0.0))
            if options[placement] and ceilings[placement] >= bar:
                leaders.append(self._best(options[placement]))
        for name in self.simulator.visits.keys() - {bottleneck} if leaders else ():
            best = max(leaders, key=self.score)
            options_of_name = [
                each for placement in self._placements(name) for each in self._options(best, name, placement)
            ]
            simplest = min(options_of_name, key=self.space.complexity, default=best)
            has_room = self._capacity(best) < IDLE_LOAD * self._capacity_of(name, simplest)
            setting = (simplest if has_room else self._best(options_of_name or [best])).settings[name]
            leaders = [each.with_setting(name, setting) for each in leaders]
        return leaders

    def rebatched(self, leader: Candidate) -> Candidate:
        """The best way for its bottleneck to batch, by the table as it now stands."""
        name = self.bottleneck(leader)
        options = self._options(leader, name, leader.settings[name].placement)
        return next(iter(rank([self._best(options or [leader]), leader], self.score, self.space)), leader)

    def bottleneck(self, candidate: Candidate) -> str:
        capacities = self.simulator.capacities(candidate)
        return min(capacities, key=capacities.__getitem__)

    def _best(self, options: Sequence[Candidate]) -> Candidate:
        """The simplest of those that tie with the strongest."""
        simplest_first = sorted(options, key=self.space.complexity)
        if not self.simulator.question.objectives:
            return next(iter(rank(options, self.score, self.space)), simplest_first[0])
        best, score = simplest_first[0], self.score(simplest_first[0])
        if not score and self.simulator.strain(best, LEAST_LOAD * self._capacity(best), briefly=True) > 1:
            return best  # A request that has the server to itself is too slow, and no batching shortens that.
        # The bar starts high, since capacity alone then rules out most configs, and is lowered until one clears it.
        strongest_first = sorted(simplest_first, key=self._capacity, reverse=True)
        bar = self._capacity(strongest_first[0])
        while score < bar and bar > LEAST_LOAD * self._capacity(strongest_first[0]):
            bar *= CONTENDER
            for candidate in strongest_first:
                rate = max(bar, (1 + TIE / 2) * score)
                if (score < bar or self.has_time()) and self._may_reach(candidate, rate, best):
                    best, score = max((best, score), (candidate, self.score(candidate)), key=lambda pair: pair[1])
        rate, top = (1 - TIE / 2) * score, best
        best = next(each for each in simplest_first if each == top or self._may_reach(each, rate, top))
        if not (rate and any(setting.delay_us for setting in best.settings.values())):
            return best
        # No delay is simpler than another, so take the one that leaves the most room at its worst load.
        alike = [each for each in options if self.space.complexity(each) == self.space.complexity(best)]
        tied = [each for each in alike if each == best or self._may_reach(each, rate, top)]
        return min(tied, key=lambda each: self._worst_strain(each, rate))

    def _worst_strain(self, candidate: Candidate, limit: float) -> float:
        slowness = self.slowness(candidate)
        return max(self.simulator.strain(candidate, limit, slowness, briefly=True, load=load) for load in LIGHT_LOADS)

    def _may_reach(self, candidate: Candidate, rate: float, best: Candidate) -> bool:
        """One short simulation rules out most configs, where finding a limit takes tens of long ones."""
        if not rate:
            return True
        strain = self.simulator.strain(best, rate, self.slowness(best), briefly=True)
        # The best so far may be held down by its capacity, or by its latency at light loads, and not by this strain.
        bar = max(1.0, min(strain, 1 / CONTENDER))
        slowness = self.slowness(candidate)
        is_promising = self.simulator.strain(candidate, rate, slowness, briefly=True) < bar
        return is_promising and self.simulator.holds_up_to(candidate, rate, slowness)

    def score(self, candidate: Candidate) -> float:
        """Its limit, or for the lowest latency 1/p95. Of those that can't carry a rate, the strongest leads."""
        question = self.simulator.question
        if question.wants_lowest_latency and question.rate_rps:
            return 1 / self.simulator.strain(candidate, question.rate_rps, briefly=True) or 1e-12 * self._capacity(
                candidate
            )
        return self.simulator.limit(candidate, self.slowness(candidate))

    def _capacity(self, candidate: Candidate) -> float:
        return self.simulator.capacity(candidate, self.slowness(candidate))

    def _capacity_of(self, name: str, candidate: Candidate) -> float:
        return self.simulator.capacities(candidate).get(name, 0.0)

    def _placements(self, name: str) -> list[InstanceLayout]:
        """Those that were timed, without the instances that would only wait their turn."""
        kept: list[InstanceLayout] = []
        for count, threads in sorted(self.space.models[name].placements, key=lambda each: each[0]):
            if table := self.simulator.table(name, threads):
                fewer = max((each for each, its_threads in kept if its_threads == threads), default=0)
                is_timed = count in table.overlap_ms or (not table.overlap_ms and count == 2)
                if not fewer or (is_timed and table.speedup(count) > (1 + TIE) * table.speedup(fewer)):
                    kept.append((count, threads))
        return kept

    def _options(self, base: Candidate, name: str, placement: InstanceLayout, plain: bool = False) -> list[Candidate]:
        table = self.simulator.table(name, placement[1])
        assert table is not None
        batchings = self.space.models[name].batchings(self.latency_ms, table)
        if plain:
            batchings = [each for each in batchings if not (each.delay_us or each.preferred)] or batchings
        options = (base.with_setting(name, each.placed(placement)) for each in batchings)
        return [each for each in options if self.is_eligible(each)]

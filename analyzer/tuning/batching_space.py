"""The space of Triton's own settings, over all the models that are tuned together."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from analyzer.candidate import Candidate, InstanceLayout, Setting
from analyzer.tuning.constants import (
    DELAY_SHARES,
    MOST_GRID_POINTS,
)
from analyzer.tuning.model_space import ModelSpace, delays_us, setting_complexity
from analyzer.tuning.space import Lead
from repotool.errors import RepotoolError


@dataclass(frozen=True)
class BatchingSpace:
    models: Mapping[str, ModelSpace]
    rows: int = 1

    @property
    def own(self) -> Candidate:
        return Candidate({name: model.own for name, model in self.models.items()})

    @property
    def unbatched(self) -> Candidate:
        return Candidate(
            {name: each.own.unbatched() if each.largest_batch else each.own for name, each in self.models.items()}
        )

    def start(self) -> Candidate:
        settings = {}
        for name, model in self.models.items():
            placement = model.own.placement if model.own.placement in model.placements else model.placements[0]
            options = model.listed or [each.placed(placement) for each in model.batchings(0.0)]
            settings[name] = min(options, key=lambda each: (not each.batching, *setting_complexity(each, model.own)))
        return Candidate(settings)

    def allows(self, candidate: Candidate) -> bool:
        return all(self.models[name].allows(setting) for name, setting in candidate.settings.items())

    def around(self, lead: Lead, *, only_given: bool) -> list[Candidate]:
        if any(model.listed for model in self.models.values()):
            return self._listed_around(lead.candidates[0]) if not only_given else self.grid(lead)
        leader, name = lead.candidates[0], lead.bottleneck or next(iter(self.models))
        model, base = self.models[name], leader.settings[name]
        axes: dict[str, Sequence[Any]] = {"placement": self._placements(name, lead, only_given)}
        others = []
        if model.largest_batch:
            base, given = replace(base, batching=True), model.narrowing
            delays, preferred = self._variations(name, base, lead) if not only_given else ([], [])
            axes |= {
                "preferred": given.preferred_sizes or [base.preferred, *preferred],
                "delay_us": given.queue_delays_us or [base.delay_us, *delays],
                "max_batch_size": given.max_batch_sizes or [base.max_batch_size],
            }
            another = model.own.max_batch_size if model.own.max_batch_size != base.max_batch_size else None
            others = [] if only_given else [replace(base, max_batch_size=another or base.max_batch_size // 2)]
        points = [
            replace(base.placed(placement), **dict(zip(list(axes)[1:], values, strict=True)))
            for placement, *values in itertools.product(*axes.values())
        ]

        def order(setting: Setting) -> tuple[object, ...]:
            """Those that need the same memory stand together, since on a GPU any other change costs a restart."""
            changes = sum(getattr(setting, axis) != getattr(base, axis) for axis in axes)
            size = setting.instances, setting.threads or 0, setting.max_batch_size
            return changes > 1, size != (base.instances, base.threads or 0, base.max_batch_size), size, changes

        points.sort(key=order)
        return [
            leader.with_setting(name, each)
            for each in dict.fromkeys([*points, *others])
            if model.allows(each)
            and (not model.largest_batch or max((model.least_batch, *each.preferred)) <= each.max_batch_size)
        ]

    def grid(self, lead: Lead) -> list[Candidate]:
        options = [
            model.listed
            or [each.placed(placement) for placement in model.placements for each in model.batchings(lead.latency_ms)]
            for model in self.models.values()
        ]
        if (points := math.prod(map(len, options))) > MOST_GRID_POINTS:
            raise RepotoolError(
                f"The grid has {points:,} configs, and the limit is {MOST_GRID_POINTS:,}.",
                "Narrow it with --instances, --max-batch-sizes, --queue-delays and --preferred-sizes.",
            )
        return [Candidate(dict(zip(self.models, each, strict=True))) for each in itertools.product(*options)]

    def complexity(self, candidate: Candidate) -> tuple[int, ...]:
        each = [self.models[name].complexity(setting) for name, setting in candidate.settings.items()]
        return tuple(map(sum, zip(*each, strict=True)))

    def cost(self, candidate: Candidate) -> tuple[int, ...]:
        """The cores that it may occupy, and its instances, each of which holds a copy of the weights."""
        counts = self.instances(candidate)
        threads = {name: each.threads or self.models[name].default_threads for name, each in candidate.settings.items()}
        return sum(count * threads[name] for name, count in counts.items()), sum(counts.values())

    def sizes(self, candidate: Candidate) -> tuple[float, ...]:
        return tuple(size for each in candidate.settings.values() for size in (each.instances, each.max_batch_size))

    def saturating(self, candidate: Candidate) -> int:
        counts = self.instances(candidate)
        return max(
            2 * counts[name] * max(1, each.backlog_batch // self.rows) for name, each in candidate.settings.items()
        )

    def instances(self, candidate: Candidate) -> dict[str, int]:
        return {name: setting.instances * self.models[name].copies for name, setting in candidate.settings.items()}

    def _listed_around(self, leader: Candidate) -> list[Candidate]:
        def changes(point: tuple[str, Setting]) -> int:
            return sum(value != vars(leader.settings[point[0]])[key] for key, value in vars(point[1]).items())

        points = [(name, each) for name, model in self.models.items() for each in model.listed]
        return list(dict.fromkeys(leader.with_setting(*point) for point in sorted(points, key=changes)))

    def _placements(self, name: str, lead: Lead, only_given: bool) -> list[InstanceLayout]:
        """The most promising for each value that the user gave; or else for the leader's count, and for one other."""
        model = self.models[name]
        given = model.narrowing
        firsts: dict[object, InstanceLayout] = {}
        for count, threads in [*(each.settings[name].placement for each in lead.candidates), *model.placements]:
            varies_count = given.instances or not only_given
            firsts.setdefault((count if varies_count else None, threads if given.threads else None), (count, threads))
        return list(firsts.values())[: None if given.instances or given.threads or not lead.table else 2]

    def _variations(self, name: str, base: Setting, lead: Lead) -> tuple[list[int], list[tuple[int, ...]]]:
        """Two other delays and another list of preferred sizes, far enough from the leader's to show a difference."""
        delays = delays_us(lead.latency_ms, *DELAY_SHARES[::2])
        delays.remove(min(delays[1:] if base.delay_us else delays, key=lambda each: abs(each - base.delay_us)))
        side = lead.run.server.get(name)
        typical = 1 << max(1, round(math.log2(max(1.0, (side and side.mean_batch_size) or 1.0))))
        sizes = self.models[name].fast_sizes(lead.table, lead.latency_ms)[-2:] or [typical, 2 * typical]
        fitting = tuple(size for size in sizes if size < base.max_batch_size) or (max(1, base.max_batch_size // 2),)
        return delays, [() if base.preferred else fitting]

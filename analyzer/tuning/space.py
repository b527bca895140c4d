"""The configs that a search may try: what all searches ask of them, and the space of Triton's own settings."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from analyzer.candidate import Candidate, Fields, InstanceLayout, Setting
from analyzer.tuning.constants import (
    DELAY_SHARES,
    INSTANCE_COUNTS,
    LARGEST_BATCH,
    LONG_DELAY_SHARES,
    MOST_GPU_INSTANCES,
    MOST_GRID_POINTS,
)
from analyzer.tuning.cost_table import CostTable
from analyzer.tuning.tunable import Tunable
from perf.measurement import Measurement
from repotool.errors import RepotoolError
from repotool.processes import usable_cores


@dataclass(frozen=True)
class Narrowing:
    """The values that the user allows, where they name any."""

    instances: Sequence[int] = ()
    threads: Sequence[int] = ()
    max_batch_sizes: Sequence[int] = ()
    queue_delays_us: Sequence[int] = ()
    preferred_sizes: Sequence[tuple[int, ...]] = ()

    @property
    def of_batching(self) -> bool:
        return bool(self.max_batch_sizes or self.queue_delays_us or self.preferred_sizes)

    @property
    def is_whole_grid(self) -> bool:
        return all((self.instances, self.max_batch_sizes, self.queue_delays_us, self.preferred_sizes))


@dataclass(frozen=True)
class Lead:
    """What is known when the sweep is planned."""

    candidates: Sequence[Candidate]  # The best of each placement, the leader first.
    run: Measurement  # The leader's latest.
    latency_ms: float  # What a request may take.
    bottleneck: str | None = None
    table: CostTable | None = None  # The bottleneck's.


class Space(Protocol):
    @property
    def own(self) -> Candidate: ...

    @property
    def unbatched(self) -> Candidate | None: ...

    def start(self) -> Candidate:
        """A plain config that is allowed, for a search that has no simulator to choose one."""

    def allows(self, candidate: Candidate) -> bool: ...

    def around(self, lead: Lead, *, only_given: bool) -> list[Candidate]:
        """The leader with its settings varied, the nearest first. `only_given` keeps to the values the user gave."""

    def grid(self, lead: Lead) -> list[Candidate]: ...

    def complexity(self, candidate: Candidate) -> tuple[int, ...]:
        """Among configs that are tied, the least wins."""

    def cost(self, candidate: Candidate) -> tuple[int, ...]:
        """What a config takes of its machine."""

    def sizes(self, candidate: Candidate) -> tuple[float, ...]:
        """A config needs at least the memory of one that is no larger in any of these."""

    def saturating(self, candidate: Candidate) -> int:
        """Enough requests in flight for a full batch on each instance, and another waiting."""

    def instances(self, candidate: Candidate) -> dict[str, int]: ...


@dataclass(frozen=True)
class ModelSpace:
    own: Setting
    placements: Sequence[InstanceLayout]  # The likeliest to win come first.
    narrowing: Narrowing
    least_batch: int  # The most rows that one request may bring.
    largest_batch: int  # Zero where its batching is not ours to tune.
    copies: int = 1
    default_threads: int = 1
    listed: Sequence[Setting] = ()  # Where the user spells out configs, these are all that may be tried.

    def allows(self, setting: Setting) -> bool:
        if self.listed:
            return setting in self.listed
        given = self.narrowing
        checks: list[tuple[object, Sequence[object]]] = [
            (setting.instances, given.instances),
            (setting.threads, given.threads),
            (setting.batching, [True] if given.of_batching else []),
            (setting.max_batch_size, given.max_batch_sizes),
            (setting.delay_us, given.queue_delays_us),
            (setting.preferred, given.preferred_sizes),
        ]
        return all(value in allowed for value, allowed in checks if allowed)

    def batchings(self, latency_ms: float, table: CostTable | None = None) -> list[Setting]:
        """Each way to batch, at the user's own placement. A table proposes its own sizes, and long delays."""
        if self.listed:
            return list(dict.fromkeys(each.placed(self.own.placement) for each in self.listed))
        if not self.largest_batch:
            return [self.own]
        fast = self.fast_sizes(table, latency_ms)
        shares = (*DELAY_SHARES, *LONG_DELAY_SHARES) if table else DELAY_SHARES
        delays = self.narrowing.queue_delays_us or delays_us(latency_ms, *shares)
        settings = [self.own.unbatched(), self.own]
        for size in self._max_batch_sizes(table, fast):
            below = tuple(each for each in fast if each <= size)
            choices = [(), below, below[1:], below[-2:]] if table else [(), (size // 2,), (size // 4, size // 2)]
            choices = [each for each in choices if min(each, default=2) > 1 and each != (size,)]
            settings += [
                replace(self.own, batching=True, max_batch_size=size, delay_us=delay, preferred=preferred)
                for preferred in self.narrowing.preferred_sizes or choices
                if all(each <= size for each in preferred)
                for delay in delays
            ]
        return [each for each in dict.fromkeys(settings) if self.allows(each.placed(self.placements[0]))]

    def complexity(self, setting: Setting) -> tuple[int, ...]:
        return *_complexity(setting, self.own), self.listed.index(setting) if setting in self.listed else 0

    def fast_sizes(self, table: CostTable | None, latency_ms: float) -> list[int]:
        return [rows for rows in table.fast_sizes if rows > 1 and table.batch_ms[rows] < latency_ms] if table else []

    def _max_batch_sizes(self, table: CostTable | None, fast: Sequence[int]) -> list[int]:
        most = min(self.largest_batch, max(table.batch_ms)) if table else self.largest_batch
        proposed = {1 << power for power in range(1, most.bit_length())}
        if table:  # The sizes between, and each that the next is no improvement on.
            proposed |= {size * 3 // 2 for size in proposed} | {*fast, *table.peaks}
        sizes = self.narrowing.max_batch_sizes or {
            self.own.max_batch_size,
            *(each for each in proposed if each <= most),
        }
        return sorted(size for size in sizes if size >= self.least_batch)


def delays_us(latency_ms: float, *shares: float) -> list[int]:
    """Rounded, as a person would write them."""
    return list(
        dict.fromkeys(int(float(f"{share * latency_ms * 1e3:.{1 if share < 0.25 else 2}g}")) for share in shares)
    )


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
            settings[name] = min(options, key=lambda each: (not each.batching, *_complexity(each, model.own)))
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


def _complexity(setting: Setting, own: Setting) -> tuple[int, ...]:
    return (
        setting.instances,
        bool(setting.preferred),
        bool(setting.delay_us),
        setting.max_batch_size < own.max_batch_size,  # That refuses requests which clients may send today.
        setting != own,
        abs(setting.max_batch_size - own.max_batch_size),
        setting.batching != own.batching,
        setting.threads or 0,
    )


def model_space(tunable: Tunable, narrowing: Narrowing, cores: int | None, least_batch: int) -> ModelSpace:
    """`cores` is None for a remote server, whose cores are unknown."""
    own, model = tunable.own, tunable.model
    if not tunable.thread_parameter:
        narrowing = replace(narrowing, threads=())
    if not tunable.can_batch:
        narrowing = Narrowing(narrowing.instances, narrowing.threads)
    # An engine's profile fixes its largest batch, and a Python model's auto-complete refuses a larger one.
    is_fixed = model.spec.file_fixes_max_batch or model.open_ended
    largest = max(narrowing.max_batch_sizes or [own.max_batch_size, 0 if is_fixed else LARGEST_BATCH])
    space = ModelSpace(
        own,
        list(_placements(tunable, narrowing, cores)),
        narrowing,
        least_batch,
        largest if tunable.can_batch else 0,
        tunable.copies,
        usable_cores() if tunable.thread_parameter else 1,
    )
    if not space.batchings(0.0):
        raise RepotoolError(
            f"No config of {model.name!r} has the values given: a request may bring {least_batch} rows, and "
            "no preferred size may exceed the maximum batch.",
            "Give --max-batch-sizes a larger size.",
        )
    return space


def listed_space(tunable: Tunable, choices: Sequence[Fields], given: Narrowing, least_batch: int) -> ModelSpace:
    """The user's config with each of `choices`, and each of those with every value `given`. The rest stays theirs."""
    axes: dict[str, Sequence[Any]] = {"instances": given.instances}
    if tunable.thread_parameter:
        axes["threads"] = given.threads
    if tunable.can_batch and given.of_batching:
        axes |= {"batching": [True], "max_batch_size": given.max_batch_sizes}
        axes |= {"delay_us": given.queue_delays_us, "preferred": given.preferred_sizes}
    axes = {name: values for name, values in axes.items() if values}
    bases = list(dict.fromkeys(map(tunable.setting, choices)))
    if given.instances and any("instance_group" in dict(each.fields) for each in bases):
        raise RepotoolError("Both --instances and instance_group say how many instances to try.", "Keep one of them.")
    settings = dict.fromkeys(
        replace(base, **dict(zip(axes, values, strict=True)))
        for base in bases
        for values in itertools.product(*axes.values())
    )
    listed = [each for each in settings if not tunable.can_batch or each.max_batch_size >= least_batch]
    if not listed:
        raise RepotoolError(
            f"No config of {tunable.model.name!r} has the values given: a request may bring {least_batch} rows.",
            "Give a larger max_batch_size.",
        )
    # Of values that tie, those that the user has already should win.
    listed.sort(key=lambda each: tunable.config(each) != tunable.config(replace(each, fields=())))
    return ModelSpace(
        tunable.own,
        list(dict.fromkeys(each.placement for each in listed)),
        given,
        least_batch,
        max(each.max_batch_size for each in listed) if tunable.can_batch else 0,
        tunable.copies,
        usable_cores() if tunable.thread_parameter else 1,
        listed,
    )


def _placements(tunable: Tunable, narrowing: Narrowing, cores: int | None) -> Iterator[InstanceLayout]:
    counts = narrowing.instances or [n for n in INSTANCE_COUNTS if n <= MOST_GPU_INSTANCES or not tunable.on_gpu]
    if not tunable.thread_parameter or cores is None:
        threads: Sequence[int | None] = narrowing.threads or [tunable.own.threads]
        return itertools.product(sorted(counts), threads)
    placements = {
        (count, each)
        for count in counts
        if narrowing.instances or (count <= cores and count.bit_count() == 1)
        for each in narrowing.threads or [max(1, cores // count // part) for part in (1, 2, 4, cores)]
    }
    return iter(sorted(placements, key=lambda placement: (-placement[0] * placement[1], placement)))

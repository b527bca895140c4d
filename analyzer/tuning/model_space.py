"""The settings that one model may be given."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from analyzer.candidate import Fields, InstanceLayout, Setting
from analyzer.tuning.constants import (
    DELAY_SHARES,
    INSTANCE_COUNTS,
    LARGEST_BATCH,
    LONG_DELAY_SHARES,
    MOST_GPU_INSTANCES,
)
from analyzer.tuning.cost_table import CostTable
from analyzer.tuning.space import Narrowing
from analyzer.tuning.tunable import Tunable
from repotool.errors import RepotoolError
from repotool.processes import usable_cores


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
        return *setting_complexity(setting, self.own), self.listed.index(setting) if setting in self.listed else 0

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


def setting_complexity(setting: Setting, own: Setting) -> tuple[int, ...]:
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

"""The settings that a search may try for one model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from analyzer.search.setting import Setting, Tunable
from repotool.errors import RepotoolError

Placement = tuple[int, int | None]  # Instances, and the threads of each.
_LARGEST_BATCH = 128
_INSTANCE_COUNTS = (1, 2, 3, 4, 6, 8)
_MOST_GPU_INSTANCES = 4
_DELAYS_AS_SHARES_OF_SLO = (0, 0.01, 0.04, 0.1, 0.2)


@dataclass(frozen=True)
class Narrowing:
    """The values that the user allows, where they name any."""

    instances: Sequence[int] = ()
    threads: Sequence[int] = ()
    max_batch_sizes: Sequence[int] = ()
    queue_delays_us: Sequence[int] = ()
    preferred_sizes: Sequence[tuple[int, ...]] = ()


@dataclass(frozen=True)
class Space:
    """`batchings` holds each way to batch, batching off among them, at the user's own placement."""

    placements: Sequence[Placement]
    batchings: Sequence[Setting]
    narrowing: Narrowing

    def allows(self, setting: Setting) -> bool:
        """Whether a setting, such as the user's own, keeps to what the user has narrowed."""
        limits = self.narrowing
        checks: list[tuple[object, Sequence[object]]] = [
            (setting.instances, limits.instances),
            (setting.threads, limits.threads),
        ]
        if setting.batching:
            checks += [
                (setting.max_batch_size, limits.max_batch_sizes),
                (setting.delay_us, limits.queue_delays_us),
                (setting.preferred, limits.preferred_sizes),
            ]
        return all(value in allowed for value, allowed in checks if allowed)

    def at(self, placement: Placement) -> Iterator[Setting]:
        return (placed(batching, placement) for batching in self.batchings)

    def settings(self) -> Iterator[Setting]:
        return itertools.chain.from_iterable(map(self.at, self.placements))


def placed(setting: Setting, placement: Placement) -> Setting:
    return replace(setting, instances=placement[0], threads=placement[1])


def build_space(
    tunable: Tunable, narrowing: Narrowing, cores: int | None, least_batch: int, slo_ms: float | None
) -> Space:
    """`least_batch` is the most rows that one request may bring, below which the maximum can't go."""
    if not tunable.thread_parameter:
        narrowing = replace(narrowing, threads=())
    if not tunable.can_batch:
        narrowing = Narrowing(narrowing.instances, narrowing.threads)
    batchings = [tunable.unbatched]
    if tunable.can_batch:
        delays = narrowing.queue_delays_us or [
            _round(share * (slo_ms or 50) * 1e3) for share in _DELAYS_AS_SHARES_OF_SLO
        ]
        for size in _batch_sizes(tunable, narrowing, least_batch):
            choices = narrowing.preferred_sizes or [(), (size // 2,), (size // 4, size // 2)]
            batchings += [
                replace(tunable.own, batching=True, max_batch_size=size, delay_us=delay, preferred=preferred)
                for preferred in choices
                if all(1 < each <= size for each in preferred)
                for delay in delays
            ]
    return Space(_placements(tunable, narrowing, cores), list(dict.fromkeys(batchings)), narrowing)


def _round(microseconds: float) -> int:
    return int(float(f"{microseconds:.1g}"))


def _batch_sizes(tunable: Tunable, narrowing: Narrowing, least: int) -> list[int]:
    own = tunable.served.max_batch_size
    # An engine's profile fixes its largest batch, and a Python model's auto-complete refuses a larger one.
    most = own if tunable.model.backend == "tensorrt" or tunable.model.open_ended else max(own, _LARGEST_BATCH)
    defaults = {own, *(2**power for power in range(1, most.bit_length()))}
    sizes = sorted(size for size in narrowing.max_batch_sizes or defaults if size >= least)
    if not sizes:
        raise RepotoolError(
            f"{tunable.name!r} may be sent {least} rows in one request, which none of --max-batch-sizes allows.",
            f"Add a size of at least {least}.",
        )
    return sizes


def _placements(tunable: Tunable, narrowing: Narrowing, cores: int | None) -> list[Placement]:
    """Those most likely to win come first, since the budget may not reach the last."""
    counts = narrowing.instances or [n for n in _INSTANCE_COUNTS if n <= _MOST_GPU_INSTANCES or not tunable.on_gpu]
    if not tunable.thread_parameter:
        return [(count, None) for count in sorted(counts)]
    if cores is None:  # Those of a remote server are unknown.
        choices: Sequence[int | None] = narrowing.threads or [tunable.own.threads]
        return [(count, threads) for count in sorted(counts) for threads in choices]
    placements = [
        (count, threads)
        for count in counts
        if narrowing.instances or (count <= cores and count.bit_count() == 1)
        for threads in narrowing.threads or {max(1, cores // count // part) for part in (1, 2, 4, cores)}
    ]
    placements.sort(key=lambda placement: (-placement[0] * placement[1], placement[0]))
    return list(placements)

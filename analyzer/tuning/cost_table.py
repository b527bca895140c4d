"""What a batch of each size costs, and how much of that cost several instances can overlap. No curve is assumed."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from analyzer.result import BatchCosts
from analyzer.tuning.constants import EVERY_SIZE_UP_TO, LONG, SHORT, SURPRISE, TIMING_ROUNDS, WAVES

# For each model that ran, the mean milliseconds of its batches by their rows.
BatchTimes = Mapping[str, Mapping[int, float]]
# Runs batches of these rows on this many instances at once, each instance running them all in turn.
TimeBatches = Callable[[Sequence[int], int], BatchTimes]
# Runs one batch, of the requests at these quantiles of length.
TimeMix = Callable[[Sequence[float]], BatchTimes]


@dataclass(frozen=True)
class CostTable(BatchCosts):
    def costs(self, most_rows: int) -> list[float]:
        """Milliseconds by rows, from 0. A row beyond the sizes that were timed costs what one does in the largest."""
        largest = max(self.batch_ms)
        rows = np.arange(most_rows + 1)
        return list((_interpolate(self.batch_ms, rows) * np.maximum(1, rows / largest)).tolist())

    def overlaps(self, instances: int, most_rows: int) -> list[float]:
        """Milliseconds by rows, from 0. A count that was not timed overlaps as the nearest one does."""
        costs = self.costs(most_rows)
        if not self.overlap_ms:
            return costs
        nearest = min(self.overlap_ms, key=lambda count: abs(count - instances))
        return list(np.minimum(costs, _interpolate(self.overlap_ms[nearest], np.arange(most_rows + 1))).tolist())

    def length_shares(self, most_rows: int) -> list[float]:
        """By rows, from 0."""
        return list(_interpolate(self.length_share, np.arange(most_rows + 1)).tolist())

    @property
    def fast_sizes(self) -> list[int]:
        """Those where one more row makes every row dearer: a captured graph, a tile's end, the edge of a cliff."""
        *_, before, largest = [1, *sorted(self.batch_ms)]
        ends_fast = self.batch_ms[largest] < (1 - SURPRISE) * self.batch_ms.get(before, 0.0)
        return [*self._before_rises(SURPRISE), *([largest] if ends_fast else [])]

    @property
    def peaks(self) -> list[int]:
        """Those that carry more rows each second than any quicker size, and than the next."""
        return [rows for rows in self._before_rises(0.0) if rows == self.best_size(self.batch_ms[rows])]

    def _before_rises(self, share: float) -> list[int]:
        per_row = [(rows, self.batch_ms[rows] / rows) for rows in sorted(self.batch_ms)]
        return [rows for (rows, cost), (_, after) in itertools.pairwise(per_row) if after > (1 + share) * cost]

    def best_size(self, most_ms: float = math.inf) -> int:
        """The one with the cheapest rows, among those that take no longer than this."""
        sizes = [rows for rows, cost in self.batch_ms.items() if cost <= most_ms] or [min(self.batch_ms)]
        return min(sizes, key=lambda rows: self.batch_ms[rows] / rows)

    def speedup(self, instances: int) -> float:
        """Of this many busy instances over one, at the size where it is greatest."""
        timed = self.overlap_ms.get(instances, {})
        turns = [1 - overlap / self.batch_ms[rows] for rows, overlap in timed.items()]
        return max((1 / max(share, 1 / instances) for share in turns), default=instances)


def _interpolate(points: Mapping[int, float], rows: np.ndarray) -> np.ndarray:
    sizes = sorted(points)
    return np.asarray(np.interp(rows, sizes, [points[size] for size in sizes]))


def time_sizes(
    time_batches: TimeBatches, step: int, most_rows: int, most_ms: float, seconds_left: Callable[[], float]
) -> dict[str, dict[int, float]]:
    """Each model's cost by rows. Requests have `step` rows, and batches longer than `most_ms` are of no use.

    A size's cost is the least of its rounds, since other work and first-time costs only ever add to it.
    """
    costs: dict[str, dict[int, float]] = {}
    most, second_half = max(1, most_rows // step), seconds_left() / 2

    def time(counts: Iterable[int]) -> None:
        for model, times in time_batches([count * step for count in counts], 1).items():
            own = costs.setdefault(model, {})
            own |= {rows: min(cost, own.get(rows, math.inf)) for rows, cost in times.items()}

    def cost_of(count: int) -> float:
        return max((own.get(count * step, 0.0) for own in costs.values()), default=0.0)

    timed: list[int] = []
    for count in sorted({most, *(1 << power for power in range(most.bit_length()))}):
        time([count])
        if cost_of(count) > most_ms:
            time([count])  # A stall must not end the table.
        if not cost_of(count):
            break
        timed.append(count)
        if cost_of(count) > most_ms or cost_of(count) > 1e3 * seconds_left():
            break

    for low, high in list(itertools.pairwise(timed)):
        stride = 1 if low < EVERY_SIZE_UP_TO else low // 4
        for count in range(low + stride, high, stride):
            if seconds_left() > second_half and cost_of(count - stride) <= 2 * most_ms:
                time([count])
                timed.append(count)

    gaps = [(low, high) for low, high in itertools.pairwise(sorted(timed)) if low >= EVERY_SIZE_UP_TO]
    while gaps and seconds_left() > second_half:
        low, high = gaps.pop(0)
        if high - low > 1 and min(cost_of(low), cost_of(high)) <= most_ms:
            middle = min((low + high) // 2 | 1, high - 1)  # Odd, since even sizes are the likelier to be fast.
            time([middle])
            timed.append(middle)
            if any(_is_surprise(own, low * step, middle * step, high * step) for own in costs.values()):
                gaps += [(low, middle), (middle, high)]

    for done in range(1, TIMING_ROUNDS):
        if sum(map(cost_of, timed)) < 1e3 * seconds_left():
            time(sorted(timed, reverse=done % 2 == 1))  # Back and forth, so that a slow spell spares each size once.
    return costs


def _is_surprise(costs: Mapping[int, float], low: int, middle: int, high: int) -> bool:
    if not costs.keys() >= {low, middle, high}:
        return False
    return abs(costs[middle] / float(np.interp(middle, [low, high], [costs[low], costs[high]])) - 1) > SURPRISE


def time_overlap(time_batches: TimeBatches, tables: Sequence[CostTable], instances: int, most_ms: float) -> None:
    """Add to the tables what this many instances overlap, at the smallest size and at one that they would run."""
    slowest = max(tables, key=lambda table: min(cost / rows for rows, cost in table.batch_ms.items()))
    for rows in sorted({min(slowest.batch_ms), slowest.best_size(most_ms / 2)}):
        times = time_batches([rows] * WAVES, instances)
        for table in tables:
            if rows in table.batch_ms and (mean_ms := times.get(table.model, {}).get(rows)):
                alone = table.batch_ms[rows]
                table.overlap_ms.setdefault(instances, {})[rows] = alone - _serial_ms(alone, mean_ms, instances)


def with_lengths(
    time_mix: TimeMix,
    tables: Sequence[CostTable],
    lengths: Mapping[str, tuple[float, float]],
    requests: int,
    rounds: int,
) -> list[CostTable]:
    """`lengths` are each model's short and long one, against its median. Batches have up to this many requests."""
    mixes = [[SHORT], [LONG], [SHORT] * requests, [LONG] * requests, [SHORT] * (requests - 1) + [LONG]]
    runs = [[time_mix(mix) for mix in mixes] for _ in range(rounds)]
    fitted = []
    for table in tables:
        # For each mix: its rows, and its least time.
        timed = [
            min((next(iter(run.get(table.model, {}).items()), (0, 0.0)) for run in each), key=lambda pair: pair[1])
            for each in zip(*runs, strict=True)
        ]
        short, long = lengths.get(table.model, (1.0, 1.0))
        if long <= short or not all(cost for _, cost in timed):
            fitted.append(table)
            continue
        shares = {}
        for (rows, of_short), (_, of_long) in (timed[:2], timed[2:4]):
            slope = max(0.0, of_long - of_short) / (long - short)
            shares[rows] = slope / (of_short + slope * (1 - short))
        (_, of_short), (_, of_long), (_, mixed) = timed[2:]
        unpadded = of_short + (of_long - of_short) / requests
        padding = (mixed - unpadded) / (of_long - unpadded) if of_long > unpadded else 0.0
        fitted.append(replace(table, length_share=shares, padding_share=min(max(padding, 0.0), 1.0)))
    return fitted


def _serial_ms(alone: float, mean: float, instances: int) -> float:
    """The part that instances take turns for, given a batch's time alone and its mean time in company.

    In the first wave the nth instance waits n - 1 turns. After it, a batch takes its own time or a round of turns.
    """
    serial = np.linspace(0, alone, 200)
    means = (alone + serial * (instances - 1) / 2 + (WAVES - 1) * np.maximum(alone, instances * serial)) / WAVES
    return float(np.interp(mean, means, serial))

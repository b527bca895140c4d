"""The batch sizes at which goldens are tried."""

import time
from collections.abc import Iterable, Iterator

_EVERY_SIZE_UP_TO = 32
_SIZES_BUDGET_S = 30.0


def batch_sizes(most: int) -> list[int]:
    """The ends first. Kernels change at powers of two, so above a few dozen only those and their neighbours come."""
    powers = (2**power + step for power in range(most.bit_length()) for step in (0, 1))
    sizes = dict.fromkeys([2, most, *range(3, _EVERY_SIZE_UP_TO), *powers, most - 1])
    return [size for size in sizes if 2 <= size <= most]


def while_time_lasts(sizes: Iterable[int]) -> Iterator[int]:
    """Leaves out the sizes that a slow model would take too long over, going by the last one."""
    deadline, seconds_a_row = time.monotonic() + _SIZES_BUDGET_S, 0.0
    for number, size in enumerate(sizes):
        started = time.monotonic()
        # The first sizes are the ends, which matter most, and a small batch overstates a large one's cost.
        if started + size * seconds_a_row < deadline + (_SIZES_BUDGET_S * 4 if number < 2 else 0):
            yield size
            seconds_a_row = (time.monotonic() - started) / size

"""When requests come due in an open loop: seeded schedules that don't depend on the server."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from perf.generator.messages import Times
from repotool.data.arrival_times import read_arrival_times
from repotool.errors import RepotoolError

MAX_REQUESTS = 20_000_000
# Given a rate, a duration and a seed, the moments at which requests come due.
Schedule = Callable[[float, float, int], Times]


class Pattern(StrEnum):
    POISSON = "poisson"
    CONSTANT = "constant"
    BURSTY = "bursty"


def _count(rate: float, duration: float) -> int:
    count = max(1, round(rate * duration))
    if count > MAX_REQUESTS:
        raise RepotoolError(
            f"That is {count:,} requests, and one run holds at most {MAX_REQUESTS:,}.", "Lower --rate or --duration."
        )
    return count


def poisson(rate: float, duration: float, seed: int) -> Times:
    """A Poisson process given its count, so that a short run offers just the rate that was asked for."""
    moments = np.cumsum(np.random.default_rng(seed).exponential(size=_count(rate, duration) + 1))
    return np.asarray(moments[:-1] * (duration / moments[-1]))


def constant(rate: float, duration: float, seed: int) -> Times:
    return np.arange(_count(rate, duration), dtype=float) / rate


def make_schedule(pattern: Pattern, burst_size: int) -> Schedule:
    def bursty(rate: float, duration: float, seed: int) -> Times:
        bursts = poisson(math.ceil(_count(rate, duration) / burst_size) / duration, duration, seed)
        return np.repeat(bursts, burst_size)[: _count(rate, duration)]

    return {Pattern.POISSON: poisson, Pattern.CONSTANT: constant, Pattern.BURSTY: bursty}[pattern]


@dataclass(frozen=True)
class Replay:
    """Recorded arrivals, as a schedule: stretched to the rate asked for, and repeated to fill the duration."""

    moments: Times
    ends_lap: bool = False  # The last moment is the first of the next lap.

    @property
    def rate(self) -> float:
        return (len(self.moments) - 1) / float(self.moments[-1])

    @property
    def duration(self) -> float:
        return (len(self.moments) - self.ends_lap) / self.rate

    def __call__(self, rate: float, duration: float, seed: int) -> Times:
        lap = self.moments[:-1] if self.ends_lap else self.moments
        laps = np.arange(math.ceil(_count(rate, duration) / len(lap)) + 1)
        moments = (laps[:, None] * self.duration + lap).ravel() * (self.rate / rate)
        return np.asarray(moments[moments < duration * (1 - 1e-9)])


def read_replay(path: Path, of_intervals: bool = False) -> Replay:
    """Intervals are in microseconds."""
    moments = read_arrival_times(path)
    moments = [0.0, *np.cumsum(moments) / 1e6] if of_intervals else moments
    if len(set(moments)) < 2:
        raise RepotoolError(f"{path} holds fewer than two different arrival times.", "Write one on each line.")
    return Replay(np.sort(moments) - min(moments), of_intervals)

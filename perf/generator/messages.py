"""What passes between the measuring process and its workers. Times are seconds from the start of a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from perf.generator.generation import Generation, StreamFormat

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Script:
    """Encoded requests for one model, sent in order and over again.

    With `sequence_ends`, the positions of the requests that end a sequence, only one is in flight at a time.
    """

    payloads: Sequence[bytes]
    sequence_ends: tuple[int, ...] = ()
    stream_format: StreamFormat | None = None  # For requests that are answered in a stream of tokens.
    first: int = 0  # The place of its first request among those of all the scripts.


@dataclass(frozen=True)
class RunPlan:
    """An open loop has `arrivals`. A closed loop keeps `concurrency` requests in flight for `duration`."""

    duration: float
    shares: Sequence[float]  # Of the traffic, for each model.
    seed: int
    timeout: float
    arrivals: Times | None = None
    concurrency: int = 0
    abandon_after: float = float("inf")  # Stop sending once a request has waited this long, or has failed.
    sampled_answers: int = 0  # The most answers that a worker keeps.


@dataclass(frozen=True)
class Records:
    """One entry for each request that came due."""

    due: Times
    lag: Times  # How late the generator was in taking the request up.
    finished: Times
    failed: NDArray[np.bool_]
    model: NDArray[np.int64]
    errors: Counter[str]
    abandoned: bool
    cpu_share: float  # Of one core, in the busiest worker.
    start: float = 0.0  # By `time.monotonic()`, on which `generations` are timed.
    generations: Sequence[Generation | None] = field(default_factory=list)  # For streams; None for one never sent.
    answers: Sequence[tuple[int, bytes]] = ()  # A sample, each after its request's place among all the scripts'.

    @staticmethod
    def merge(parts: Sequence["Records"]) -> "Records":
        due = np.concatenate([part.due for part in parts])
        order = np.argsort(due, kind="stable")
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts])[order]
            for name in ("due", "lag", "finished", "failed", "model")
        }
        generations = [generation for part in parts for generation in part.generations]
        return Records(
            **columns,
            start=parts[0].start,
            generations=[generations[index] for index in order] if generations else [],
            answers=[answer for part in parts for answer in part.answers],
            errors=sum((part.errors for part in parts), Counter()),
            abandoned=any(part.abandoned for part in parts),
            cpu_share=max(part.cpu_share for part in parts),
        )

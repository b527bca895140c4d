"""What clients and a readiness probe see while a drill goes on."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from analyzer.checks.server import Served
from analyzer.golden.cases import Case
from analyzer.golden.playing import play_alone
from perf.clients.base import UnreachableError

PROBE_INTERVAL_S = 0.05
# Each waits for its answer, so a model too slow for the rate gets less load, and no queue builds up.
_CLIENTS = 8


@dataclass(frozen=True)
class Reply:
    at: float
    latency_s: float
    error: str | None


@dataclass(frozen=True)
class Probe:
    at: float
    server_ready: bool
    model_ready: bool


@dataclass
class Watch:
    replies: list[Reply] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)


@contextmanager
def watching(served: Served, cases: Sequence[Case], rate: float) -> Iterator[Watch]:
    """Send the cases over and over, and probe, until the block ends."""
    watch, stop, upcoming = Watch(), threading.Event(), itertools.cycle(cases)

    def send(delay: float) -> None:
        while not stop.wait(delay):
            case, started = next(upcoming), time.monotonic()
            try:
                errors = [answer.error for answer in play_alone(served, case)]
            except UnreachableError:
                errors = ["no answer from the server"] * len(case.steps)
            now = time.monotonic()
            watch.replies += [Reply(now, (now - started) / len(errors), error) for error in errors]
            delay = max(0.0, len(errors) * _CLIENTS / rate - (now - started))

    def probe() -> None:
        while not stop.wait(PROBE_INTERVAL_S):
            watch.probes.append(
                Probe(time.monotonic(), served.client.is_ready(), served.client.is_model_ready(served.name))
            )

    threads = ThreadPoolExecutor(_CLIENTS + 1)
    tasks = [threads.submit(probe), *(threads.submit(send, number / rate) for number in range(_CLIENTS))]
    try:
        yield watch
    finally:
        stop.set()
        threads.shutdown(wait=False)  # Whatever is in flight ends with the server.
    for task in (task for task in tasks if task.done()):
        task.result()

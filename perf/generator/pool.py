"""The workers of a measurement, among which each run is shared out."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait

from perf.endpoint import Endpoint
from perf.generator.messages import Records, RunPlan, Script
from repotool.errors import RepotoolError
from repotool.processes import child_environment

_HEAD_START_S = 0.005
_TICK_S = 0.05


class WorkerPool:
    """`scripts` holds those of each model: one for a stateless model, and one for each concurrent sequence."""

    def __init__(self, endpoint: Endpoint, scripts: Sequence[Sequence[Script]], size: int) -> None:
        self._workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        try:
            for index in range(size):
                own = [each[index::size] if each[0].sequence_ends else each for each in scripts]
                self._start_worker().send((endpoint, own))
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._workers)

    def run(self, plan: RunPlan, on_tick: Callable[[float], None]) -> Records:
        """`on_tick` is given the time since the start, several times a second."""
        channels = [channel for _, channel in self._workers]
        try:
            for index, channel in enumerate(channels):
                channel.send(_part(plan, index, len(channels)))
            for channel in channels:
                channel.recv()
            start = time.monotonic() + _HEAD_START_S
            for channel in channels:
                channel.send(start)
            parts = []
            for channel in channels:
                while not wait([channel], _TICK_S):
                    on_tick(time.monotonic() - start)
                parts.append(channel.recv())
        except (EOFError, ConnectionError) as error:
            raise RepotoolError("A load-generating process died.", "Check the memory left on this machine.") from error
        return Records.merge(parts)

    def close(self) -> None:
        for process, channel in self._workers:
            process.kill()
            process.wait()
            channel.close()
        self._workers.clear()

    def _start_worker(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            # -P, since a folder named `perf` in the user's directory would be imported in our place.
            # Its own session, so that Ctrl-C reaches only us.
            command = [sys.executable, "-P", "-m", "perf.generator.worker"]
            process = subprocess.Popen(command, stdin=theirs.fileno(), env=child_environment(), start_new_session=True)
        self._workers.append((process, ours))
        return ours


def _part(plan: RunPlan, index: int, count: int) -> RunPlan:
    return replace(
        plan,
        seed=plan.seed * count + index,
        arrivals=None if plan.arrivals is None else plan.arrivals[index::count],
        concurrency=len(range(index, plan.concurrency, count)),
    )

"""What a search does to a server: serve a config, offer it load, and time its batches."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from analyzer.candidate import Candidate, Setting
from analyzer.targets.base import Target
from analyzer.tuning.constants import GATHERING_DELAY_US, TIMING_ROUNDS
from analyzer.tuning.cost_table import BatchTimes
from analyzer.tuning.engine import TunableEngine
from analyzer.tuning.lengths import Lengths
from analyzer.tuning.routes import Route
from analyzer.tuning.tunable import Tunable
from perf.clients import open_client
from perf.clients.base import Client, InferRequest
from perf.gpu_telemetry import gpu_use, sampling
from perf.measurement import Measurement
from perf.meter import Load
from perf.server_statistics import read_statistics, server_sides
from perf.workload import Tensors, Workload, joined, shape_key
from repotool.config import ModelConfig, copy_config
from repotool.errors import RepotoolError


class Harness(Protocol):
    """Each method raises RepotoolError, with the cause, where the server refuses a config or dies of it."""

    def serve(self, candidate: Candidate) -> float | None:
        """Load it and warm it up. Returns the MiB of GPU memory at a full batch, if that was measured."""

    def measure(self, load: Load) -> Measurement: ...

    def host_memory_mib(self) -> float | None: ...


class TimingHarness(Harness, Protocol):
    def serve_for_timing(self, candidate: Candidate) -> None:
        """Load these placements and maximum batches, in the way that lets `time_batches` choose each batch's size."""

    def time_batches(self, sizes: Sequence[int], instances: int) -> BatchTimes: ...

    def time_mix(self, quantiles: Sequence[float]) -> BatchTimes:
        """One batch, of the requests at these quantiles of length."""


@dataclass
class _OnTarget:
    target: Target
    run: Callable[[Load], Measurement]
    configs: Mapping[str, ModelConfig]  # The user's, each after its callers.
    on_gpu: bool

    def measure(self, load: Load) -> Measurement:
        run = self.run(load)
        if run.errors and not (run.samples and self.target.client.is_live()):
            raise RepotoolError(self.target.death_notice() or f"Requests failed: {next(iter(run.error_messages))}")
        return run if self.on_gpu else replace(run, gpu=None)  # Then the cards show only the work of others.

    def host_memory_mib(self) -> float | None:
        return self.target.host_memory_mib()


@dataclass
class EngineHarness(_OnTarget):
    engine: TunableEngine | None
    engine_file: Path | None  # The copy that the target reads.
    serving: Candidate | None

    def serve(self, candidate: Candidate) -> None:
        if candidate != self.serving and self.engine and self.engine_file and candidate.limits:
            self.serving = None
            # Triton unloads in the background, and only the end of a process is sure to free a GPU.
            self.target.unload(restart=self.on_gpu or self.target.kind != "embedded" or len(self.configs) > 1)
            self.engine_file.write_bytes(self.engine.text(candidate.limits).encode())
            self.target.deploy(self.configs)
            self.measure(Load(1e-3, concurrency=1, timeout=300))
            self.serving = candidate


@dataclass
class BatchingHarness(_OnTarget):
    tunables: Mapping[str, Tunable]
    workloads: Sequence[Workload]
    routes: Mapping[str, Route]
    lengths: Mapping[str, Lengths]  # For each workload.
    rows: int
    _serving: Candidate | None = None
    _memory_mib: float | None = None
    _most_rows: dict[str, int] = field(default_factory=dict)  # In one request to each entry, as it is now served.
    _stacks: bool | None = None  # Whether a request can have more rows than the user's do.

    def serve(self, candidate: Candidate) -> float | None:
        if candidate != self._serving:
            # Caching allocators keep what the last config needed, which is the same only for the same full batch.
            is_alike = self._serving and _full_batches(self._serving) == _full_batches(candidate)
            self._deploy(candidate, widen=False, restart=self.on_gpu and not is_alike)
            with sampling(self.target.gpu_probe if self.on_gpu else None) as samples:
                self._warm_up(candidate)
            use = gpu_use(samples)
            self._serving, self._memory_mib = candidate, use.memory_mib if use else None
        return self._memory_mib

    def serve_for_timing(self, candidate: Candidate) -> None:
        if self._stacks is not False:
            self._deploy(self._with_batching(candidate, batching=False, delay_us=0), widen=True)
            self._stacks = self._stacks or self._can_stack()
        if not self._stacks:
            self._deploy(self._with_batching(candidate, batching=True, delay_us=GATHERING_DELAY_US), widen=False)
        self._send([self.rows], max(setting.instances for setting in candidate.settings.values()))

    def time_batches(self, sizes: Sequence[int], instances: int) -> BatchTimes:
        if instances > 1 and not self._stacks:
            return {}  # The batcher would gather their requests into one batch.
        return self._timed(lambda: self._send(sizes, instances), instances * sum(sizes))

    def time_mix(self, quantiles: Sequence[float]) -> BatchTimes:
        def send() -> None:
            for workload in self.workloads:
                chosen = [workload.sequences[0][self.lengths[workload.model.name].at(each)] for each in quantiles]
                self._exchange(self.target.client, workload, [joined(chosen)] if self._stacks else chosen)

        return self._timed(send, self.rows * len(quantiles))

    def _timed(self, send: Callable[[], None], rows_sent: int) -> BatchTimes:
        client = self.target.client
        before = read_statistics(client)
        send()
        stations = {stop.model for route in self.routes.values() for stop in route}
        for _ in range(10):  # Triton counts a batch after it has answered.
            sides = {
                name: side for name, side in server_sides(before, read_statistics(client)).items() if name in stations
            }
            counted = [sum(rows * cost.executions for rows, cost in side.batches.items()) for side in sides.values()]
            if len(sides) == len(stations) and min(counted) >= rows_sent:
                break
            time.sleep(0.002)
        return {
            name: {rows: cost.mean_ms for rows, cost in side.batches.items()}
            for name, side in sides.items()
            if side.batches and all(cost.mean_ms for cost in side.batches.values())  # Some backends time nothing.
        }

    def measure(self, load: Load) -> Measurement:
        try:
            return super().measure(load)
        except RepotoolError:
            self._serving = None  # So that the next trial restarts a server that has died, even for this config.
            raise

    def _with_batching(self, candidate: Candidate, batching: bool, delay_us: int) -> Candidate:
        return Candidate(
            {
                name: replace(each, batching=batching, delay_us=delay_us, preferred=())
                if self.tunables[name].can_batch
                else each
                for name, each in candidate.settings.items()
            }
        )

    def _deploy(self, candidate: Candidate, *, widen: bool, restart: bool = False) -> None:
        """`widen` lets each ensemble take as many rows as its members do."""
        self._serving = None
        configs = {
            **self.configs,
            **{name: self.tunables[name].config(each) for name, each in candidate.settings.items()},
        }
        most = {name: setting.max_batch_size for name, setting in candidate.settings.items()}
        # An ensemble is loaded against its members' files, before any override of theirs.
        takes = {name: min(size, self.tunables[name].served.max_batch_size) for name, size in most.items()}
        for name in reversed([name for name in configs if name not in most]):
            configs[name] = config = copy_config(configs[name])
            if widen and config.max_batch_size:
                members = [takes[step.model_name] or config.max_batch_size for step in config.ensemble_scheduling.step]
                config.max_batch_size = min(members)
            most[name] = takes[name] = config.max_batch_size
        if restart:
            self.target.unload(restart=True)
        self.target.deploy(configs)
        self._most_rows = most

    def _warm_up(self, candidate: Candidate) -> None:
        """A full batch on each instance. A GPU also tunes kernels and captures graphs at each size's first uses."""
        instances = max(each.instances * self.tunables[name].copies for name, each in candidate.settings.items())
        full = max(each.max_batch_size if each.batching else self.rows for each in candidate.settings.values())
        if not any(workload.model.stateful for workload in self.workloads):
            self._send([max(self.rows, full) if self.on_gpu else self.rows], instances)
            deadline = time.monotonic() + TIMING_ROUNDS
            for rows in [*range(self.rows, full + 1, self.rows)] * (TIMING_ROUNDS if self.on_gpu else 0):
                if time.monotonic() < deadline:
                    self._send([rows], instances)
        self.measure(Load(1e-3, concurrency=2 * instances, timeout=300))

    def _can_stack(self) -> bool:
        """Some scripts take one row from each request, and fail on more."""
        self._stacks = all(self._most_rows[each.model.name] >= 2 * self.rows for each in self.workloads)
        try:
            self._send([2 * self.rows], 1)
        except RepotoolError:
            return False
        return self._stacks

    def _send(self, sizes: Sequence[int], instances: int) -> None:
        """Batches of these rows, one after another, from as many senders as there are instances."""

        def send_all() -> None:
            with closing(open_client(self.target.endpoint)) as client:
                for workload, rows in itertools.product(self.workloads, sizes):
                    name = workload.model.name
                    at_once = max(1, min(rows, self._most_rows[name]) // self.rows) if self._stacks else 1
                    request = _stacked(workload, self.lengths[name], at_once)
                    self._exchange(client, workload, [request] * max(1, rows // self.rows // at_once))

        with ThreadPoolExecutor(instances) as senders:
            for sending in [senders.submit(send_all) for _ in range(instances)]:
                sending.result()

    def _exchange(self, client: Client, workload: Workload, requests: Sequence[Tensors]) -> None:
        answers = client.exchange([InferRequest(workload.model.name, each) for each in requests])
        if error := next(filter(None, (answer.error for answer in answers)), None):
            rows = sum(map(workload.rows_of, requests))
            raise RepotoolError(self.target.death_notice() or f"A batch of {rows} failed: {error}")


def _full_batches(candidate: Candidate) -> list[Setting]:
    return [replace(each, delay_us=0, preferred=()) for each in candidate.settings.values()]


def _stacked(workload: Workload, lengths: Lengths, count: int) -> Tensors:
    """This many requests of the median length, as one."""
    requests, median = workload.sequences[0], lengths.at(0.5)
    if count == 1:
        return requests[median % len(requests)]
    alike = (
        requests[each] for each in lengths.like(median) if shape_key(requests[each]) == shape_key(requests[median])
    )
    return joined(list(itertools.islice(itertools.cycle(alike), count)))

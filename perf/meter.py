"""Measuring a server: one trial request, then any number of runs from the same encoded requests."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Self

import psutil

from perf.arrivals import Schedule, poisson
from perf.clients import open_client
from perf.endpoint import Endpoint
from perf.generator.messages import Plan
from perf.generator.pool import WorkerPool
from perf.gpu_telemetry import GpuProbe, gpu_use, sampling
from perf.measurement import Measurement
from perf.scripts import encode_script, in_shared_memory, request_lists, send_trial_request
from perf.server_statistics import read_statistics, server_sides
from perf.summary import summarize
from perf.workload import Workload
from repotool.processes import usable_cores

_BUSY_WORKER = 0.6


@dataclass(frozen=True)
class Load:
    """One run: an open loop at `rate`, or a closed loop at `concurrency`. The warm-up comes before `duration`."""

    duration: float
    rate: float | None = None
    concurrency: int = 0
    warmup: float = 0.0
    seed: int = 0
    schedule: Schedule = poisson
    timeout: float = 30.0
    abandon_after: float = math.inf


@dataclass(frozen=True)
class MeterOptions:
    processes: int | None = None  # None starts with one, and adds more while they can't keep up.
    sequences: int = 16
    shared_memory: bool = False
    gpu_probe: GpuProbe | None = None
    on_tick: Callable[[float], None] = lambda fraction_done: None


class Meter:
    def __init__(self, endpoint: Endpoint, workloads: Sequence[Workload], options: MeterOptions) -> None:
        self._endpoint = endpoint
        self._workloads = workloads
        self._options = options
        with ExitStack() as resources:
            self._client = resources.enter_context(closing(open_client(endpoint)))
            binary = "binary_tensor_data" in self._client.server_metadata().get("extensions", [])
            self._scripts = []
            for workload in workloads:
                lists = request_lists(workload, options.sequences, binary)
                if options.shared_memory:
                    lists = resources.enter_context(in_shared_memory(self._client, workload, lists))
                send_trial_request(self._client, lists[0][0], workload)
                self._scripts.append([encode_script(self._client, requests) for requests in lists])
            # Half the cores are left to a server on this machine, and each process needs a sequence of its own.
            lanes = options.sequences if any(workload.model.stateful for workload in workloads) else math.inf
            self._most_processes = int(min(options.processes or max(1, usable_cores() // 2), lanes))
            self._pool = WorkerPool(endpoint, self._scripts, self._most_processes if options.processes else 1)
            resources.callback(lambda: self._pool.close())
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def measure(self, load: Load) -> Measurement:
        """Measures again with more processes if these were the bottleneck."""
        while True:
            measurement = self._run(load)
            generator = measurement.generator
            most = min(self._most_processes, load.concurrency or self._most_processes)
            if not (generator.is_bottleneck and generator.cpu_share > _BUSY_WORKER and len(self._pool) < most):
                return measurement
            size = min(most, 2 * len(self._pool))
            self._pool.close()
            self._pool = WorkerPool(self._endpoint, self._scripts, size)

    def _run(self, load: Load) -> Measurement:
        span = load.warmup + load.duration
        total_share = sum(workload.share for workload in self._workloads)
        plan = Plan(
            duration=span,
            shares=[workload.share / total_share for workload in self._workloads],
            seed=load.seed,
            timeout=load.timeout,
            arrivals=None if load.rate is None else load.schedule(load.rate, span, load.seed),
            concurrency=load.concurrency,
            abandon_after=load.abandon_after,
        )
        before = read_statistics(self._client)
        psutil.cpu_percent()
        with sampling(self._options.gpu_probe) as samples:
            records = self._pool.run(plan, lambda elapsed: self._options.on_tick(min(1.0, elapsed / span)))
        machine_cpu_share = psutil.cpu_percent() / 100
        names = [workload.model.name for workload in self._workloads]
        return replace(
            summarize(records, plan, load.warmup, names, len(self._pool)),
            server=server_sides(before, read_statistics(self._client)),
            gpu=gpu_use(samples),
            machine_cpu_share=machine_cpu_share,
        )

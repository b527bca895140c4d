"""Measuring a server: one trial request, then any number of runs from the same encoded requests."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import psutil

from perf.arrivals import Schedule, poisson
from perf.clients import open_client
from perf.clients.base import CONTROL_TIMEOUT_S, Answer, Client, InferRequest
from perf.endpoint import Endpoint
from perf.generator.messages import Records, RunPlan, Script
from perf.generator.pool import WorkerPool
from perf.gpu_telemetry import GpuProbe, gpu_use, sampling
from perf.measurement import Measurement
from perf.scripts import encode_script, in_shared_memory, request_lists, send_trial_request
from perf.server_statistics import read_statistics, server_sides
from perf.summary import summarize, usable_warmup
from perf.workload import Workload, takes_binary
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
    percentile: int | None = None  # One more to report.
    trial_timeout: float | None = None
    sampled_answers: int = 0  # After each run, up to this many from each process go to `on_sample`.
    on_sample: Callable[[InferRequest, Answer], None] = lambda request, answer: None


class Runner:
    """Runs loads of encoded requests. `shares` names the models, in the order of `scripts`.

    With a `client`, each run has the server's own statistics.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        shares: Mapping[str, float],
        scripts: Sequence[Sequence[Script]],
        options: MeterOptions,
        client: Client | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._shares = shares
        self._scripts = scripts
        self._options = options
        self._client = client
        # Half the cores are left to a server on this machine, and each process needs a sequence of its own.
        lanes = min((len(each) for each in scripts if each[0].sequence_ends), default=math.inf)
        self._most_processes = int(min(options.processes or max(1, usable_cores() // 2), lanes))
        self._pool = WorkerPool(endpoint, scripts, self._most_processes if options.processes else 1)

    def close(self) -> None:
        self._pool.close()

    def run(self, load: Load) -> tuple[Measurement, Records]:
        """Runs again with more processes if these were the bottleneck."""
        answers: list[tuple[int, bytes]] = []
        while True:
            measurement, records = self._run_once(load)
            answers += records.answers
            generator = measurement.generator
            most = min(self._most_processes, load.concurrency or self._most_processes)
            if not (generator.is_bottleneck and generator.cpu_share > _BUSY_WORKER and len(self._pool) < most):
                return measurement, replace(records, answers=answers)
            size = min(most, 2 * len(self._pool))
            self._pool.close()
            self._pool = WorkerPool(self._endpoint, self._scripts, size)

    def _run_once(self, load: Load) -> tuple[Measurement, Records]:
        span = load.warmup + load.duration
        plan = RunPlan(
            duration=span,
            shares=[share / sum(self._shares.values()) for share in self._shares.values()],
            seed=load.seed,
            timeout=load.timeout,
            arrivals=None if load.rate is None else load.schedule(load.rate, span, load.seed),
            concurrency=load.concurrency,
            abandon_after=load.abandon_after,
            sampled_answers=self._options.sampled_answers,
        )
        before = read_statistics(self._client) if self._client else {}
        psutil.cpu_percent()
        with sampling(self._options.gpu_probe) as samples:
            records = self._pool.run(plan, lambda elapsed: self._options.on_tick(min(1.0, elapsed / span)))
        machine_cpu_share = psutil.cpu_percent() / 100
        measurement = replace(
            summarize(records, plan, usable_warmup(records, load.warmup), list(self._shares), len(self._pool)),
            server=server_sides(before, read_statistics(self._client)) if self._client else {},
            gpu=gpu_use(samples),
            machine_cpu_share=machine_cpu_share,
        )
        if (percentile := self._options.percentile) and measurement.samples:
            timed = (records.due >= (measurement.warmup_s or 0.0)) & ~records.failed
            seconds = np.percentile((records.finished - records.due)[timed], percentile)
            measurement.latency_ms.setdefault(f"p{percentile}", 1e3 * float(seconds))
        return measurement, records


class Meter:
    def __init__(self, endpoint: Endpoint, workloads: Sequence[Workload], options: MeterOptions) -> None:
        with ExitStack() as resources:
            client = resources.enter_context(closing(open_client(endpoint)))
            scripts: list[list[Script]] = []
            self._client, self._on_sample = client, options.on_sample
            self._requests: list[InferRequest] = []
            for workload in workloads:
                # A sequence beyond the model's slots would wait for a whole other one to end.
                lanes = min(options.sequences, workload.model.sequence_slots or options.sequences)
                lists = request_lists(workload, lanes, takes_binary(client, workload.model))
                if options.shared_memory:
                    lists = resources.enter_context(in_shared_memory(client, workload, lists))
                send_trial_request(client, lists[0][0], workload, options.trial_timeout or CONTROL_TIMEOUT_S)
                scripts.append([])
                for requests in lists:
                    scripts[-1].append(encode_script(client, requests, len(self._requests)))
                    self._requests += requests
            shares = {workload.model.name: workload.share for workload in workloads}
            self._runner = resources.enter_context(closing(Runner(endpoint, shares, scripts, options, client)))
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def measure(self, load: Load) -> Measurement:
        measurement, records = self._runner.run(load)
        for place, kept in records.answers:
            self._on_sample(self._requests[place], self._client.decode(kept))
        return measurement

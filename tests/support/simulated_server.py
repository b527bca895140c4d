"""A server that exists only as arithmetic, with a clock of its own, so that a whole search takes no real waiting.

It shares the batching policy with the product, and nothing of its simulator.
"""

import heapq
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import optuna

from analyzer.candidate import Setting
from analyzer.question import Question
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.budget import Budget
from analyzer.tuning.context import SearchOptions
from analyzer.tuning.model_space import ModelSpace
from analyzer.tuning.routes import Visit
from analyzer.tuning.search import run_search
from analyzer.tuning.simulator import Traffic
from analyzer.tuning.space import Narrowing
from analyzer.tuning.study import Study
from analyzer.tuning.timing import build_simulator
from analyzer.tuning.trials import Observer, Trials
from embedded_server.scheduling.policy import BatchingPolicy
from embedded_server.scheduling.queue import Ticket
from embedded_server.scheduling.settings import BatchSettings
from perf.arrivals import poisson
from perf.generator.messages import Records, RunPlan
from perf.measurement import BatchCost, ServerSide
from perf.slo import Objective
from perf.summary import summarize, usable_warmup
from repotool.errors import RepotoolError

SLO_MS = 100
OBJECTIVES = [Objective("m", "p95", SLO_MS)]
OWN = Setting(1, None, 32, False)


def random_costs(seed):
    """Milliseconds by rows: what instances spend side by side, and what they spend one at a time."""
    chance = random.Random(seed)
    fixed, per_row = chance.uniform(6, 18), chance.uniform(0.4, 1.5)
    tile, edge = chance.choice([4, 8, 12]), chance.randint(5, 28)
    fast = chance.choice([(4, 8), (6, 12), (8, 16), (16, 32), (5, 20)])
    device = [
        lambda n: fixed + per_row * n,
        lambda n: fixed + per_row * tile * math.ceil(n / tile),
        lambda n: fixed + per_row * n if n <= edge else 2 * fixed + 3 * per_row * n,
        lambda n: 0.6 * fixed + 0.3 * per_row * n if n in fast else 1.6 * fixed + 1.5 * per_row * n,
        lambda n: fixed + per_row * n * n / edge,
    ][seed % 5]
    host_fixed, host_per_row = chance.choice([(0, 0), (0, 0), (chance.uniform(4, 14), chance.uniform(0, 0.6))])
    return (lambda n: host_fixed + host_per_row * n), device


@dataclass
class SimulatedServer:
    host: object
    device: object
    slowness: object = lambda now: 1.0
    request_ms: float = 0.0  # For each request of a batch, however many rows it has.
    memory_mib: object = lambda setting: None
    refuses: object = lambda setting: False
    fixed_shapes: bool = False
    now: float = 0.0
    setting: Setting | None = None

    def serve(self, candidate):
        setting = candidate.settings["m"]
        self.now += 0.7 if setting != self.setting else 0.0
        self.setting = None
        if self.refuses(setting):
            raise RepotoolError("out of memory")
        self.setting = setting
        return self.memory_mib(setting)

    serve_for_timing = serve

    def host_memory_mib(self):
        return None

    def time_batches(self, sizes, instances):
        taken, free, device_free = defaultdict(list), [self.now] * instances, self.now
        for rows in sizes:
            for index, start in enumerate(free):
                speed = self.slowness(start) / 1e3
                device_free = max(device_free, start + speed * self.host(rows))
                free[index] = device_free = device_free + speed * (self.device(rows) + self.request_ms)
                taken[rows].append(1e3 * (device_free - start))
        self.now = device_free + 0.003
        return {"m": {rows: float(np.mean(times)) for rows, times in taken.items()}}

    def measure(self, load):
        span = load.warmup + load.duration
        planned = None if load.rate is None else load.schedule(load.rate, span, load.seed)
        arrivals = [0.0] * load.concurrency if planned is None else planned.tolist()
        due, finished, batches, abandoned = self._run(
            self.setting, arrivals, span if planned is None else 0, load.abandon_after
        )
        zeros = np.zeros(len(due))
        records = Records(due, zeros, finished, zeros.astype(bool), zeros.astype(int), Counter(), abandoned, 0.0)
        plan = RunPlan(span, [1], load.seed, load.timeout, planned, load.concurrency)
        run = summarize(records, plan, usable_warmup(records, load.warmup), ["m"], 1)
        self.now += run.elapsed_s + 0.03
        compute = sum(rows * sum(times) for rows, times in batches.items()) / len(due)
        total, executions = 1e3 * float(np.mean(finished - due)), sum(map(len, batches.values()))
        costs = {rows: BatchCost(len(times), float(np.mean(times))) for rows, times in batches.items()}
        return replace(
            run, server={"m": ServerSide(len(due), len(due) / executions, total - compute, 0, compute, 0, total, costs)}
        )

    def p95(self, setting, rate, requests=6000, seed=77):
        due, finished, _, abandoned = self._run(setting, poisson(rate, requests / rate, seed).tolist(), 0, 1.0)
        return math.inf if abandoned else 1e3 * float(np.quantile((finished - due)[len(due) // 20 :], 0.95))

    def holds_up_to(self, setting, rate):
        """At this rate and at lower ones, and also after a burst, whose backlog it must work off."""
        ends = np.unique(self._run(setting, [0.0] * 1500, 0, math.inf)[1], return_counts=True)
        first, last = len(ends[0]) // 3, -1 - setting.instances
        drains = ends[1][first + 1 : last + 1].sum() / (ends[0][last] - ends[0][first])
        return drains > rate and all(
            self.p95(setting, share * rate) <= SLO_MS for share in (1, 0.07, 0.15, 0.25, 0.4, 0.6)
        )

    def limit(self, setting):
        low, high = 10.0, 4000.0
        while high > 1.005 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.holds_up_to(setting, middle) else (low, middle)
        return low

    def _run(self, setting, arrivals, closed_until, patience):
        most = setting.max_batch_size if setting.batching else 0
        delay, fixed = setting.delay_us / 1e6, self.fixed_shapes
        policy = BatchingPolicy(BatchSettings(most, setting.preferred, delay, setting.instances, fixed_shapes=fixed))
        waiting, running, due, finished = list(arrivals), [], [], {}
        batches, device_free, abandoned = defaultdict(list), 0.0, False
        while waiting or len(finished) < len(due):
            is_idle = len(running) < setting.instances
            now = min([*waiting[:1], *running[:1], policy.wake_at if is_idle else math.inf])
            if waiting and now == waiting[0]:
                policy.add(Ticket(len(due)), heapq.heappop(waiting))
                due.append(now)
            elif running and now == running[0]:
                heapq.heappop(running)
            while len(running) < setting.instances and (batch := policy.take(now)):
                rows, speed = len(batch), self.slowness(self.now + now) / 1e3
                device_free = max(device_free, now + speed * self.host(rows))
                device_free += speed * (self.device(rows) + rows * self.request_ms)
                heapq.heappush(running, device_free)
                batches[rows].append(1e3 * (device_free - now))
                finished |= {ticket.payload: device_free for ticket in batch}
                for _ in batch if device_free < closed_until else ():
                    heapq.heappush(waiting, device_free)
                if device_free - batch[0].arrival > patience:
                    abandoned = True
                    waiting.clear()
        return np.array(due), np.array([finished[number] for number in range(len(due))]), batches, abandoned


def model_space(narrowing=None, own=OWN):
    narrowing = narrowing or Narrowing()
    placements = [(count, None) for count in narrowing.instances or (1, 2, 3, 4)]
    return ModelSpace(own, placements, narrowing, 1, max(narrowing.max_batch_sizes or [64]))


def search(
    server,
    objectives=OBJECTIVES,
    *,
    rate=None,
    cap=None,
    seconds=120,
    space=None,
    storage=None,
    observer=None,
    **options,
):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    question, space = Question({"m": 1.0}, objectives, rate, cap), BatchingSpace({"m": space or model_space()})
    budget = Budget(seconds, server.now, not options.get("only_given"), clock=lambda: server.now)
    study = Study(storage or optuna.storages.InMemoryStorage(), "test")
    trials = Trials(server, space, study, budget, observer or Observer(), cap)
    traffic = Traffic({"m": [Visit("m")]}, {"m": [0]}, 1, {"m": 1}, {"m"} if server.fixed_shapes else ())
    return run_search(
        question, SearchOptions(**options), trials, partial(build_simulator, question, space, server, traffic)
    )

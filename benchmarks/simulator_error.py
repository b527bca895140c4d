"""The simulator's error in the highest rate. Each config is profiled as `analyze` does it, and measured straight after.

A shared machine's speed drifts, so a profile that is minutes old would measure that instead.
Usage: python -m benchmarks.simulator_error [embedded|triton]...
"""

import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from analyzer.analysis import Experiment, set_up_bench
from analyzer.question import Question
from analyzer.result import Origin, Trial
from analyzer.tuning.budget import Budget
from analyzer.tuning.setting import Setting
from analyzer.tuning.simulator import Simulator
from analyzer.tuning.space import Narrowing
from analyzer.subject import open_subject
from analyzer.targets.choice import TargetChoice, open_target
from benchmarks.holding import SLO_MS
from benchmarks.workloads import write_workload
from perf.endpoint import Protocol
from perf.slo import Objective
from perf.workload import InputChoice

TARGETS = {"embedded": TargetChoice(), "triton": TargetChoice("triton", Protocol.GRPC)}
# The maximum batch (1 is batching off), the delay in microseconds, and the preferred sizes.
BATCHINGS = [(1, 0, ()), (8, 0, ()), (16, 2000, ()), (32, 0, ()), (32, 5000, (8, 16)), (64, 0, ())]
_PROBES = 4


def errors_on(kind, scratch):
    repository = write_workload(scratch / "models", "ranker", wrapped=kind == "triton").parent
    subject = open_subject(repository, [], scratch)
    question = Question({"ranker": 1.0}, [Objective("ranker", "p95", SLO_MS)], None)
    inputs, budget = {"ranker": InputChoice()}, Budget(limited=False)
    experiment = Experiment(subject, question, TARGETS[kind], inputs, Narrowing(), False, budget, scratch)
    with ExitStack() as stack:
        target = stack.enter_context(open_target(TARGETS[kind], subject.models, scratch / "server.log"))
        bench, _ = set_up_bench(experiment, target, stack)
        simulator = Simulator(question, bench.tunables, bench.routes, {"ranker": [0]}, bench.rows)
        for size, delay, preferred in BATCHINGS:
            for instances in (1, 2):
                widest = replace(bench.tunables["ranker"].own, instances=instances, max_batch_size=128)
                profile = bench.profile({"ranker": widest})
                candidate = {"ranker": Setting(instances, widest.threads, size, size > 1, delay, preferred)}
                predicted = simulator.highest_rate(candidate, profile)
                # The runs start below the prediction, as in a search, and go where their own results lead.
                trial = Trial(0, Origin.GRID, candidate, [], predicted)
                trial = bench.measure(trial, profile.idle_ms, 0.9 * predicted, _PROBES)
                print(f"  {trial.label}: {predicted:,.0f} simulated, {trial.interpolated_rate_rps:,.0f} measured")
                yield predicted / trial.interpolated_rate_rps - 1


if __name__ == "__main__":
    for name in sys.argv[1:] or TARGETS:
        if name == "triton" and not shutil.which("tritonserver"):
            sys.exit("Skipped Triton: tritonserver is not on PATH.")
        with tempfile.TemporaryDirectory() as folder:
            errors = list(errors_on(name, Path(folder)))
        print(
            f"{name}: median error {statistics.median(map(abs, errors)):.1%} (target 10%) over {len(errors)} configs, "
            f"from {min(errors):+.0%} to {max(errors):+.0%}",
            flush=True,
        )

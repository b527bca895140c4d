"""The simulator's error in a config's limit, from the cost table alone, on models that sleep for known times.

Their costs are shaped like a GPU's, and don't depend on the machine's speed.
Usage: python -m benchmarks.simulator_error [embedded|triton]
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from optuna.storages import InMemoryStorage

from analyzer.candidate import Candidate, Setting
from analyzer.experiment import Experiment, TensorOptions, set_up
from analyzer.question import Question
from analyzer.subject import open_subject
from analyzer.targets.choice import TargetChoice
from analyzer.tuning.budget import Budget
from analyzer.tuning.context import SearchOptions
from analyzer.tuning.space import Narrowing
from analyzer.tuning.study import Study
from analyzer.tuning.trials import Observer, Trials
from benchmarks.holding import bisect_limit
from perf.endpoint import Protocol
from perf.meter import Load
from perf.rate_search import LatencyScale, measure_idle
from perf.slo import Objective
from perf.workload import InputChoice

TARGETS = {"embedded": TargetChoice(), "triton": TargetChoice("triton", Protocol.GRPC)}
# Milliseconds for n rows: the part that instances overlap, and the part for which they take turns.
COSTS = {
    "line": ("0", "14 + 0.9 * n"),
    "host work": ("10 + 0.6 * n", "7 + 0.4 * n"),
    "tiles": ("0", "11 + 9 * math.ceil(n / 8)"),
    "cliff": ("0", "13 + 0.5 * n if n <= 10 else 20 + 3 * n"),
}
SETTINGS = [Setting(1, None, 10, True), Setting(1, None, 16, True, 20_000, (8,)), Setting(2, None, 8, True, 5000)]
OBJECTIVES = [Objective("sleeper", "p95", 100)]
_CONFIG = """\
backend: "python"
max_batch_size: 32
input [ { name: "x" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 4 ] } ]
instance_group [ { kind: KIND_CPU } ]
"""
_MODEL = """\
import fcntl, math, time
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        n = sum(map(len, inputs))
        time.sleep(({}) / 1e3)
        with open(__file__) as device:
            fcntl.flock(device, fcntl.LOCK_EX)
            time.sleep(({}) / 1e3)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]) for x in inputs]
"""


def errors_of(name, target, scratch):
    (scratch / "sleeper" / "1").mkdir(parents=True)
    (scratch / "sleeper" / "config.pbtxt").write_text(_CONFIG)
    (scratch / "sleeper" / "1" / "model.py").write_text(_MODEL.format(*COSTS[name]))
    subject, question = open_subject(scratch / "sleeper", [], scratch), Question({"sleeper": 1.0}, OBJECTIVES, None)
    load, budget = TensorOptions({"sleeper": InputChoice()}, Narrowing([1, 2])), Budget(120, time.monotonic())
    with ExitStack() as stack:
        rig = set_up(Experiment(subject, question, target, load, SearchOptions(), budget, scratch), stack)
        trials = Trials(rig.harness, rig.space, Study(InMemoryStorage(), name), budget, Observer(), None)
        simulator = rig.build_simulator(trials, LatencyScale(OBJECTIVES, measure_idle(rig.harness.measure, Load(0))))
        for setting in SETTINGS:
            candidate = Candidate({"sleeper": setting})
            simulated = simulator.limit(candidate)
            rig.harness.serve(candidate)
            measured = bisect_limit(rig.harness, OBJECTIVES, simulated, seconds=5, seed=100)
            print(f"  {name}, {setting}: {simulated:,.0f} simulated, {measured:,.0f} measured", flush=True)
            yield simulated / measured - 1


if __name__ == "__main__":
    errors = []
    for shape in COSTS:
        with tempfile.TemporaryDirectory() as folder:
            errors += errors_of(shape, TARGETS[sys.argv[1] if sys.argv[1:] else "embedded"], Path(folder))
    spread = f"from {min(errors):+.0%} to {max(errors):+.0%}"
    print(f"Median error {statistics.median(map(abs, errors)):.1%} over {len(errors)} configs, {spread}")

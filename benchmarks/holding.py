"""Checks on an analysis that use none of its search: serve a config, offer it load, and count what holds."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from analyzer.result import load_result
from analyzer.subject import open_subject, table_sizes
from analyzer.targets.choice import TargetChoice, open_target
from perf.meter import Load, Meter, MeterOptions
from perf.slo import Objective, within_limits
from perf.workload import InputChoice, build_workload, describe_model
from repotool.config import parse_config
from repotool.data.synthetic import parse_shape_ranges

SLO_MS = 50
_STUDENT_T = {3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571}  # For a 95% interval, by the number of rounds.


def analyze(repository, model, out, *flags):
    """Run the command as a user would. Returns its result, and the seconds that it took."""
    command = [sys.executable, "-m", "repotool", "analyze", repository, "--model", model, "--out", out, *flags]
    started = time.monotonic()
    subprocess.run([*command, "--slo-p95", f"{SLO_MS}ms"], stdout=sys.stderr)
    return load_result(Path(out)), time.monotonic() - started


def best_configs(result):
    return {name: parse_config(change.text) for name, change in result.best.configs.items()}


def meets_slo(meter, objectives, rate, seconds, seed):
    patience = max(1.0, 10 * objectives[0].limit_ms / 1e3)
    return within_limits(
        meter.measure(Load(seconds, rate=rate, warmup=0.5, seed=seed, abandon_after=patience)), objectives
    )


def bisect_limit(meter, objectives, guess, seconds, seed, steps=5):
    """The rate at which half of all runs miss, if it is within a factor of 1.5 of the guess."""
    low, high = guess / 1.5, guess * 1.5
    for step in range(steps):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if meets_slo(meter, objectives, middle, seconds, seed + step) else (low, middle)
    return (low * high) ** 0.5


class Rig:
    def __init__(self, target, meter, model):
        self._target, self._meter = target, meter
        self._objectives = [Objective(model, "p95", SLO_MS)]

    def serve(self, configs):
        self._target.deploy(configs)
        self._meter.measure(Load(0.5, concurrency=8))

    def limits_in_turns(self, contenders, guesses, rounds=4, seconds=2.0):
        """For each contender, the mean of its limit over the rounds, and a 95% margin."""
        rates = {name: [] for name in contenders}
        for turn in range(rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                self.serve(contenders[name])
                guess = statistics.fmean(rates[name] or [guesses[name]])
                rates[name].append(bisect_limit(self._meter, self._objectives, guess, seconds, 5000 + 10 * turn))
        margin = _STUDENT_T[rounds] / rounds**0.5
        return {name: (statistics.fmean(each), margin * statistics.stdev(each)) for name, each in rates.items()}

    def count_held(self, configs, rate, runs=10):
        """How many fresh runs of at least 5 s and 1,000 requests met the SLO."""
        self.serve(configs)
        seconds = max(5.0, 1000 / rate)
        return sum(meets_slo(self._meter, self._objectives, rate, seconds, 7000 + turn) for turn in range(runs))


@contextmanager
def rig(repository, model, target=None, shapes=()):
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subject = open_subject(Path(repository), [model], scratch)
        server = stack.enter_context(open_target(target or TargetChoice(), subject.models, scratch / "server.log"))
        server.deploy({each.name: each.written for each in subject.models})
        choice, sizes = InputChoice(shapes=parse_shape_ranges(shapes)), table_sizes(subject.entries[0], subject.models)
        workload = build_workload(describe_model(server.client, model), choice, sizes)
        yield Rig(server, stack.enter_context(Meter(server.endpoint, [workload], MeterOptions())), model)


def check_rate(bench, found):
    rate = found.best.max_rate_rps
    print(f"The reported {rate:,.0f}/s held in {bench.count_held(best_configs(found), rate)} of 10 fresh runs")


def show_limits(rates):
    print("The rate at which p95 reaches the limit, taking turns:")
    for name, (mean, margin) in rates.items():
        print(f"  {name}: {mean:,.0f} \N{PLUS-MINUS SIGN} {margin:,.0f} requests/s", flush=True)

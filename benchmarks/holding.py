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
from perf.capacity import RateSearch
from perf.meter import Load, Meter, MeterOptions
from perf.slo import Objective, within_limits
from perf.workload import InputChoice, build_workload, describe_model
from repotool.config import parse_config
from repotool.data.synthetic import parse_shape_ranges

SLO_MS = 50
_SHARE_OF_HIGHEST = 0.85
_STUDENT_T = {3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571}  # For a 95% interval, by the number of rounds.


def analyze(repository, model, out, *flags):
    """Run the command as a user would. Returns its result, and the seconds that it took."""
    command = [sys.executable, "-m", "repotool", "analyze", repository, "--model", model, "--out", out, *flags]
    started = time.monotonic()
    subprocess.run([*command, "--slo-p95", f"{SLO_MS}ms"], stdout=sys.stderr)
    return load_result(Path(out)), time.monotonic() - started


def best_configs(result):
    return {name: parse_config(change.text) for name, change in result.best.configs.items()}


class Rig:
    def __init__(self, target, meter, model):
        self._target, self._meter = target, meter
        self._objectives = [Objective(model, "p95", SLO_MS)]

    def serve(self, configs):
        """Returns a fresh search of these configs, once they are warm."""
        self._target.deploy(configs)
        self._meter.measure(Load(0.3, concurrency=4))
        idle_ms = self._meter.measure(Load(0.3, concurrency=1)).latency_ms["p50"]
        return RateSearch(self._meter, self._objectives, idle_ms)

    def rates_in_turns(self, contenders, guesses, rounds=6, seconds=2.0):
        """For each contender, the rate at which p95 reaches the limit: its mean over the rounds, and a 95% margin."""
        rates = {name: [] for name in contenders}
        for turn in range(rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                search = self.serve(contenders[name])
                search.probe(statistics.fmean(rates[name] or [guesses[name]]), seconds, seed=5000 + turn)
                search.probe(search.estimate(), seconds, seed=6000 + turn)
                rates[name].append(search.estimate())
        margin = _STUDENT_T[rounds] / rounds**0.5
        return {name: (statistics.fmean(each), margin * statistics.stdev(each)) for name, each in rates.items()}

    def count_held(self, configs, rates, seconds, give_up_after, runs=10):
        """For each rate, in fresh runs that take turns: how many met the SLO, and how many were made."""
        search, verdicts = self.serve(configs), [[] for _ in rates]
        for turn in range(runs):
            for rate, most_misses, own in zip(rates, give_up_after, verdicts, strict=True):
                if own.count(False) < most_misses:
                    own.append(within_limits(search.probe(rate, seconds, seed=7000 + turn), self._objectives))
        return [(sum(own), len(own)) for own in verdicts]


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
    seconds, higher = min(10.0, max(5.0, 1000 / rate)), rate / _SHARE_OF_HIGHEST
    own, above = bench.count_held(best_configs(found), [rate, higher], seconds, give_up_after=[10, 2])
    print(f"The reported {rate:,.0f}/s held in {own[0]} of {own[1]} fresh runs of {seconds:.0f} s (target 9 of 10)")
    verdict = "at least" if above[1] - above[0] >= 2 else "LESS THAN"
    print(f"{higher:,.0f}/s held in {above[0]} of {above[1]}: the report is {verdict} 85% of the highest", flush=True)


def show_rates(rates):
    for name, (mean, margin) in rates.items():
        print(f"  {name}: {mean:,.0f} \N{PLUS-MINUS SIGN} {margin:,.0f} requests/s")


def median_simulator_error(result):
    errors = [abs(trial.simulator_error) for trial in result.trials if trial.simulator_error is not None]
    return f"{statistics.median(errors):.1%} over {len(errors)} configs"

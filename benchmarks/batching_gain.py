"""The rate of the config that `analyze` finds for `ranker`, against one unbatched instance. Target: 4 times."""

import tempfile
from pathlib import Path

from analyzer.result import Origin
from benchmarks.holding import analyze, best_configs, rig, show_rates
from benchmarks.workloads import write_workload
from repotool.config import parse_config


def compare_with_unbatched(repository, result):
    unbatched = parse_config((repository / "ranker" / "config.pbtxt").read_text())
    unbatched.ClearField("dynamic_batching")
    contenders = {"found": best_configs(result), "unbatched": {"ranker": unbatched}}
    guesses = {"found": result.best.max_rate_rps, "unbatched": result.trial_from(Origin.UNBATCHED).throughput_rps}
    with rig(repository, "ranker") as bench:
        rates = bench.rates_in_turns(contenders, guesses, rounds=3, seconds=2)
    print("The rate at which p95 reaches 50 ms, taking turns:")
    show_rates(rates)
    print(f"Gain: {rates['found'][0] / rates['unbatched'][0]:.1f} times (target 4)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        models = write_workload(Path(scratch, "models"), "ranker").parent
        compare_with_unbatched(models, analyze(models, "ranker", Path(scratch, "out"))[0])

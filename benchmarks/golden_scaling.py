"""How the CPU time of `golden check`, with its server's, grows with the number of models.

python -m benchmarks.golden_scaling [--models 30]
"""

import argparse
import resource
import shutil
import tempfile
from pathlib import Path

from tests.support.cli import run_repotool
from tests.support.gated_models import write_scorer


def cpu_seconds(repository):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_repotool("golden", "check", repository, check=True, timeout=3600)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=30, help="in the smaller repository")
    fewest = parser.parse_args().models
    with tempfile.TemporaryDirectory() as name:
        run_repotool("golden", "record", recorded := write_scorer(Path(name, "recorded")), check=True)
        seconds = {}
        for count in (1, fewest, 10 * fewest):
            for number in range(count):
                shutil.copytree(recorded, Path(name, str(count), f"scorer{number}"))
            seconds[count] = cpu_seconds(Path(name, str(count)))
            print(f"{count} models: {seconds[count]:.1f} s", flush=True)
    one, few, many = seconds[1], seconds[fewest], seconds[10 * fewest]
    beyond = (many - one) / (10 * fewest - 1) / ((few - one) / (fewest - 1))
    print(f"Ten times the models take {many / few:.1f} times the CPU.")
    print(f"Without the start-up, a model costs {beyond:.2f} times as much in the larger repository.")


if __name__ == "__main__":
    main()

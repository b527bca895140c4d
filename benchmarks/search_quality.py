"""Whether `analyze` finds the best of a grid, and whether its rate holds.

Usage: python -m benchmarks.search_quality ranker|minilm|ensemble [--out DIR] [--no-grid]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from analyzer.tuning.setting import describe
from benchmarks.batching_gain import compare_with_unbatched
from benchmarks.holding import analyze, best_configs, check_rate, median_simulator_error, rig, show_rates
from benchmarks.workloads import write_workload
from sample_repos.dense import dense_network

# The search has the whole space. The grid is cut down to what can be measured in a few minutes.
GRIDS = {
    "ranker": "--max-batch-sizes 16,32,128 --queue-delays 0,2ms",
    "minilm": "--max-batch-sizes 2,32 --queue-delays 0,2ms",
    "ensemble": "--max-batch-sizes 32 --queue-delays 0 --threads 1 --instances 1,2",
}
_ENSEMBLE = """\
platform: "ensemble"
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 64 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 16 ] } ]
ensemble_scheduling { step [
  { model_name: "embedder" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "e" } },
  { model_name: "ranker" model_version: -1 input_map { key: "x" value: "e" } output_map { key: "y" value: "y" } }
] }
"""


def write_repository(name, repository):
    """Returns the `--shape` options that the workload needs."""

    def init(file, name):
        command = [sys.executable, "-m", "repotool", "init", file, "--repo", repository, "--name", name]
        subprocess.run(command, check=True, capture_output=True)

    if name == "minilm":
        from huggingface_hub import hf_hub_download

        init(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), name)
        return ["input_ids:32"]
    write_workload(repository, "ranker")
    if name == "ensemble":
        onnx.save(dense_network((64, 1024, 1024, 256)), repository.with_name("embedder.onnx"))
        init(repository.with_name("embedder.onnx"), "embedder")
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "config.pbtxt").write_text(_ENSEMBLE)
    return []


def compare_with_grid(bench, found, grid):
    print(f"Best of {len(grid.trials)} in the grid: {describe(grid.best.settings)}")
    print(f"The simulator's median error, from profiles up to minutes old: {median_simulator_error(grid)}")
    if found.best.settings == grid.best.settings:
        print("The search found the same config")
        return
    contenders = {"found": best_configs(found), "grid": best_configs(grid)}
    rates = bench.rates_in_turns(contenders, dict.fromkeys(contenders, grid.best.max_rate_rps))
    show_rates(rates)
    print(f"Found against the grid's best: {rates['found'][0] / rates['grid'][0]:.1%} (target 95%, or in its interval)")


def main(name, out, with_grid):
    repository = out / "models"
    shapes = write_repository(name, repository)
    flags = [f"--shape={shape}" for shape in shapes]
    found, seconds = analyze(repository, name, out / "found", *flags)
    print(f"Found in {seconds:.0f} s, {found.outcome}: {describe(found.best.settings)}", flush=True)
    with rig(repository, name, shapes=shapes) as bench:
        check_rate(bench, found)
    if not with_grid:
        return
    if name == "ranker":
        compare_with_unbatched(repository, found)
    flags += ["--search", "exhaustive", "--preferred-sizes", "none", *GRIDS[name].split()]
    grid, _ = analyze(repository, name, out / "grid", *flags)
    with rig(repository, name, shapes=shapes) as bench:
        compare_with_grid(bench, found, grid)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=GRIDS)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the results")
    parser.add_argument("--no-grid", action="store_true", help="check only the reported rate")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.workload, arguments.out or Path(scratch), not arguments.no_grid)

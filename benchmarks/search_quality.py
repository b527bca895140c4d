"""Whether the rate that `analyze` reports holds, how near it is to the limit, and what tuning gained.

Usage: python -m benchmarks.search_quality ranker|minilm|ensemble [--out DIR]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from analyzer.result import Origin
from benchmarks.holding import analyze, best_configs, check_rate, rig, show_limits
from benchmarks.workloads import write_workload
from repotool.config import parse_config
from sample_repos.dense import dense_network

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


def main(name, out):
    repository = out / "models"
    shapes = write_repository(name, repository)
    found, seconds = analyze(repository, name, out / "found", *(f"--shape={shape}" for shape in shapes))
    print(f"Found in {seconds:.0f} s, {found.outcome}: {found.best.label}", flush=True)
    contenders, guesses = {"found": best_configs(found)}, {"found": 1.2 * found.best.max_rate_rps}
    if name == "ranker":
        unbatched = parse_config((repository / name / "config.pbtxt").read_text())
        unbatched.ClearField("dynamic_batching")
        contenders["unbatched"] = {name: unbatched}
        guesses["unbatched"] = 0.8 * found.trial_from(Origin.UNBATCHED).throughput_rps
    with rig(repository, name, shapes=shapes) as bench:
        check_rate(bench, found)
        show_limits(bench.limits_in_turns(contenders, guesses, rounds=3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["ranker", "minilm", "ensemble"])
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.workload, arguments.out or Path(scratch))

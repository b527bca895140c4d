"""Throughput of `repotool serve` beside Triton's, under perf_analyzer at concurrency 32, the two taking turns.

Needs `tritonserver` and `perf_analyzer` on PATH. Triton runs each model on its ONNX Runtime backend if it has that, and
otherwise on its Python backend; the first line says which. Rounds are many and short, since a machine's speed drifts.
Usage: python -m benchmarks.server_throughput [--rounds N] [--seconds S] [CASE ...]
"""

import argparse
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.triton_process import running_triton
from benchmarks.workloads import write_workload
from sample_repos.dense import LAYER_WIDTHS
from tests.support.server import RunningServer, running_server

# A workload and protocol, and the ratio aimed at against Triton's ONNX Runtime backend.
CASES = {"ranker-http": 1.0, "ranker-grpc": 1.0, "tiny-http": 1.0, "tiny-grpc": 0.6}
_MAX_BATCH = 32


def throughput(model: str, protocol: str, url: str, seconds: float, concurrency: int = 32) -> float:
    # It measures three windows, each a fifth longer than asked.
    window = ["-p", str(round(seconds / 3.6 * 1000)), "-s", "999"]
    command = ["perf_analyzer", "-m", model, "-i", protocol, "-u", url, "--concurrency-range", str(concurrency)]
    result = subprocess.run([*command, *window], capture_output=True, text=True, timeout=120)
    found = re.search(r"Throughput: ([\d.e+]+)", result.stdout)
    if result.returncode or not found:
        raise SystemExit(result.stdout + result.stderr)
    return float(found[1])


def has_onnx_backend(repository: Path) -> bool:
    with running_triton(repository, "--model-control-mode=explicit") as triton:
        return triton.refusal("tiny") is None


def report(label: str, ours: list[float], reference: list[float], target: float) -> None:
    ratios = [one / other for one, other in zip(ours, reference, strict=True)]
    low, high = np.percentile(ratios, [25, 75], method="weibull")
    print(
        f"{label:38} {statistics.median(ours):7.0f}/s against {statistics.median(reference):7.0f}/s  "
        f"{statistics.median(ratios):.2f}x (quartiles {low:.2f} and {high:.2f})  target {target}x",
        flush=True,
    )


def compare(case: str, ours: RunningServer, triton: RunningServer, rounds: int, seconds: float) -> None:
    model, protocol = case.split("-")
    rates = {getattr(server, protocol): [] for server in (ours, triton)}
    for number in range(rounds):
        for url in list(rates)[:: -1 if number % 2 else 1]:
            rates[url].append(throughput(model, protocol, url, seconds))
    report(f"{case}: serve / Triton", *rates.values(), CASES[case])


def saturation(server: RunningServer, rounds: int, seconds: float) -> None:
    """With three batches' worth of clients, a full batch is always waiting."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = server.repository / "ranker/1/model.onnx"
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    rows = {"x": np.random.default_rng(0).random((_MAX_BATCH, LAYER_WIDTHS["ranker"][0]), np.float32)}
    served, bare = [], []
    before = server.statistics("ranker")
    for _ in range(rounds):
        served.append(throughput("ranker", "http", server.http, seconds, 3 * _MAX_BATCH))
        started, runs = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            session.run(None, rows)
            runs += 1
        bare.append(runs * _MAX_BATCH / (time.perf_counter() - started))
    after = server.statistics("ranker")
    inferences, executions = (after[key] - before[key] for key in ("inference_count", "execution_count"))
    report(f"saturated (batch {inferences / executions:.1f}) / bare loop", served, bare, 0.9)
    infer_ns = after["inference_stats"]["compute_infer"]["ns"] - before["inference_stats"]["compute_infer"]["ns"]
    per_batch = [1e3 * _MAX_BATCH / statistics.mean(rates) for rates in (served, bare)]
    print(
        f"  a served batch every {per_batch[0]:.1f} ms, of which {infer_ns / inferences / 1e6:.1f} ms inside "
        f"ONNX Runtime; a bare one every {per_batch[1]:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "saturated"], help=f"of {', '.join(CASES)}, saturated")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=1.2)
    arguments = parser.parse_args()
    if missing := [program for program in ("tritonserver", "perf_analyzer") if not shutil.which(program)]:
        raise SystemExit(f"Skipped: {' and '.join(missing)} must be on PATH.")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in LAYER_WIDTHS:
            write_workload(scratch / "native", name)
            write_workload(scratch / "wrapped", name, wrapped=True)
        kind = "native" if has_onnx_backend(scratch / "native") else "wrapped"
        print(f"Triton's backend: {'onnxruntime' if kind == 'native' else 'python, which calls ONNX Runtime'}")
        ours = stack.enter_context(running_server(scratch / "native"))
        triton = stack.enter_context(running_server(scratch / kind, command=["tritonserver"]))
        for case in arguments.cases:
            if case == "saturated":
                saturation(ours, arguments.rounds, arguments.seconds)
            else:
                compare(case, ours, triton, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()

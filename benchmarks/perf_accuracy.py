"""`perf` beside perf_analyzer on the real Triton, and the rate that one of its processes can offer from one core."""

import csv
import itertools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.workloads import write_workload
from tests.support.cli import REPOTOOL
from tests.support.server import running_server
from tests.support.sleepy_models import write_sleepy

# Each model with a concurrency, and the rounds that its noise calls for. A batch of `steady` is a sleep of 5 ms.
LOADS = [("steady", 1, 3), ("steady", 32, 3), ("ranker", 32, 13)]
_PROTOCOLS = ("http", "grpc")


def pinned(side):
    """The server and the load each get cores of their own, or else the lighter tool would find a faster server."""
    *others, last = sorted(os.sched_getaffinity(0))
    return ["taskset", "-c", ",".join(map(str, others if side == "server" else [last]))]


def perf(model, url, *flags):
    command = [*pinned("load"), *REPOTOOL, "perf", model, "--url", url, "--format", "json", *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def ours(model, concurrency, url, protocol, scratch):
    result = perf(model, url, "--protocol", protocol, "--concurrency", str(concurrency), "--duration", "1.8s")
    return result["throughput_rps"], result["latency_ms"]["p50"], result["latency_ms"]["p95"]


def theirs(model, concurrency, url, protocol, scratch):
    command = f"perf_analyzer -m {model} -u {url} -i {protocol} --async --concurrency-range {concurrency} -p 500 -s 999"
    subprocess.run([*pinned("load"), *command.split(), "-f", scratch / "peer.csv"], check=True, capture_output=True)
    (row,) = csv.DictReader((scratch / "peer.csv").read_text().splitlines())
    return float(row["Inferences/Second"]), float(row["p50 latency"]) / 1e3, float(row["p95 latency"]) / 1e3


def agreement(scratch):
    repository = write_workload(scratch / "wrapped", "ranker", wrapped=True).parent
    write_sleepy(repository, "steady", 5, "instance_group [ { count: 1 kind: KIND_CPU } ]\ndynamic_batching { }\n")
    loopback = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    print("Ratios to perf_analyzer's figures: the median of the rounds, and for throughput their range")
    with running_server(repository, *loopback, command=[*pinned("server"), "tritonserver"]) as server:
        for (model, concurrency, rounds), protocol in itertools.product(LOADS, _PROTOCOLS):
            load, ratios = (model, concurrency, getattr(server, protocol), protocol, scratch), []
            for turn in range(rounds):
                figures = {tool: tool(*load) for tool in (ours, theirs)[:: -1 if turn % 2 else 1]}
                ratios.append(np.divide(figures[ours], figures[theirs]))
            (rate, p50, p95), rates = np.median(ratios, axis=0), np.array(ratios)[:, 0]
            print(
                f"{model} at {concurrency}, {protocol}: throughput {rate:.3f} "
                f"({rates.min():.2f} to {rates.max():.2f}), p50 {p50:.3f}, p95 {p95:.3f}",
                flush=True,
            )


def one_core(scratch):
    repository = write_workload(scratch / "native", "tiny").parent
    with running_server(repository, command=[*pinned("server"), *REPOTOOL, "serve"]) as server:
        for protocol in _PROTOCOLS:
            flags = ["--protocol", protocol, "--rate", "5000", "--duration", "5s", "--processes", "1"]
            url = getattr(server, protocol)
            result = perf("tiny", url, *flags)
            generator = result["generator"]
            print(
                f"5,000/s over {protocol} from one core: {result['throughput_rps']:,.0f}/s answered, "
                f"{result['errors']} errors; the generator used {generator['cpu_share']:.0%} of it, and was "
                f"{generator['lag_p95_ms']:.2f} ms late at p95"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        one_core(Path(folder))
        if shutil.which("tritonserver") and shutil.which("perf_analyzer"):
            agreement(Path(folder))
        else:
            print("Skipped the comparison: tritonserver or perf_analyzer is not on PATH.")

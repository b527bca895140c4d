"""`perf` beside perf_analyzer on the real Triton, and the rate that one of its processes can offer from one core."""

import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import write_workload
from tests.support.server import running_server

CONCURRENCY = "8"
ROUNDS = 3


def perf(model, url, *flags, **options):
    command = [sys.executable, "-m", "repotool", "perf", model, "--url", url, "--format", "json", *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout)


def ours(url, protocol, scratch):
    result = perf("ranker", url, "--protocol", protocol, "--concurrency", CONCURRENCY, "--duration", "3s")
    return result["throughput_rps"], result["latency_ms"]["p50"], result["latency_ms"]["p95"]


def theirs(url, protocol, scratch):
    command = f"perf_analyzer -m ranker -u {url} -i {protocol} --async --concurrency-range {CONCURRENCY} -p 900 -s 999"
    subprocess.run([*command.split(), "-f", scratch / "peer.csv"], check=True, capture_output=True)
    (row,) = csv.DictReader((scratch / "peer.csv").read_text().splitlines())
    return float(row["Inferences/Second"]), float(row["p50 latency"]) / 1e3, float(row["p95 latency"]) / 1e3


def agreement(scratch):
    repository = write_workload(scratch / "wrapped", "ranker", wrapped=True).parent
    loopback = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    with running_server(repository, *loopback, command=["tritonserver"]) as server:
        for protocol in ("http", "grpc"):
            url = getattr(server, protocol)
            rounds = [(ours(url, protocol, scratch), theirs(url, protocol, scratch)) for _ in range(ROUNDS)]
            ratios = [statistics.median(own[index] / peer[index] for own, peer in rounds) for index in range(3)]
            print("{}: throughput {:.3f}, p50 {:.3f}, p95 {:.3f} of perf_analyzer's".format(protocol, *ratios))


def one_core(scratch):
    repository = write_workload(scratch / "native", "tiny").parent
    *others, last = sorted(os.sched_getaffinity(0))
    pinned = ["taskset", "-c", ",".join(map(str, others)), sys.executable, "-m", "repotool", "serve"]
    with running_server(repository, command=pinned) as server:
        flags = ["--rate", "5000", "--duration", "5s", "--processes", "1"]
        result = perf("tiny", server.http, *flags, preexec_fn=lambda: os.sched_setaffinity(0, {last}))
    generator = result["generator"]
    print(
        f"5,000/s offered from one core: {result['throughput_rps']:,.0f}/s answered, {result['errors']} errors; the "
        f"generator used {generator['cpu_share']:.0%} of it, and was {generator['lag_p95_ms']:.2f} ms late at p95"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        one_core(Path(folder))
        if shutil.which("tritonserver") and shutil.which("perf_analyzer"):
            agreement(Path(folder))
        else:
            print("Skipped the comparison: tritonserver or perf_analyzer is not on PATH.")

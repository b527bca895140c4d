"""`analyze` beside Model Analyzer's quick search: `ranker` on the real Triton, over gRPC, within p95 50 ms.

Needs tritonserver, perf_analyzer and model-analyzer on PATH. Usage: python -m benchmarks.model_analyzer [DIR]
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from analyzer.targets.choice import TargetChoice
from benchmarks.holding import SLO_MS, analyze, best_configs, check_rate, rig, show_limits
from benchmarks.workloads import write_workload
from perf.endpoint import Protocol
from repotool.config import parse_config

_PROFILE = ["model-analyzer", "profile", "-f", "search.yaml"]


def model_analyzer(repository, folder):
    """The seconds that its search takes."""
    settings = {
        "model_repository": str(repository),
        "output_model_repository_path": str(folder / "variants"),
        "triton_launch_mode": "local",
        "triton_http_endpoint": "127.0.0.1:8000",
        "triton_grpc_endpoint": "127.0.0.1:8001",
        "triton_metrics_url": "http://127.0.0.1:8002/metrics",
        "client_protocol": "grpc",
        "run_config_search_mode": "quick",
        "perf_analyzer_flags": {"percentile": 95},
        "profile_models": {"ranker": {"cpu_only": True, "constraints": {"perf_latency_p95": {"max": SLO_MS}}}},
        "inference_output_fields": ["model_config_path", "satisfies_constraints", "perf_throughput"],
        "skip_detailed_reports": True,
    }
    folder.mkdir()
    (folder / "search.yaml").write_text(json.dumps(settings))
    started = time.monotonic()
    # Its time is that of the search alone, without its reports.
    subprocess.run([*_PROFILE, "--skip-summary-reports"], cwd=folder, check=True, stdout=sys.stderr)
    return time.monotonic() - started


def its_answer(folder):
    """Its best config, and the rate that it reports. This second run writes the tables from the first's checkpoint."""
    subprocess.run([*_PROFILE, "--override-output-model-repository"], cwd=folder, check=True, stdout=sys.stderr)
    rows = list(csv.reader((folder / "results" / "metrics-model-inference.csv").read_text().splitlines()))
    rate, variant = max((float(row[2]), row[0]) for row in rows if row[1:2] == ["Yes"])
    config = parse_config((folder / "variants" / variant / "config.pbtxt").read_text())
    config.name = "ranker"
    return config, rate


def compare(repository, out, their_seconds):
    theirs, claimed = its_answer(out / "model-analyzer")
    instances = theirs.instance_group[0].count
    print(f"Model Analyzer: {their_seconds:.0f} s; {instances} instance(s), max batch {theirs.max_batch_size}")
    flags = ["--target", "triton", "--protocol", "grpc", "--budget", "38s"]
    ours, seconds = analyze(repository, "ranker", out / "repotool", *flags)
    print(f"repotool: {seconds:.0f} s, {ours.outcome}; {ours.best.label}", flush=True)
    contenders = {"repotool": best_configs(ours), "Model Analyzer": {"ranker": theirs}}
    with rig(repository, "ranker", TargetChoice("triton", Protocol.GRPC)) as bench:
        check_rate(bench, ours)
        held = bench.count_held(contenders["Model Analyzer"], claimed)
        print(f"The {claimed:,.0f}/s that Model Analyzer reports held in {held} of 10 fresh runs")
        show_limits(bench.limits_in_turns(contenders, dict.fromkeys(contenders, 1.2 * ours.best.max_rate_rps), 6))


if __name__ == "__main__":
    if absent := [name for name in ("tritonserver", "perf_analyzer", "model-analyzer") if not shutil.which(name)]:
        sys.exit(f"Skipped: {', '.join(absent)} not on PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[1] if len(sys.argv) > 1 else scratch).resolve()
        models = write_workload(kept / "models", "ranker", wrapped=True).parent
        compare(models, kept, model_analyzer(models, kept / "model-analyzer"))

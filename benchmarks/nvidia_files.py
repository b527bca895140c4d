"""One file for Model Analyzer and `analyze`, and the same command lines for perf_analyzer and `perf`.

The model sleeps, on the real Triton, and itself records each config under which it was given load.
Needs tritonserver, perf_analyzer and model-analyzer on PATH. Usage: python -m benchmarks.nvidia_files
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.triton_process import running_triton
from tests.support.cli import REPOTOOL, free_port

_TOLERANCE = 0.05
_LINES = ["-b 2 --concurrency-range 1:5:4 --percentile 75", "--request-rate-range 10:20:10 --async --input-data zero"]
_CONFIG = """backend: "python" max_batch_size: 2
input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 4 }
instance_group { kind: KIND_CPU count: 1 } parameters { key: "pause_ms" value { string_value: "40" } }
"""
_MODEL = """import json, time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.pause, self.calls = int(config["parameters"]["pause_ms"]["string_value"]), 0
        self.facts = [config["max_batch_size"], config["instance_group"][0]["count"], self.pause]
        self.facts.append(config.get("dynamic_batching", {}).get("max_queue_delay_microseconds"))

    def execute(self, requests):
        self.calls += 1
        if self.calls == 5:
            with open(LOG, "a") as log:
                print(json.dumps(self.facts), file=log)
        time.sleep(self.pause / 1000)
        inputs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", x)]) for x in inputs]
"""


def write_model(folder):
    (folder / "models/sleepy/1").mkdir(parents=True)
    (folder / "models/sleepy/config.pbtxt").write_text(_CONFIG)
    (folder / "models/sleepy/1/model.py").write_text(f"LOG = {str(folder / 'measured')!r}\n{_MODEL}")


def run(command, folder):
    return subprocess.run(command, cwd=folder, stdout=sys.stderr, timeout=600).returncode


def same_configs(folder):
    values = {
        "max_batch_size": 4,
        "instance_group": [{"kind": "KIND_CPU", "count": [1, 2]}],
        "dynamic_batching": {"max_queue_delay_microseconds": [100, 3000]},
        "parameters": {"pause_ms": {"string_value": ["20", "40"]}},
    }
    search = {
        "model_repository": str(folder / "models"),
        "triton_launch_mode": "local",
        **{f"triton_{protocol}_endpoint": f"127.0.0.1:{free_port()}" for protocol in ("http", "grpc")},
        "triton_metrics_url": f"http://127.0.0.1:{free_port()}/metrics",
        "perf_analyzer_flags": {"stability-percentage": 100},
        "concurrency": [8],
        "skip_summary_reports": True,
        "skip_detailed_reports": True,
        "profile_models": {"sleepy": {"model_config_parameters": values}},
    }
    (folder / "search.yaml").write_text(json.dumps(search))
    measured, statuses = [], []
    for command in (["model-analyzer", "profile"], [*REPOTOOL, "analyze"]):
        (folder / "measured").write_text("")
        statuses.append(run([*command, "-f", "search.yaml"], folder))
        measured.append(set((folder / "measured").read_text().splitlines()))
    theirs, ours = measured
    print(f"Model Analyzer measured {len(theirs)} configs, and analyze {len(ours)}; {len(theirs & ours)} are the same.")
    for facts in sorted(theirs ^ ours):
        print(f"  Only {'analyze' if facts in ours else 'Model Analyzer'}: {facts} (batch, instances, pause, delay)")
    return theirs == ours and statuses == [0, 0]


def same_csv(line, port, folder):
    tables = []
    for name, command in (("theirs.csv", ["perf_analyzer"]), ("ours.csv", [*REPOTOOL, "perf"])):
        if run([*command, *f"-m sleepy -u 127.0.0.1:{port} -p 2000 {line} -f {name}".split()], folder):
            sys.exit(f"{command[-1]} failed on: {line}")
        header, *rows = csv.reader((folder / name).read_text().splitlines())
        tables.append((header, {row[0]: float(row[1]) for row in rows}))
    (their_header, theirs), (our_header, ours) = tables
    print(f"{line}: the headers {'are the same' if our_header == their_header else 'differ'}")
    gaps = {level: ours.get(level, 0.0) / rate - 1 for level, rate in theirs.items()}
    for level, gap in sorted(gaps.items()):
        print(f"  {their_header[0]} {level}: perf_analyzer {theirs[level]:.1f}/s, perf {gap:+.1%}")
    return our_header == their_header and ours.keys() == theirs.keys() and max(map(abs, gaps.values())) <= _TOLERANCE


if __name__ == "__main__":
    if absent := [name for name in ("tritonserver", "perf_analyzer", "model-analyzer") if not shutil.which(name)]:
        sys.exit(f"Skipped: {', '.join(absent)} not on PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch))
        with running_triton(Path(scratch, "models")) as triton:
            verdicts = [same_csv(line, triton.port, Path(scratch)) for line in _LINES]
        verdicts.append(same_configs(Path(scratch)))
    sys.exit(0 if all(verdicts) else 1)

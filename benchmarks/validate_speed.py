"""`validate` beside the real Triton's start on ten models, and its growth up to 1,000 models.

python -m benchmarks.validate_speed [--rounds 5]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.triton_process import running_triton
from benchmarks.workloads import write_workload
from repotool.config import parse_config

_ENSEMBLE = """platform: "ensemble"
max_batch_size: 1
input {{ name: "in" data_type: {input.data_type} dims: {input.dims} }}
output {{ name: "out" data_type: {output.data_type} dims: {output.dims} }}
ensemble_scheduling {{
  step {{
    model_name: "{member}"
    model_version: -1
    input_map {{ key: "{input.name}" value: "in" }}
    output_map {{ key: "{output.name}" value: "out" }}
  }}
}}
"""


def write_repository(root: Path, count: int, *, wrapped: bool) -> Path:
    """Of every five models, four are small networks and one is an ensemble."""
    for index in range(count):
        name = f"model{index}"
        if index % 5 < 4:
            config = write_workload(root, "tiny", wrapped=wrapped).rename(root / name) / "config.pbtxt"
            config.write_text(config.read_text().replace('"tiny"', f'"{name}"'))
        else:
            member = parse_config(config.read_text())
            (root / name / "1").mkdir(parents=True)
            text = _ENSEMBLE.format(member=f"model{index - 1}", input=member.input[0], output=member.output[0])
            (root / name / "config.pbtxt").write_text(text)
    return root


def time_validate(repository: Path) -> float:
    """The whole command, the interpreter's start included."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "repotool", "validate", repository], check=True, capture_output=True)
    return time.perf_counter() - start


def time_triton(repository: Path) -> float:
    start = time.perf_counter()
    with running_triton(repository, "--exit-timeout-secs=1"):
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = range(parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as scratch:
        # Wrapped in Python models, since that is the one backend that every build of Triton has.
        ten = write_repository(Path(scratch) / "ten", 10, wrapped=True)
        pairs = [(time_validate(ten), time_triton(ten)) for _ in rounds]
        ours, tritons = map(statistics.median, zip(*pairs, strict=True))
        print(f"10 models: validate {ours:.3f} s, Triton until ready {tritons:.2f} s, ratio {ours / tritons:.2f}")
        previous = None
        for count in (10, 100, 300, 1000):
            repository = write_repository(Path(scratch) / str(count), count, wrapped=False)
            seconds = statistics.median(time_validate(repository) for _ in rounds)
            each = (
                f", {(seconds - previous[1]) / (count - previous[0]) * 1e3:.2f} ms for each further model"
                if previous
                else ""
            )
            print(f"{count} ONNX models and ensembles: {seconds:.3f} s{each}")
            previous = count, seconds


if __name__ == "__main__":
    main()

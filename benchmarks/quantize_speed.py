"""MiniLM to FP8: `repotool quantize`, gate included, beside nvidia-modelopt, in turns and each as a whole process.

modelopt pins old versions of onnx, so it needs an environment of its own:

    python -m venv ENV && ENV/bin/pip install torch "nvidia-modelopt[onnx]"
    python -m benchmarks.quantize_speed DIR --modelopt-python ENV/bin/python

repotool is given 96 sentences, from which it calibrates and runs its gate. modelopt is given 32 of them, and checks
nothing. On its defaults its model outputs NaN, so it has the settings that are most accurate here: MatMul only,
attention left out, an FP32 base. Of its two methods, `max` is the faster.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.quantize_accuracy import describe, quantize, run_model
from benchmarks.quantize_inputs import prepare

_MODELOPT = """
import sys
import numpy as np
from modelopt.onnx.quantization import quantize

data = {name: array[:32] for name, array in np.load(sys.argv[2]).items()}
quantize(
    sys.argv[1], quantize_mode="fp8", output_path=sys.argv[3], calibration_data=data, calibration_method="max",
    calibration_shapes=",".join(f"{name}:32x{array.shape[1]}" for name, array in data.items()),
    calibration_eps=["cpu"], op_types_to_quantize=["MatMul"], disable_mha_qdq=True, high_precision_dtype="fp32",
)
"""


def time_modelopt(python: Path, model: Path, data: Path, output: Path) -> float:
    copy = shutil.copyfile(model, model.with_name("modelopt_input.onnx"))  # It rewrites its input.
    start = time.perf_counter()
    subprocess.run([python, "-c", _MODELOPT, copy, data, output], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--modelopt-python", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, given, unseen = prepare(options.folder, "minilm")
    data = options.folder / "minilm_96.npz"
    np.savez(data, **{name: array[:96] for name, array in np.load(given).items()})
    outputs = {tool: options.folder / f"speed_{tool}.onnx" for tool in ("repotool", "modelopt")}
    seconds = {tool: [] for tool in outputs}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for _ in range(1 + options.rounds):  # The first compiles the bytecode, and is not counted.
        seconds["repotool"].append(quantize(model, data, outputs["repotool"], "--fp8")[1])
        seconds["modelopt"].append(time_modelopt(options.modelopt_python, model, data, outputs["modelopt"]))
    seconds = {tool: times[1:] for tool, times in seconds.items()}
    others = {name: array[:200] for name, array in np.load(unseen).items()}
    expected = run_model(model, others)
    for tool, output in outputs.items():
        rounds = ", ".join(f"{each:.2f}" for each in seconds[tool])
        print(f"{tool}: {rounds} s; {describe('minilm', expected, run_model(output, others))}")
    ratio = statistics.median(seconds["modelopt"]) / statistics.median(seconds["repotool"])
    print(f"repotool is {ratio:.1f} times as fast, by the medians")


if __name__ == "__main__":
    main()

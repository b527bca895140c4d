"""`make demo`: tune a real sentence encoder, or a generated model where that can't be downloaded."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import onnx

from sample_repos.dense import LAYER_WIDTHS, dense_network

MODEL = "Xenova/all-MiniLM-L6-v2"
OUT = Path("repotool-results/demo")


def model_arguments() -> list[str]:
    from huggingface_hub import hf_hub_download

    print(f"Fetching {MODEL} (90 MB)", file=sys.stderr)
    try:
        return [hf_hub_download(MODEL, "onnx/model.onnx"), "--model", "minilm", "--shape", "input_ids:32"]
    except Exception as error:  # Each version of the hub's client has its own family of network errors.
        reason = str(error).partition("\n")[0]
        print(f"{MODEL} could not be downloaded ({reason}). Tuning a generated model instead.", file=sys.stderr)
    OUT.mkdir(parents=True, exist_ok=True)
    onnx.save(dense_network(LAYER_WIDTHS["ranker"]), OUT / "ranker.onnx")
    return [str(OUT / "ranker.onnx")]


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    arguments = ["analyze", *model_arguments(), "--slo-p95", "50ms", "--out", str(OUT), *sys.argv[1:]]
    print(f"$ repotool {shlex.join(arguments)}", file=sys.stderr)
    # A new process, so that the download doesn't count against the analysis's budget.
    sys.exit(subprocess.call([sys.executable, "-m", "repotool", *arguments]))

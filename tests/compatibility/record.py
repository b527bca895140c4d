"""Writes `released/` by running a release. `python -m tests.compatibility.record CHECKOUT [PART...]`

The files that are there come from a4396b3. They stand for what users have stored, so never edit them.
"""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.compatibility import surface
from tests.compatibility.surface import RELEASED
from tests.support import engine_models
from tests.support.cli import REPOTOOL, run_repotool
from tests.support.gated_models import write_accumulator, write_speller, write_topic
from tests.support.language_models import write_checkpoint, write_vllm_model
from tests.support.sleepy_models import write_sleepy

ANALYZE = ["--slo-p95", "300ms", "--instances", "1", "--max-batch-sizes", "8", "--budget", "25s"]


def tensor_analysis():
    write_sleepy(Path("models"))
    with subprocess.Popen([*REPOTOOL, "analyze", "models", "--out=out", *ANALYZE], stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"batching off:" in line)
        process.kill()
    dump_study("interrupted.sql")
    run_repotool("analyze", "models", "--out=out", *ANALYZE)
    dump_study("finished.sql")
    copy_results()
    return ["models", "result.json", "trials.csv", "interrupted.sql", "finished.sql"]


def copy_results():
    for name in ("result.json", "trials.csv"):
        shutil.copy(Path("out", name), name)


def dump_study(name):
    with closing(sqlite3.connect("out/study.db")) as database:
        Path(name).write_text("\n".join(database.iterdump()) + "\n")


def llm_analysis():
    write_checkpoint(Path("org/tiny"))
    write_vllm_model(Path("models"), model=Path("org/tiny").resolve(), max_num_seqs=1)
    slo = ["--slo-ttft-p95=3s", "--slo-itl-p95=1s", "--prompt-tokens=8", "--output-tokens=8"]
    limits = ["--max-sequences=32", "--max-batched-tokens=256"]
    run_repotool("analyze", "models", "--out=out", "--budget=60s", "--device=cpu", *slo, *limits)
    copy_results()
    return ["models", "result.json", "trials.csv"]


def goldens():
    models = Path("models")
    write_topic(models, hidden=(8,))
    write_accumulator(models)
    write_speller(models)
    run_repotool("golden", "record", models, "--count=4", check=True)
    return ["models"]


def engine():
    case = engine_models.write_case(
        Path(), "tiny", "(float[n, 16] x) => (float[n, 16] y) { y = MatMul(x, w) }",
        {"w": engine_models.features(16, 0, 16)["x"]}, engine_models.features(width=16),
    )  # fmt: skip
    run_repotool("build-engine", *case.arguments, "--repo=models", "--int8", "--runtime=rtx", "--sm=89", check=True)
    return ["models", "tiny.onnx"]


def interface():
    described = subprocess.check_output([sys.executable, "-P", surface.__file__])
    Path("interface.json").write_bytes(described)
    return ["interface.json"]


def outputs():
    from tests.compatibility.outputs import OUTPUTS

    keys = {}
    for name, run in OUTPUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            keys[name] = sorted(surface.json_keys(run(Path(folder))))
    Path("keys.json").write_text(json.dumps(keys, indent=1) + "\n")
    return ["keys.json"]


def keep(source, target, folder):
    """Copies, less what names this machine."""
    for file in [source] if source.is_file() else source.rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts:
            data = file.read_bytes()
            if file.suffix not in (".onnx", ".plan"):
                data = data.replace(f"{folder}/".encode(), b"").replace(f'"{socket.gethostname()}"'.encode(), b'"host"')
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (target / file).write_bytes(data)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(sys.argv[1]).resolve())
    for part in (tensor_analysis, llm_analysis, goldens, engine, interface, outputs):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                os.chdir(scratch)
                for kept in part():
                    keep(Path(kept), RELEASED / part.__name__, scratch)

"""Runs of every command that prints JSON. Each takes an empty folder, and gives the parsed output."""

import json
import shutil

import numpy as np

from tests.compatibility.surface import RELEASED
from tests.support import engine_models
from tests.support.cli import run_repotool
from tests.support.language_models import write_seven_billion
from tests.support.server import running_server
from tests.support.sleepy_models import write_sleepy
from tests.support.timed_streams import timed_openai_server

_BRIEFLY = ["--duration=0.5s", "--warmup=0s", "--processes=1"]


def json_of(*arguments, output_format="json"):
    process = run_repotool(*arguments, "--format", output_format)
    assert process.stdout, process.stderr
    return json.loads(process.stdout)


def stored(part, folder):
    """A copy of the repository that the release left."""
    return shutil.copytree(RELEASED / part / "models", folder / "models")


def validate(folder):
    config = write_sleepy(folder) / "config.pbtxt"
    config.write_text(config.read_text() + 'max_batch_size: 4\nname: "other"\n')
    return {name: json_of("validate", folder, output_format=name) for name in ("json", "sarif")}


def inspect(folder):
    models = RELEASED / "goldens/models"
    paths = {"repository": models, "onnx": models / "scorer/1/model.onnx", "engine": RELEASED / "engine/models"}
    paths["plan"] = paths["engine"] / "tiny_int8/1/model.plan"
    return {name: json_of("inspect", path) for name, path in paths.items()}


def estimate(folder):
    return json_of("estimate", write_seven_billion(folder), "--gpu=L4")


def perf(folder):
    write_sleepy(folder, batch_ms=1, config="dynamic_batching {} instance_group { kind: KIND_CPU }")
    with running_server(folder) as server:
        run = ["perf", "sleepy", "--url", server.http, *_BRIEFLY]
        return {
            "rate": json_of(*run, "--rate=100", "--slo-p50=10s"),
            "levels": json_of(*run, "--concurrency=1,2"),
            "search": json_of(*run, "--slo-p50=0.5ms"),
        }


def perf_of_tokens(folder):
    with timed_openai_server() as server:
        run = ["perf", "m", "--url", server.url, "--protocol=openai", "--output-tokens=4", *_BRIEFLY]
        return json_of(*run, "--rate=40", "--slo-ttft-p95=10s")


def _calibrated(folder):
    np.savez(folder / "samples.npz", **engine_models.features(width=16))
    return [RELEASED / "engine/tiny.onnx", "--calibration", folder / "samples.npz", "--int8"]


def quantize(folder):
    return json_of("quantize", *_calibrated(folder), "-o", folder / "out.onnx")


def build_engine(folder):
    return json_of("build-engine", *_calibrated(folder), "--repo", folder / "models", "--runtime=rtx", "--sm=89")


def golden_check(folder):
    return json_of("golden", "check", stored("goldens", folder))


def gate(folder):
    models = stored("goldens", folder)
    slo = ["--rate=100", "--slo-p50=20s", "--duration=0.5s", "--max-gpu-memory=1GiB"]
    return json_of("gate", models, "--model=scorer", *slo)


def drill(folder):
    return json_of("drill", stored("goldens", folder), "--model=scorer", "--model-control-mode=explicit")


OUTPUTS = {
    run.__name__: run
    for run in (validate, inspect, estimate, perf, perf_of_tokens, quantize, build_engine, golden_check, gate, drill)
}

"""From a model's name to its fastest build: the manual's two commands on real text, and the batches that form.

Needs the extra `bench`, and a network. Triton is used where one with its ONNX backend is on PATH, and its Python has
`tokenizers`. Usage: python -m benchmarks.pipelines DIR [--rounds N]
"""

import argparse
import csv
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from analyzer.subject import open_subject
from analyzer.targets.choice import TargetChoice, open_target
from benchmarks.quantize_inputs import sentences
from perf.meter import Load, Meter, MeterOptions
from perf.workload import InputChoice, build_workload, describe_model
from repotool.errors import RepotoolError

MODELS = {"rerank": "cross-encoder/ms-marco-MiniLM-L6-v2", "embed": "sentence-transformers/all-MiniLM-L6-v2"}
SAMPLES, PASSAGES_OF_A_QUERY = 600, 10
LEAST_GAIN, LEAST_BATCH, MOST_SECONDS = 2, 4, 600


def write_data(folder: Path) -> dict[str, Path]:
    """A passage is one to four snippets, and a query is the first words of one."""
    texts, chance = [" ".join(text.split()) for text in sentences(folder)], random.Random(0)
    files = {"rerank": folder / "pairs.csv", "embed": folder / "texts.txt"}
    files["embed"].write_text("".join(f"{text}\n" for text in texts[:SAMPLES]))
    with files["rerank"].open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["query", "passage"])
        for number, text in enumerate(texts[:SAMPLES]):
            query = texts[number - number % PASSAGES_OF_A_QUERY].split()[:6]
            writer.writerow([" ".join(query), " ".join([text, *chance.sample(texts, chance.randint(0, 3))])])
    return files


def timed(*arguments: object) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "repotool", *map(str, arguments)], check=True, capture_output=True)
    return time.monotonic() - started


def mean_batch(repository: Path, name: str, data: Path, kind: str) -> float:
    models = open_subject(repository, [name], repository).models
    with open_target(TargetChoice(kind), models, repository.parent / "server.log") as target:
        target.deploy({model.name: model.written for model in models})
        workload = build_workload(describe_model(target.client, name), InputChoice(data), {})
        with Meter(target.endpoint, [workload], MeterOptions()) as meter:
            return meter.measure(Load(8.0, concurrency=16)).server[f"{name}_model"].mean_batch_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    arguments, met = parser.parse_args(), []
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, data in write_data(arguments.folder).items():
        written, tuned, out = (arguments.folder / f"{name}-{part}" for part in ("written", "tuned", "results"))
        init_s = timed("init", MODELS[name], "--repo", written, "--name", name, "--force")
        for kind in ("embedded", "triton"):
            try:
                met.append((size := mean_batch(written, name, data, kind)) >= LEAST_BATCH)
                print(f"{name}: a mean batch of {size:.1f} at concurrency 16, on the {kind} server", flush=True)
            except RepotoolError as error:
                print(f"{name}: not measured on the {kind} server. {error.cause}", flush=True)
        for _ in range(arguments.rounds):
            shutil.rmtree(tuned, ignore_errors=True)
            shutil.copytree(written, tuned)
            flags = "--slo-p95=100ms", "--input-data", data, "--variant=auto", "--apply", "--out", out
            seconds = init_s + timed("analyze", tuned, *flags)
            result = json.loads((out / "result.json").read_text())
            original, winner = result["builds"][0], next(b for b in result["builds"] if b["name"] == result["build"])
            gain, agreement = winner["max_rate_rps"] / original["max_rate_rps"], (winner["task"] or {}).get("agreement")
            speed = min(original["request_ms"].values()) / min(winner["request_ms"].values())
            met += [gain >= LEAST_GAIN, seconds <= MOST_SECONDS]
            print(
                f"{name}: {winner['name']} holds {winner['max_rate_rps']:.1f}/s, "
                f"against {original['max_rate_rps']:.1f}: {gain:.2f} times. In turns: {winner['rate_ratio']}. "
                f"Alone it runs {speed:.2f} times as fast. {seconds:.0f} s in all. "
                f"Cosine {winner['cosine']}; {agreement}",
                flush=True,
            )
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

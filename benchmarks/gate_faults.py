"""Whether `gate` fails every random fault that changes an answer and, with --timing, how it judges speed.

python -m benchmarks.gate_faults [--faults 240] [--first 0] [--count 16]
python -m benchmarks.gate_faults --timing [--unchanged 20] [--slower 10]

A fault counts if the libraries, called directly, give any of 480 sentences another answer than the goldens' tolerance
allows, or if a type or label changes. One fault in eight is none at all. It exits with 1 if a target is missed.
"""

import argparse
import copy
import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from analyzer.golden.requests import DEFAULT_COUNT
from benchmarks.faulty_pipelines import KINDS, fit_pipeline
from benchmarks.gate_timing import time_gates
from tests.support.cli import run_repotool
from tests.support.gated_models import run_for_json

_PARTS = ("", "_tokenizer", "_network")
_COPIES_IN_A_RUN = 8  # Each has its own checks, and they share the start of a server.


def changed_answers(before, after, rules):
    """How many sentences get, from some version or in some size of request, an answer beyond the tolerance."""
    counts = [0]
    for key, expected in before.items():
        if key not in after or after[key].dtype != expected.dtype:
            return len(expected)
        rule = rules["" if key[0] == "newest" else "_network"]  # Only the network's own clients can name a version.
        is_within = np.abs(after[key] - expected) <= rule["atol"] + rule["rtol"] * np.abs(expected)
        counts.append(int((~is_within).any(axis=1).sum()))
    return max(counts)


def seed_faults(scratch, seeds, count):
    original, texts = fit_pipeline()
    original.write(recorded := scratch / "recorded", "p")
    (data := scratch / "sentences.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    run_repotool("golden", "record", recorded, "--input-data", data, "--count", count, check=True)
    files = {part: json.loads((recorded / f"p{part}/golden.json").read_text()) for part in ("", "_network")}
    rules, before = {part: file["compare"]["logits"] for part, file in files.items()}, original.answers(texts)
    print(f"The ensemble's tolerance is {rules['']}, and the network's {rules['_network']}.")
    outcomes = Counter()
    for start in range(0, len(seeds), _COPIES_IN_A_RUN):
        repository, faults = scratch / "faulty", {}
        for seed in seeds[start : start + _COPIES_IN_A_RUN]:
            pipeline, kind = copy.deepcopy(original), list(KINDS)[seed % len(KINDS)]
            what = KINDS[kind](pipeline, np.random.default_rng(seed))
            pipeline.write(repository, f"p{seed}")
            for part in _PARTS:
                for file in (recorded / f"p{part}").glob("golden.*"):
                    shutil.copy(file, repository / f"p{seed}{part}")
            is_retyped = (pipeline.labels, pipeline.ids_type) != (original.labels, original.ids_type)
            changed = len(texts) if is_retyped else changed_answers(before, pipeline.answers(texts), rules)
            faults[seed] = kind, what, changed
        checks = run_for_json("gate", repository)[1]
        for seed, (kind, what, changed) in faults.items():
            own = {check["status"] for (model, _), check in checks.items() if model.partition("_")[0] == f"p{seed}"}
            status = next(each for each in ("failed", "inconclusive", "passed") if each in own)
            outcomes[kind, bool(changed), status] += 1
            if status != "failed" if changed else (kind == "none" and status != "passed"):
                print(f"Seed {seed} {status}, with {changed} answers changed: {kind}, {what}", flush=True)
        shutil.rmtree(repository)
    print("| kind | faults | change an answer | of those, failed | others that failed |\n|---|---|---|---|---|")
    for kind in KINDS:
        own = {key[1:]: count for key, count in outcomes.items() if key[0] == kind}
        changing = sum(count for (changed, _), count in own.items() if changed)
        failed = [own.get((changed, "failed"), 0) for changed in (True, False)]
        print(f"| {kind} | {sum(own.values())} | {changing} | {failed[0]} | {failed[1]} |")
    return all(
        status == "failed" if changed else (kind != "none" or status == "passed") for kind, changed, status in outcomes
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=240)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=DEFAULT_COUNT, help="sentences to record as goldens")
    parser.add_argument("--timing", action="store_true", help="in place of the faults; it needs a quiet machine")
    parser.add_argument("--unchanged", type=int, default=20, help="timed runs of an unchanged copy")
    parser.add_argument("--slower", type=int, default=10, help="timed runs of a slower copy")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.timing:
            return time_gates(Path(name), arguments.unchanged, arguments.slower)
        return seed_faults(Path(name), range(arguments.first, arguments.first + arguments.faults), arguments.count)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)

"""Whether `gate` catches each seeded fault, and how often it passes a repository that has not changed.

The repository is an ensemble of a tokenizer in Python and a dense network of 40 MB.
Usage: python -m benchmarks.gate_faults [--runs 20] [--slower 3] [--no-faults]
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tests.support.cli import run_repotool
from tests.support.gated_models import FAULTS, copy_of, edit_network, having, run_for_json, write_topic

WIDTH, HIDDEN_LAYERS, EXTRA_LAYERS = 1024, 11, 2
SLO = ("--rate", 100, "--slo-p95", "50ms", "--duration", "2s")
VERDICTS = {0: "passed", 1: "failed", 3: "inconclusive"}


def slow_down(repository):
    """Two more layers beside the ten large ones, whose result is multiplied by zero: the answers stay the same."""

    def add_work(graph):
        make, random = onnx.helper.make_node, np.random.default_rng(2)
        for number in range(EXTRA_LAYERS):
            weight = random.normal(scale=WIDTH**-0.5, size=(WIDTH, WIDTH)).astype(np.float32)
            graph.initializer.append(onnx.numpy_helper.from_array(weight, f"extra{number}"))
        sources = ["a1", *(f"e{number}" for number in range(EXTRA_LAYERS))]
        nodes = [make("MatMul", [sources[n], f"extra{n}"], [sources[n + 1]]) for n in range(EXTRA_LAYERS)]
        nodes += [
            make("ReduceMean", [sources[-1]], ["mean"], axes=[1]),
            make("Constant", [], ["zero"], value_float=0.0),
            make("Mul", ["mean", "zero"], ["nothing"]),
            make("Add", ["y", "nothing"], ["scores"]),
        ]
        del graph.node[-2]
        graph.node.extend(nodes)

    edit_network(repository, add_work)


def bare_slowdown(before, after):
    """Of the network alone, called directly in turns."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    files = (each / "scorer/1/model.onnx" for each in (before, after))
    sessions = [onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]) for file in files]

    def seconds(session):
        started = time.perf_counter()
        for _ in range(30):
            session.run(None, {"x": np.ones((1, 32), np.float32)})
        return time.perf_counter() - started

    return statistics.median(seconds(sessions[1]) / seconds(sessions[0]) for _ in range(7)) - 1


def gate(title, repository, *flags):
    started = time.monotonic()
    status, checks = run_for_json("gate", repository, *flags)
    blamed = ", ".join(" / ".join(key) for key in sorted(having("failed", checks) | having("inconclusive", checks)))
    figures = checks.get(("topic", "regression"), {}).get("figures", {})
    ratios = [f"{key} {each['ratio'] - 1:+.0%}" for key, each in figures.items() if isinstance(each, dict)]
    print(
        f"{title:<22} {VERDICTS[status]:<12} {time.monotonic() - started:3.0f} s ",
        figures.get("votes", ""),
        *ratios,
        blamed,
        flush=True,
    )
    return VERDICTS[status]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=20, help="of the unchanged repository")
    parser.add_argument("--slower", type=int, default=3, help="runs of the slower model")
    parser.add_argument("--faults", action=argparse.BooleanOptionalAction, default=True, help="those in answers")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, baseline = Path(name), Path(name, "baseline")
        write_topic(baseline, (WIDTH,) * HIDDEN_LAYERS)
        run_repotool("golden", "record", baseline, check=True)
        for fault in FAULTS if arguments.faults else ():
            fault(repository := copy_of(baseline, scratch / fault.__name__))
            gate(fault.__name__, repository)
        timed = (*SLO, "--baseline", baseline)
        if arguments.slower:
            slow_down(slower := copy_of(baseline, scratch / "slower"))
            print(f"The slower network takes {bare_slowdown(baseline, slower):+.0%} when called directly.")
            print(dict(Counter(gate("slower", slower, *timed) for _ in range(arguments.slower))))
        unchanged = copy_of(baseline, scratch / "unchanged")
        print(dict(Counter(gate("unchanged", unchanged, *timed) for _ in range(arguments.runs))))


if __name__ == "__main__":
    main()

"""How often `gate` passes an unchanged copy of its baseline, and fails one that is 30% slower. See `gate_faults`.

The repository is an ensemble of a tokenizer in Python and a dense network of 40 MB.
"""

import statistics
import time

import numpy as np
import onnx
import onnxruntime

from tests.support.cli import run_repotool
from tests.support.gated_models import copy_of, edit_network, having, run_for_json, write_topic

WIDTH, HIDDEN_LAYERS, SLOWDOWN = 1024, 11, 0.3
VERDICTS = {0: "passed", 1: "failed", 3: "inconclusive"}


def slow_down(repository, layers):
    """More layers beside the ten large ones, whose result is multiplied by zero: the answers stay the same."""

    def add_work(graph):
        make, random = onnx.helper.make_node, np.random.default_rng(2)
        for number in range(layers):
            weight = random.normal(scale=WIDTH**-0.5, size=(WIDTH, WIDTH)).astype(np.float32)
            graph.initializer.append(onnx.numpy_helper.from_array(weight, f"extra{number}"))
        sources = ["a1", *(f"e{number}" for number in range(layers))]
        nodes = [make("MatMul", [sources[n], f"extra{n}"], [sources[n + 1]]) for n in range(layers)]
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
    status, checks = run_for_json("gate", repository, "--model", "topic", *flags)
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


def time_gates(scratch, unchanged_runs, slower_runs):
    started, baseline = time.monotonic(), scratch / "baseline"
    write_topic(baseline, (WIDTH,) * HIDDEN_LAYERS)
    run_repotool("golden", "record", baseline, check=True)
    # What a layer costs depends on the machine's caches, so the copy is chosen by measuring.
    slowdowns = {}
    for layers in (2, 3, 4) if slower_runs else ():
        slow_down(copy := copy_of(baseline, scratch / f"slower{layers}"), layers)
        slowdowns[copy] = bare_slowdown(baseline, copy)
    failed = 0
    if slowdowns:
        slower = min(slowdowns, key=lambda copy: abs(slowdowns[copy] - SLOWDOWN))
        print(f"The slower network takes {slowdowns[slower]:+.0%} when called directly.")
        failed = [gate("slower", slower, "--baseline", baseline) for _ in range(slower_runs)].count("failed")
    unchanged = copy_of(baseline, scratch / "unchanged")
    passed = [gate("unchanged", unchanged, "--baseline", baseline) for _ in range(unchanged_runs)].count("passed")
    print(f"Unchanged: passed {passed} of {unchanged_runs}. Slower: failed {failed} of {slower_runs}.")
    print(f"It took {time.monotonic() - started:.0f} s.")
    return passed == unchanged_runs and failed >= 0.9 * slower_runs

"""The first step: a cost table for each number of threads, and from them a simulator."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from analyzer.candidate import Candidate
from analyzer.question import Question
from analyzer.result import Origin
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.constants import (
    BRIEF,
    DEFAULT_BUDGET_S,
    LENGTH_BATCH,
    POINT_S,
    SIMULATED_REQUESTS,
    SURPRISE,
    TIMING_ROUNDS,
)
from analyzer.tuning.cost_table import CostTable, time_overlap, time_sizes, with_lengths
from analyzer.tuning.harness import TimingHarness
from analyzer.tuning.routes import longest_path
from analyzer.tuning.simulator import Simulator, Traffic
from analyzer.tuning.trials import Trials
from perf.rate_search import LatencyScale
from repotool.errors import RepotoolError


def build_simulator(
    question: Question,
    space: BatchingSpace,
    harness: TimingHarness,
    traffic: Traffic,
    trials: Trials,
    scale: LatencyScale,
) -> Simulator | None:
    """None where the server counts no batches, as when its cache answers."""
    tables = trials.study.load("cost_tables", list[CostTable])
    if tables is None:
        most_ms = 1e3 * (scale.allowed_s if scale.objectives else max(scale.allowed_s, POINT_S / 4))
        tables = trials.study.save(
            "cost_tables", list[CostTable], list(_tables(space, harness, traffic, trials, most_ms))
        )
    idle = scale.idle
    inside = {
        name: side.queue_ms + side.input_ms + side.compute_ms + side.output_ms for name, side in idle.server.items()
    }
    outside = max(
        0.0,
        (idle.latency_ms["mean"] or 0.0)
        - _mean_path(traffic, inside, {name: each.samples for name, each in idle.by_model.items()}),
    )
    # A short analysis has runs too noisy for a precise simulation to help, and no time for one.
    effort = min(1.0, max(BRIEF, trials.budget.seconds / DEFAULT_BUDGET_S))
    simulator = Simulator(question, traffic, tables, outside, effort * SIMULATED_REQUESTS)
    return simulator if {table.model for table in tables} >= simulator.visits.keys() else None


def _mean_path(traffic: Traffic, times: dict[str, float], requests: dict[str, int]) -> float:
    return sum(count * longest_path(traffic.routes[entry], times) for entry, count in requests.items()) / max(
        1, sum(requests.values())
    )


def _tables(
    space: BatchingSpace, harness: TimingHarness, traffic: Traffic, trials: Trials, most_ms: float
) -> Iterator[CostTable]:
    """All the models of a pipeline are timed at once: first each with its likeliest threads, then with its next."""
    threads = {name: list(dict.fromkeys(each for _, each in model.placements)) for name, model in space.models.items()}
    turns, budget, took = max(map(len, threads.values())), trials.budget, 0.0
    for turn in range(turns):
        # A search of one placement is hardly one, so the second may borrow from the next step.
        if turn and budget.left_for("cost table" if turn > 1 else "calibration") < took:
            return
        chosen = {name: own[min(turn, len(own) - 1)] for name, own in threads.items()}
        started, share = budget.elapsed, max(budget.left_for("cost table"), 0.0) / (min(turns - turn, 3) + 1)
        tables = _time_threads(space, harness, trials, chosen, most_ms, max(share, POINT_S / 2))
        if traffic.lengths and tables:
            tables = _with_lengths(space, harness, traffic, tables, share)
        yield from (table for table in tables if turn < len(threads[table.model]))
        took = budget.elapsed - started


def _with_lengths(
    space: BatchingSpace, harness: TimingHarness, traffic: Traffic, tables: list[CostTable], seconds: float
) -> list[CostTable]:
    requests = max(1, min(LENGTH_BATCH, *(max(table.batch_ms) // space.rows for table in tables)))
    round_s = (3 * requests + 2) * sum(min(table.batch_ms.values()) for table in tables) / 1e3
    rounds = max(1, min(TIMING_ROUNDS, int(seconds / 3 / round_s)))
    try:
        return with_lengths(harness.time_mix, tables, traffic.timed_lengths, requests, rounds)
    except RepotoolError:  # The model refuses padded rows. The runs will correct a table that is blind to length.
        return tables


def _time_threads(
    space: BatchingSpace,
    harness: TimingHarness,
    trials: Trials,
    threads: dict[str, int | None],
    most_ms: float,
    seconds: float,
) -> list[CostTable]:
    counts = {
        name: sorted(count for count, its in model.placements if its == threads[name])
        for name, model in space.models.items()
    }
    every_count = sorted({count for own in counts.values() for count in own})

    def widest(instances: int, beyond_own: bool) -> Candidate:
        settings = {}
        for name, model in space.models.items():
            most = model.largest_batch if beyond_own else min(model.largest_batch, model.own.max_batch_size)
            setting = replace(model.own, batching=True, max_batch_size=most, preferred=()) if most else model.own
            settings[name] = setting.placed((min(instances, counts[name][-1]), threads[name]))
        return Candidate(settings)

    def time_on(candidate: Candidate) -> dict[str, dict[int, float]] | None:
        trials.observer.on_status(f"Timing batches: {candidate}")
        most_rows = max(each.max_batch_size for each in candidate.settings.values())
        try:
            harness.serve_for_timing(candidate)
            deadline = budget.elapsed + seconds
            return time_sizes(harness.time_batches, space.rows, most_rows, most_ms, lambda: deadline - budget.elapsed)
        except RepotoolError as error:
            trials.fail(candidate, Origin.SIMULATOR, error.cause)
            return None

    # A model may not take batches beyond the user's, or may not fit twice.
    budget, attempts = trials.budget, itertools.product([min(2, every_count[-1]), 1], [True, False])
    for loaded, beyond_own in {widest(*each): each for each in attempts}.values():
        if (costs := time_on(widest(loaded, beyond_own))) is not None:
            break
    else:
        return []

    tables = [CostTable(name, threads[name], times) for name, times in costs.items()]
    fewer = 1
    for count in (each for each in every_count if each > 1 and tables):
        # Once instances take turns, more of them would only wait longer.
        if min(table.speedup(fewer) for table in tables) < (1 - SURPRISE) * fewer and count > loaded:
            break
        try:
            if count > loaded:
                if budget.left_for("cost table") < 0 and fewer > 1:
                    break
                loaded = min(max(count, 2 * loaded), every_count[-1])
                harness.serve_for_timing(widest(loaded, beyond_own))
            time_overlap(harness.time_batches, tables, count, most_ms)
        except RepotoolError as error:
            trials.fail(widest(loaded, beyond_own), Origin.SIMULATOR, error.cause)
            break
        fewer = count
    return tables

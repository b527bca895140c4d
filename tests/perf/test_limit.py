"""Finding and confirming a rate, on simulated servers whose true limit can be had from many runs."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from analyzer.tuning.simulator import run_station
from embedded_server.scheduling.settings import BatchSettings
from perf.arrivals import poisson
from perf.confirmation import confirm_rate, safe_rate
from perf.generator.messages import Records, RunPlan
from perf.limit import find_limit
from perf.measurement import ServerSide
from perf.slo import Objective, has_enough_samples, within_limits
from perf.summary import summarize

OBJECTIVES = [Objective("m", "p95", 50)]


class Server:
    """A batch takes 4 ms, and 2 ms for each row. `drift` is how much its speed differs from one run to the next."""

    def __init__(self, max_rows, drift=0.0):
        self.max_rows, self.drift, self.slowness, self.seeds = max_rows, drift, 1.0, itertools.count()

    def run(self, rate, seconds):
        seed = next(self.seeds)
        due, sizes = poisson(rate, seconds, seed), []
        slowness = self.slowness * np.random.default_rng(seed).lognormal(0, self.drift)

        def cost(rows, now):
            sizes.append(rows)
            return slowness * (4 + 2 * rows) / 1e3

        finished = np.array(run_station(due.tolist(), [0], 1, BatchSettings(self.max_rows), cost))
        zeros = np.zeros(len(due))
        records = Records(due, zeros, finished, zeros.astype(bool), zeros.astype(int), Counter(), False, 0.0)
        side = ServerSide(len(due), np.mean(sizes), 0, 0, 0, 0, 0, {})
        return replace(summarize(records, RunPlan(seconds, [1], seed, 10, due), 0.2, ["m"], 1), server={"m": side})

    def holds(self, rate, runs=20):
        return np.mean([within_limits(self.run(rate, 8), OBJECTIVES) for _ in range(runs)])


def find(runs, latency_share):
    return find_limit(runs, OBJECTIVES, 6.0, latency_share)


@pytest.mark.parametrize(("max_rows", "rates"), [(0, [110, 125]), (0, [150, 160]), (64, [290, 310]), (64, [410, 430])])
def test_runs_on_either_side_find_the_limit(max_rows, rates):
    server = Server(max_rows)
    limit = find([server.run(rate, 8) for rate in rates * 2], 1.0).rate
    assert server.holds(0.9 * limit) > 0.5 > server.holds(1.1 * limit)


def test_spoiled_runs_lower_the_limit_but_not_the_undisturbed_one():
    server = Server(64)
    clean = [server.run(360, 3) for _ in range(3)]
    server.slowness = 1.4
    before, after = find(clean, 1.0), find([*clean, server.run(360, 3), server.run(300, 3)], 1.0)
    assert after.rate < 0.92 * before.rate
    assert after.undisturbed == pytest.approx(before.rate, rel=0.03)


def test_short_runs_do_not_flatter_the_limit():
    server = Server(0)
    short = np.median([find([server.run(135, 0.6) for _ in range(3)], 1.0).rate for _ in range(30)])
    assert short == pytest.approx(find([server.run(135, 60)], 1.0).rate, rel=0.07)


def test_another_estimate_counts_only_where_requests_are_few():
    server = Server(0)
    few, many = find([server.run(100, 0.3)], 1.0), find([server.run(135, 30)], 1.0)
    assert few.error > 5 * many.error
    assert few.drawn_to(50, 0.15).rate < 0.6 * few.rate
    assert many.drawn_to(50, 0.15).rate > 0.95 * many.rate


def test_the_margin_widens_on_a_noisy_machine():
    def margin(server):
        runs = [server.run(360, 3) for _ in range(8)]
        return safe_rate(runs, find) / find(runs, 1.0).rate

    assert margin(Server(64)) > 0.85 > 0.8 > margin(Server(64, drift=0.15))


@pytest.mark.parametrize(("max_rows", "probed", "drift"), [(0, 135, 0.0), (64, 360, 0.0), (64, 360, 0.05)])
def test_a_confirmed_rate_holds_and_is_near_the_highest_that_does(max_rows, probed, drift):
    server = Server(max_rows, drift)
    held = confirm_rate(server.run, [server.run(probed, 3) for _ in range(6)], find, OBJECTIVES, 30)
    assert server.holds(held.offered_rps) >= 0.9 > server.holds(held.offered_rps / 0.85)


def test_a_machine_that_has_slowed_since_the_probes_gets_a_lower_rate():
    server = Server(64)
    probes = [server.run(360, 3) for _ in range(6)]
    server.slowness = 1.3
    held = confirm_rate(server.run, probes, find, OBJECTIVES, 30)
    assert held.offered_rps < 0.85 * safe_rate(probes, find)
    assert server.holds(held.offered_rps) >= 0.9


def test_too_little_time_gives_a_run_without_a_verdict():
    server = Server(0)
    held = confirm_rate(server.run, [server.run(100, 3)], find, OBJECTIVES, 1)
    assert within_limits(held, OBJECTIVES)
    assert not has_enough_samples(held, OBJECTIVES)

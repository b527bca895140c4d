"""Finding and confirming a rate, on simulated servers whose true limit is known."""

import itertools

import pytest

from analyzer.candidate import Setting
from perf.meter import Load
from perf.rate_search import find_highest_rate
from perf.slo import Objective
from tests.support.simulated_server import OBJECTIVES, SimulatedServer


def server_of(batching, fixed_ms=8, **options):
    return SimulatedServer(lambda n: 0, lambda n: fixed_ms + n, setting=Setting(1, None, 32, batching), **options)


def find(server, budget_s=120, objectives=OBJECTIVES):
    return find_highest_rate(server.measure, objectives, Load(30), budget_s, itertools.count(), lambda: server.now)


@pytest.mark.parametrize(("batching", "fixed_ms"), [(False, 2), (False, 20), (True, 8), (True, 30)])
def test_a_confirmed_rate_holds_and_is_near_the_highest_that_does(batching, fixed_ms):
    server = server_of(batching, fixed_ms)
    confirmed, runs = find(server)
    assert server.now < 120
    assert confirmed is runs[-1]
    assert 0.8 < confirmed.rate / server.limit(server.setting) < 1


def test_a_machine_that_has_slowed_since_the_probes_gets_a_lower_rate():
    steady, _ = find(server_of(True))
    server = server_of(True)

    def measure(load):
        if load.duration > 20:
            server.slowness = lambda now: 1.4
        return SimulatedServer.measure(server, load)

    server.measure = measure
    confirmed, _ = find(server)
    assert confirmed.rate < 0.8 * steady.rate
    assert server.holds_up_to(server.setting, confirmed.rate)


def test_too_few_requests_confirm_nothing():
    confirmed, runs = find(server_of(False, 40), budget_s=5)
    assert confirmed is None
    assert runs[-1].offered_rps


def test_a_limit_under_the_cost_of_one_request_is_given_up_at_once():
    server = server_of(True)
    assert find(server, objectives=[Objective("m", "p95", 5)])[0] is None
    assert server.now < 1

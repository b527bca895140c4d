"""Whole searches, against a simulated server whose best config can be found by brute force."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import optuna
import pytest

from analyzer.candidate import Setting
from analyzer.tuning.confirmation import confirm_winner
from analyzer.tuning.estimator import Estimator
from analyzer.tuning.model_space import ModelSpace
from analyzer.tuning.simulator import Simulator
from analyzer.tuning.space import Narrowing
from analyzer.tuning.summary import summarize_sweep
from analyzer.tuning.trials import Observer
from analyzer.tuning.turns import Rival, limits_in_turns
from perf.meter import Load
from perf.slo import Objective
from tests.support.simulated_server import OBJECTIVES, OWN, SLO_MS, SimulatedServer, model_space, random_costs, search

# Few enough to simulate in a moment, for the tests that are not about finding the best.
FEW = Narrowing(instances=[1, 2], max_batch_sizes=[8, 32], queue_delays_us=[0, 5000])


def linear(**options):
    return SimulatedServer(lambda n: 0, lambda n: 10 + n, **options)


def overlapping(**options):
    return SimulatedServer(lambda n: 12 + n, lambda n: 2 + 0.2 * n, **options)


def setting_of(outcome):
    return outcome.winner.candidate.settings["m"]


def every_setting(server):
    """Sizes that are no faster for each row than the next one are never worth preferring."""
    peaks = tuple(n for n in range(2, 64) if server.device(n) / n < server.device(n + 1) / (n + 1))[:3]
    sizes = {2, 4, 6, 8, 12, 16, 24, 32, 48, 64, *peaks}
    for instances, size, delay in itertools.product((1, 2, 3), sizes, (0, 5000, 20_000, 40_000)):
        for preferred in {(), (size // 2,), tuple(each for each in peaks if each <= size)}:
            yield Setting(instances, None, size, True, delay, preferred)


def seeded(seed):
    marks = [pytest.mark.integration] if seed >= 5 else []
    if seed == 35:
        reason = "A config 7% stronger has a p95 of 97% of the SLO at its own headline rate, within LATENCY_MARGIN."
        marks.append(pytest.mark.xfail(reason=reason, strict=True))
    return pytest.param(seed, marks=marks)


@pytest.mark.parametrize("seed", [seeded(seed) for seed in range(40)])
def test_the_winner_is_within_5_percent_of_the_best_and_its_rate_holds(seed):
    server = SimulatedServer(*random_costs(seed), fixed_shapes=seed % 2 == 1)
    outcome = search(server)
    assert server.now < 120
    assert outcome.winner.confirmed
    limit = server.limit(setting_of(outcome))
    assert 0.85 * limit < outcome.winner.run.rate < limit
    assert [str(each) for each in every_setting(server) if server.holds_up_to(each, limit / 0.95)] == []


def test_a_delay_that_fills_fast_sizes_leaves_room_at_every_lower_rate():
    server = SimulatedServer(lambda n: 1.5, lambda n: 14 + 0.3 * n if n in (8, 16) else 28 + 1.6 * n)
    outcome = search(server, space=model_space(Narrowing(instances=[2], max_batch_sizes=[16])))
    assert outcome.winner.run.rate > 700
    assert max(server.p95(setting_of(outcome), rate, 2000) for rate in range(40, 700, 40)) < 0.9 * SLO_MS


def test_the_sweep_has_one_rate_and_varies_every_setting():
    outcome = search(linear())
    sweep = summarize_sweep(outcome)
    settings = [point.settings["m"] for point in sweep.points]
    assert len(settings) >= 12
    assert all(len({getattr(each, axis) for each in settings}) > 1 for axis in ("delay_us", "preferred", "instances"))
    runs = [run for trial in outcome.search.trials for run in outcome.sweep.runs_of(trial.candidate)]
    assert len({(run.seed, run.scheduled_s, run.offered_rps) for run in runs if not run.overloaded}) == 1
    assert [point.overloaded for point in sweep.points if point.settings["m"] == OWN] == [True]
    winner = setting_of(outcome)
    assert (winner.instances, winner.delay_us, winner.preferred) == (1, 0, ()), "None gains, so the simplest wins."


def test_a_rate_alone_measures_the_whole_grid_and_the_lowest_p95_wins():
    grid = Narrowing([1, 2], (), [16], [0, 5000, 60_000], [(), (4,)])
    outcome = search(overlapping(), [], rate=150, space=model_space(grid), only_given=True)
    sweep = summarize_sweep(outcome)
    assert (sweep.rate, len(sweep.points), len(sweep.baselines)) == (150, 12, 1)
    best = next(point for point in sweep.points if point.settings["m"] == setting_of(outcome))
    assert best.p95_ms <= 1.03 * min(point.p95_ms for point in sweep.points)
    assert not any(point.tied for point in sweep.points if point.p95_ms > 1.5 * best.p95_ms)


def test_a_point_that_a_stall_spoiled_is_measured_again():
    server, grid, measured = linear(), Narrowing([1], (), [16], [0, 5000, 20_000], [(), (4,)]), []

    def on_status(status):
        measured.extend([status] if status.startswith("Measuring") else [])
        server.slowness = lambda now: 2 if len(measured) == 3 else 1

    options = {"rate": 150, "space": model_space(grid), "only_given": True}
    spoiled = summarize_sweep(search(server, [], observer=Observer(on_status), **options))
    steady = summarize_sweep(search(linear(), [], **options))
    assert measured.count(measured[2]) == 2
    assert [point.p95_ms for point in spoiled.points] == pytest.approx([point.p95_ms for point in steady.points])


def test_the_winner_is_among_the_values_given_even_where_the_users_own_is_better():
    space = model_space(replace(FEW, max_batch_sizes=[2, 4]), own=replace(OWN, batching=True))
    assert setting_of(search(linear(), space=space)).max_batch_size == 4


@pytest.mark.parametrize(("rate", "instances"), [(200, 1), (800, 2)])
def test_with_a_rate_the_cheapest_config_that_carries_it_wins(rate, instances):
    outcome = search(overlapping(), rate=rate, space=model_space(FEW))
    assert (setting_of(outcome).instances, outcome.winner.confirmed) == (instances, True)
    assert outcome.winner.run.rate >= rate


def test_without_an_slo_the_highest_throughput_wins():
    outcome = search(SimulatedServer(lambda n: 0, lambda n: 10 + n if n <= 21 else 60 + 2 * n), [])
    assert setting_of(outcome).max_batch_size == 21
    assert outcome.winner.run.rate == pytest.approx(21 / 0.031, rel=0.03)


@pytest.mark.parametrize(
    ("fault", "cap"),
    [({"memory_mib": lambda each: 600 * each.instances}, 1000), ({"refuses": lambda each: each.instances > 1}, None)],
)
def test_a_config_that_does_not_fit_cannot_win(fault, cap):
    outcome = search(overlapping(**fault), cap=cap, space=model_space(FEW))
    assert (setting_of(outcome).instances, outcome.winner.confirmed) == (1, True)


def test_a_memory_cap_that_could_not_be_measured_is_not_passed():
    assert search(linear(), cap=1000, space=model_space(FEW)).winner is None


def test_an_slo_under_the_cost_of_one_request_has_no_winner():
    assert search(linear(), [Objective("m", "p95", 8)], space=model_space(FEW)).winner is None


def test_measurement_corrects_a_table_that_misses_a_cost():
    server = linear(request_ms=1.0)
    outcome = search(server, space=model_space(FEW))
    assert 0.85 < outcome.winner.run.rate / server.limit(setting_of(outcome)) < 1


@pytest.mark.parametrize("period", [20, 50])
def test_the_headroom_widens_until_the_rate_holds_in_slow_spells(period):
    server = linear(slowness=lambda now: 1.25 if now % period > 0.65 * period else 1.0)
    outcome = search(server, space=model_space(FEW))
    assert outcome.winner.confirmed
    assert outcome.winner.confirmation.headroom > 0.1
    assert linear(slowness=lambda now: 1.25).p95(setting_of(outcome), outcome.winner.run.rate) <= SLO_MS


def test_the_headroom_is_the_users_on_a_steady_server():
    server = linear()
    outcome = search(server, space=model_space(FEW), headroom=0.3)
    assert outcome.winner.run.rate / server.limit(setting_of(outcome)) == pytest.approx(0.7, abs=0.04)


def test_a_machine_that_slows_after_the_sweep_gets_a_lower_confirmed_rate():
    server = linear()

    def on_status(status):
        if status.startswith("Confirming"):
            server.slowness = lambda now: 1.4

    outcome = search(server, space=model_space(FEW), observer=Observer(on_status))
    assert outcome.winner.confirmed
    assert len(outcome.winner.confirmation.runs) > 1
    assert server.holds_up_to(setting_of(outcome), outcome.winner.run.rate)


def test_a_run_that_holds_corrects_a_table_that_was_timed_in_a_slow_spell():
    outcome = search(linear(), space=model_space(FEW))
    candidate, estimator = outcome.winner.candidate, outcome.search.estimator
    limit = estimator.limit(candidate)
    simulator = estimator.simulator
    tables = [replace(each, batch_ms={rows: 2 * ms for rows, ms in each.batch_ms.items()}) for each in simulator.tables]
    slow = Simulator(simulator.question, simulator.traffic, tables, simulator.overhead_ms)
    assert slow.limit(candidate) < 0.5 * limit
    assert Estimator(estimator.trials, estimator.scale, slow).limit(candidate) == pytest.approx(limit, rel=0.1)


@pytest.mark.parametrize("objectives", [OBJECTIVES, []])
def test_turns_give_the_ratio_of_limits_that_a_slow_spell_hid(objectives):
    servers = linear(), SimulatedServer(lambda n: 0, lambda n: 5 + n / 2, slowness=lambda now: 1.6)
    outcomes = [search(each, objectives, space=model_space(FEW)) for each in servers]
    rivals = [Rival(each.search, each.winner.candidate, server) for each, server in zip(outcomes, servers, strict=True)]
    servers[1].slowness = lambda now: 1.0
    true = servers[1].limit(setting_of(outcomes[1])) / servers[0].limit(setting_of(outcomes[0])) if objectives else 2
    assert outcomes[1].winner.run.rate / outcomes[0].winner.run.rate < 0.7 * true
    [ratio] = limits_in_turns(rivals, lambda: 100)
    assert ratio.value == pytest.approx(true, rel=0.05)
    assert ratio.interval[0] < true < ratio.interval[1]
    ends = sum(each.now for each in servers) + 17
    assert limits_in_turns(rivals, lambda: ends - sum(each.now for each in servers)) is None
    assert sum(each.now for each in servers) < ends + 0.5


def test_a_config_that_only_missed_does_not_beat_one_that_held():
    """The user's config leaves the threads open, so no cost table covers it. A brief run at 90/s only just misses."""
    server = SimulatedServer(lambda n: 0, lambda n: 12 * n)
    outcome = search(server, space=ModelSpace(OWN, [(1, 1)], Narrowing(), 1, 8), seconds=40)
    context, own = outcome.search, outcome.search.space.own
    server.serve(own)
    runs = (server.measure(Load(1.0, rate=90, seed=seed)) for seed in itertools.count())
    context.trials.get(own).runs[:] = [next(run for run in runs if SLO_MS < run.latency_ms["p95"] < 1.2 * SLO_MS)]
    assert context.estimator.limit(own) > context.estimator.limit(outcome.winner.candidate)
    assert outcome.sweep.ranked()[0] != own


def test_where_the_leader_never_holds_a_config_that_did_is_confirmed():
    outcome = search(server := overlapping(), space=model_space(FEW))
    context, held = outcome.search, outcome.winner.candidate
    never = next(each.candidate for each in context.trials if each.runs and not context.has_held(each.candidate))
    server.slowness = lambda now: 20 if server.setting == never.settings["m"] else 1
    winner = confirm_winner(context, SimpleNamespace(ranked=lambda: [never, held]))
    assert (winner.candidate, winner.confirmed) == (held, True)


def test_a_short_budget_is_kept_and_still_confirms():
    server = linear()
    assert search(server, seconds=30).winner.confirmed
    assert server.now < 30


def test_an_interrupted_search_goes_on_where_it_stopped():
    storage, statuses = optuna.storages.InMemoryStorage(), []

    def interrupt(status):
        statuses.append(status)
        if sum(each.startswith("Measuring") for each in statuses) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(linear(), space=model_space(FEW), storage=storage, observer=Observer(interrupt))
    later = []
    outcome = search(linear(), space=model_space(FEW), storage=storage, observer=Observer(later.append))
    assert outcome.winner.confirmed
    assert outcome.resumed_trials >= 2
    assert later[1] == statuses[-1]

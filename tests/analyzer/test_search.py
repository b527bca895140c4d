"""The parts of a search that need no server."""

from dataclasses import replace

import numpy as np
import pytest

from analyzer.question import Question
from analyzer.reports.charts import Point, pareto_front
from analyzer.result import Origin, Trial
from analyzer.tuning.choice import contenders, preference
from analyzer.tuning.profile import CostCurve
from analyzer.tuning.routes import longest_path, route_of
from analyzer.tuning.setting import Setting, Tunable, unbatched
from analyzer.tuning.simulator import run_station
from analyzer.tuning.space import Narrowing, build_space
from analyzer.subject import open_subject
from benchmarks.workloads import write_workload
from embedded_server.scheduling.settings import BatchSettings
from perf.arrivals import poisson
from repotool.repository import with_instance_groups
from repotool.validate import load_model
from tests.support.sleepy_models import write_chain, write_sleepy


def tunable_of(folder):
    model = load_model(folder)
    return Tunable(model, model.written, with_instance_groups(model.config, []))


@pytest.fixture
def tiny(tmp_path):
    return tunable_of(write_workload(tmp_path, "tiny"))


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_an_unbatched_station_agrees_with_the_pollaczek_khinchine_formula(load):
    arrivals = poisson(load, 40_000 / load, seed=0)
    latencies = np.array(run_station(arrivals.tolist(), [0], 1, BatchSettings(), lambda rows, now: 1.0)) - arrivals
    assert latencies.mean() == pytest.approx(1 + load / (2 * (1 - load)), rel=0.03)


def test_a_station_waits_out_its_delay_and_keeps_shapes_apart():
    settings = BatchSettings(max_rows=8, delay=5.0)
    assert run_station([0, 1], [0], 1, settings, lambda rows, now: rows) == [7, 7]
    assert run_station([0, 1], [0, 1], 1, settings, lambda rows, now: rows) == [2, 7]


def test_costs_are_interpolated_and_extended():
    curve = CostCurve([1, 4, 8], [5, 8, 10])
    assert curve.seconds([1, 2, 8, 16]) * 1e3 == pytest.approx([5, 6, 10, 14])
    assert CostCurve([1], [5]).seconds([4]) * 1e3 == pytest.approx([20])


def test_the_space_fills_the_cores_first_and_keeps_room_for_a_request(tiny):
    space = build_space(tiny, Narrowing(), cores=4, least_batch=8, slo_ms=50)
    assert space.placements[:3] == [(1, 4), (2, 2), (4, 1)]
    assert {each.max_batch_size for each in space.batchings} == {8, 16, 32, 64, 128}
    assert {each.delay_us for each in space.batchings} == {0, 500, 2000, 5000, 10_000}
    assert all(size <= each.max_batch_size for each in space.batchings for size in each.preferred)


def test_a_setting_changes_only_what_differs(tiny):
    assert tiny.config(tiny.own) == tiny.base
    config = tiny.config(Setting(2, 3, 16, True, 500, (4, 8)))
    assert replace(tiny, base=config, served=config).own == Setting(2, 3, 16, True, 500, (4, 8))
    assert not tiny.config(unbatched(tiny.own)).HasField("dynamic_batching")


def test_a_sequence_model_keeps_its_own_batcher(tmp_path):
    tunable = tunable_of(write_sleepy(tmp_path, config="sequence_batching { oldest { max_candidate_sequences: 8 } }"))
    space = build_space(tunable, Narrowing(max_batch_sizes=[4]), cores=2, least_batch=1, slo_ms=50)
    assert [str(each) for each in space.batchings] == ["1 instance, max batch 8"]
    assert space.allows(tunable.own)
    config = tunable.config(replace(tunable.own, instances=2))
    assert (config.WhichOneof("scheduling_choice"), config.instance_group[0].count) == ("sequence_batching", 2)


def test_batching_stays_off_where_triton_would_complete_the_config(tmp_path):
    folder = write_workload(tmp_path, "tiny")
    (folder / "config.pbtxt").unlink()
    tunable = tunable_of(folder)
    completed = load_model(folder, override=tunable.config(unbatched(tunable.own)))
    assert (completed.errors, list(completed.config.dynamic_batching.preferred_batch_size)) == ([], [1])


@pytest.mark.parametrize(
    ("rate", "scores", "winner"),
    [(None, [98, 99, 100], 0), (None, [80, 99, 100], 1), (60, [80, 99, 200], 0), (150, [80, 99, 200], 2)],
)
def test_the_simplest_of_the_tied_or_the_cheapest_that_carries_the_rate_wins(tiny, rate, scores, winner):
    settings = [tiny.own, replace(tiny.own, delay_us=500), replace(tiny.own, instances=2)]
    trials = [
        Trial(number, Origin.GRID, {"tiny": setting}, [], interpolated_rate_rps=score, max_rate_rps=score)
        for number, (setting, score) in enumerate(zip(settings, scores, strict=True))
    ]
    assert preference(trials, Question({"tiny": 1}, [], rate), {"tiny": tiny})[0].number == winner


def noisy_trials(tiny, error, *figures):
    """Each of `figures` has the changes to the user's setting, the simulated rate and the measured one."""
    trial = Trial(0, Origin.GRID, {}, [], max_rate_rps=1, interpolation_error=error)
    return [
        replace(
            trial,
            number=number,
            settings={"tiny": replace(tiny.own, **changes)},
            simulated_rate_rps=simulated,
            interpolated_rate_rps=rate,
        )
        for number, (changes, simulated, rate) in enumerate(figures)
    ]


@pytest.mark.parametrize(("error", "lucky_rate", "winner"), [(0.07, 110, 0), (0.01, 110, 1), (0.07, 150, 1)])
def test_a_gain_that_the_simulator_doubts_must_exceed_the_noise(tiny, error, lucky_rate, winner):
    trials = noisy_trials(tiny, error, ({}, 100, 100), ({"delay_us": 500}, 100, lucky_rate))
    assert preference(trials, Question({"tiny": 1}, [], None), {"tiny": tiny})[0].number == winner


@pytest.mark.parametrize(("error", "winner"), [(0.1, 0), (0.02, 1)])
def test_the_users_config_is_kept_unless_the_gain_exceeds_the_noise(tiny, error, winner):
    own, other = noisy_trials(tiny, error, ({}, 100, 100), ({"instances": 2}, 110, 110))
    trials = [replace(own, origin=Origin.OWN), other]
    assert preference(trials, Question({"tiny": 1}, [], None), {"tiny": tiny})[0].number == winner


def test_the_runoff_is_between_placements_that_noise_could_reorder(tiny):
    figures = [({}, 100, 100), ({"delay_us": 500}, 100, 99), ({"instances": 2}, 70, 92), ({"instances": 3}, 99, 70)]
    ranked = preference(noisy_trials(tiny, 0.05, *figures), Question({"tiny": 1}, [], None), {"tiny": tiny})
    assert [trial.number for trial in contenders(ranked)] == [0, 2]


@pytest.mark.parametrize(("simulated", "runs", "numbers"), [(98, 2, [0, 1]), (98, 4, [0]), (60, 2, [0])])
def test_a_placement_that_fell_far_short_of_its_promise_gets_one_more_turn(tiny, simulated, runs, numbers):
    winner, other = noisy_trials(tiny, 0.03, ({}, 100, 100), ({"instances": 2}, simulated, 55))
    assert [trial.number for trial in contenders([winner, replace(other, runs=[None] * runs)])] == numbers


def test_a_route_flattens_nested_ensembles(tmp_path):
    for name in "abc":
        write_sleepy(tmp_path, name)
    write_chain(tmp_path, "inner", "a", "b")
    write_chain(tmp_path, "outer", "inner", "c")
    subject = open_subject(tmp_path, ["outer"], tmp_path)
    route = route_of(subject.entries[0], {model.name: model for model in subject.models})
    assert [stop.model for stop in route] == ["a", "b", "c"]
    assert longest_path(route, {"a": 1, "b": 2, "c": 4}) == 7
    assert [model.name for model in subject.models][:2] == ["outer", "inner"]


def test_the_models_that_bls_code_names_are_tuned_with_it(tmp_path):
    write_sleepy(tmp_path, "caller", on_load='self.call = lambda: pb.InferenceRequest("callee", [], [])')
    write_sleepy(tmp_path, "callee")
    write_sleepy(tmp_path, "bystander")
    assert [model.name for model in open_subject(tmp_path / "caller", [], tmp_path).models] == ["caller", "callee"]


def test_the_pareto_front_drops_points_that_are_beaten_on_both_axes():
    points = [Point(x, y, "") for x, y in [(1, 5), (2, 4), (3, 9), (4, 8)]]
    assert [(point.x, point.y) for point in pareto_front(points)] == [(2, 4), (4, 8)]

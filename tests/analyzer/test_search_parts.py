"""The parts of a search that need no server."""

import math
from dataclasses import replace

import numpy as np
import pytest

from analyzer.candidate import Candidate, Setting
from analyzer.question import Question
from analyzer.subject import open_subject
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.context import SearchOptions
from analyzer.tuning.cost_table import CostTable, time_overlap, time_sizes, with_lengths
from analyzer.tuning.digest import fingerprint
from analyzer.tuning.model_space import model_space
from analyzer.tuning.ranking import rank
from analyzer.tuning.routes import Visit, longest_path, route_of
from analyzer.tuning.simulator import Simulator, Station, Traffic
from analyzer.tuning.space import Narrowing
from analyzer.tuning.tunable import Tunable
from benchmarks.workloads import write_workload
from embedded_server.scheduling.settings import BatchSettings
from perf.arrivals import poisson
from perf.slo import Objective
from repotool.repository import with_instance_groups
from repotool.validate import load_model
from tests.support.simulated_server import SimulatedServer
from tests.support.sleepy_models import write_chain, write_sleepy


def tunable_of(folder):
    model = load_model(folder)
    return Tunable(model, with_instance_groups(model.config, []))


@pytest.fixture
def tiny(tmp_path):
    return tunable_of(write_workload(tmp_path, "tiny"))


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_an_unbatched_station_agrees_with_the_pollaczek_khinchine_formula(load):
    arrivals = poisson(load, 40_000 / load, seed=0)
    finished, _ = Station(BatchSettings(), [0, 1], [0, 0]).run(arrivals.tolist(), [0], 1)
    assert np.mean(finished - arrivals) == pytest.approx(1 + load / (2 * (1 - load)), rel=0.03)


def test_a_station_waits_out_its_delay_and_keeps_shapes_apart():
    station = Station(BatchSettings(max_rows=8, delay=5.0), range(9), [0] * 9)
    assert station.run([0, 1], [0], 1)[0] == [7, 7]
    assert station.run([0, 1], [0, 1], 1)[0] == [2, 7]


def test_instances_overlap_only_the_part_that_does_not_take_turns():
    assert Station(BatchSettings(instances=2), [0, 3], [0, 2]).run([0, 0], [0], 1)[0] == [5, 7]


def table_of(server, most_rows=128):
    return CostTable("m", None, time_sizes(server.time_batches, 1, most_rows, math.inf, lambda: 1e6)["m"])


@pytest.mark.parametrize(
    ("cost", "fast"),
    [
        (lambda n: 10 + n, []),
        (lambda n: 10 if n in (7, 19) else 30 + n, [7, 19]),
        (lambda n: 10 + n if n <= 45 else 100 + 3 * n, [45]),
    ],
)
def test_the_cost_table_finds_fast_sizes_and_cliffs_wherever_they_are(cost, fast):
    table = table_of(SimulatedServer(lambda n: 0, cost))
    assert table.fast_sizes == fast
    assert table.costs(128)[1:] == pytest.approx([cost(n) for n in range(1, 129)])


def test_a_rate_at_which_a_stall_locks_the_batcher_into_slow_sizes_is_above_the_limit():
    table = table_of(SimulatedServer(lambda n: 0, lambda n: 14 + 0.3 * n if n in (8, 16) else 28 + 1.6 * n), 32)
    traffic = Traffic({"m": [Visit("m")]}, {"m": [0]}, 1, {"m": 1}, fixed_shapes={"m"})
    simulator = Simulator(Question({"m": 1.0}, [Objective("m", "p95", 100)]), traffic, [table], 1.0)
    candidate = Candidate({"m": Setting(2, None, 32, True, 40_000, (8, 16))})
    assert simulator.strain(candidate, 780) < 1, "Without a stall it holds."
    assert simulator.limit(candidate) < 700


def test_a_slow_spell_does_not_put_a_false_cliff_in_the_table():
    table = table_of(SimulatedServer(lambda n: 0, lambda n: 10 + n, lambda now: 2 if 0.5 < now < 1.5 else 1), 32)
    assert table.costs(32)[1:] == pytest.approx([10 + n for n in range(1, 33)])


@pytest.mark.parametrize(("host", "device"), [(0, 20), (10, 10), (15, 5)])
def test_the_cost_table_tells_what_overlaps_from_what_takes_turns(host, device):
    server = SimulatedServer(lambda n: host, lambda n: device)
    table = table_of(server, 4)
    time_overlap(server.time_batches, [table], 2, math.inf)
    assert table.overlaps(2, 4)[1:] == pytest.approx([host] * 4, abs=0.2)


def test_the_space_fills_the_cores_first_and_keeps_room_for_a_request(tiny):
    space = model_space(tiny, Narrowing(), cores=4, least_batch=8)
    batchings = space.batchings(latency_ms=50)
    assert space.placements[:3] == [(1, 4), (2, 2), (4, 1)]
    assert {each.max_batch_size for each in batchings} == {8, 16, 32, 64, 128}
    assert {each.delay_us for each in batchings} == {0, 500, 2000, 5000, 10_000}
    assert all(size <= each.max_batch_size for each in batchings for size in each.preferred)


def test_a_setting_changes_only_what_differs(tiny):
    assert tiny.config(tiny.own) == tiny.model.written
    config = tiny.config(Setting(2, 3, 16, True, 500, (4, 8)))
    assert Tunable(load_model(tiny.model.folder, override=config), config).own == Setting(2, 3, 16, True, 500, (4, 8))
    assert not tiny.config(tiny.own.unbatched()).HasField("dynamic_batching")


def test_a_sequence_model_keeps_its_own_batcher(tmp_path):
    tunable = tunable_of(write_sleepy(tmp_path, config="sequence_batching { oldest { max_candidate_sequences: 8 } }"))
    space = model_space(tunable, Narrowing(max_batch_sizes=[4]), cores=2, least_batch=1)
    assert [str(each) for each in space.batchings(50)] == ["1 instance, max batch 8"]
    assert space.allows(tunable.own)
    config = tunable.config(replace(tunable.own, instances=2))
    assert (config.WhichOneof("scheduling_choice"), config.instance_group[0].count) == ("sequence_batching", 2)


def test_batching_stays_off_where_triton_would_complete_the_config(tmp_path):
    folder = write_workload(tmp_path, "tiny")
    (folder / "config.pbtxt").unlink()
    tunable = tunable_of(folder)
    completed = load_model(folder, override=tunable.config(tunable.own.unbatched()))
    assert (completed.errors, list(completed.config.dynamic_batching.preferred_batch_size)) == ([], [1])


@pytest.mark.parametrize(
    ("enough", "scores", "winner"),
    [(None, [98, 99, 100], 0), (None, [80, 99, 100], 1), (60, [80, 99, 200], 0), (150, [80, 99, 200], 2)],
)
def test_the_simplest_of_the_tied_or_the_cheapest_that_carries_the_rate_wins(tiny, enough, scores, winner):
    settings = [tiny.own, replace(tiny.own, delay_us=500), replace(tiny.own, instances=2)]
    candidates = [Candidate({"tiny": each}) for each in settings]
    space = BatchingSpace({"tiny": model_space(tiny, Narrowing(), cores=2, least_batch=1)})
    assert rank(candidates, dict(zip(candidates, scores, strict=True)).get, space, enough)[0] == candidates[winner]


def test_a_change_behind_a_linked_version_folder_starts_a_new_study(tmp_path):
    folder = write_sleepy(tmp_path / "models")
    (folder / "1").symlink_to((folder / "1").rename(tmp_path / "elsewhere"))
    before = fingerprint([folder], None, None, None, None, SearchOptions())
    (tmp_path / "elsewhere" / "model.py").write_text("changed")
    assert fingerprint([folder], None, None, None, None, SearchOptions()) != before


def test_a_route_flattens_nested_ensembles(tmp_path):
    for name in "abc":
        write_sleepy(tmp_path, name)
    write_chain(tmp_path, "inner", "a", "b")
    write_chain(tmp_path, "outer", "inner", "c")
    subject = open_subject(tmp_path, ["outer"], tmp_path)
    route = route_of(subject.entries[0], {model.name: model for model in subject.models})
    assert [visit.model for visit in route] == ["a", "b", "c"]
    assert longest_path(route, {"a": 1, "b": 2, "c": 4}) == 7
    assert [model.name for model in subject.models][:2] == ["outer", "inner"]


def test_the_models_that_bls_code_names_are_tuned_with_it(tmp_path):
    write_sleepy(tmp_path, "caller", on_load='self.call = lambda: pb.InferenceRequest("callee", [], [])')
    write_sleepy(tmp_path, "callee")
    write_sleepy(tmp_path, "bystander")
    assert [model.name for model in open_subject(tmp_path / "caller", [], tmp_path).models] == ["caller", "callee"]


@pytest.mark.parametrize("padding", [0, 1])
def test_a_table_learns_what_length_and_padding_cost(padding):
    def time_mix(quantiles):
        lengths = [0.5 if each < 0.5 else 3.0 for each in quantiles]
        return {"m": {len(lengths): 1 + 4 * (len(lengths) * max(lengths) if padding else sum(lengths))}}

    [table] = with_lengths(time_mix, [CostTable("m", None, {1: 5.0, 4: 17.0})], {"m": (0.5, 3.0)}, 4, 1)
    assert (table.length_share, table.padding_share) == (pytest.approx({1: 4 / 5, 4: 16 / 17}), pytest.approx(padding))
    traffic = Traffic({"m": [Visit("m")]}, {"m": [0]}, 1, {"m": 1}, {"m"}, {"m": [0.5, 3.0, 1.0, 0.5]})
    simulator = Simulator(Question({"m": 1.0}, []), traffic, [table], 0.0)
    candidate, batch_ms = Candidate({"m": Setting(1, None, 4, True, delay_us=1000)}), 1 + 4 * (12 if padding else 5)
    assert simulator.replay(candidate, np.zeros(4), 0.0)[0] == pytest.approx(batch_ms)
    assert simulator.capacity(candidate) == pytest.approx(4e3 / batch_ms)

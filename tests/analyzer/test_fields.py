"""Sweeping any field of a config."""

import pytest

from analyzer.fields import parse_sweep, read_choices, with_fields
from repotool.config import parse_config
from repotool.errors import RepotoolError
from tests.support.sleepy_models import write_sleepy

OWN = (
    'max_batch_size: 8 dynamic_batching { preserve_ordering: true } parameters { key: "a" value { string_value: "1" } }'
)


@pytest.mark.parametrize(
    ("flag", "added"),
    [
        ("optimization.cuda.graphs=true,False", ["optimization { cuda { graphs: true } }", ""]),
        ("optimization.graph.level=-1", ["optimization { graph { level: -1 } }"]),
        ("optimization.priority=PRIORITY_MAX", ["optimization { priority: PRIORITY_MAX }"]),
        (
            "parameters.session.arena=010,no,'x,y'",
            [f'parameters {{ key: "session.arena" value {{ string_value: "{x}" }} }}' for x in ("010", "no", "x,y")],
        ),
        (
            "optimization.execution_accelerators.gpu_execution_accelerator=[],[{name: trt, parameters: {bits: 16}}]",
            [
                "",
                "optimization { execution_accelerators { gpu_execution_accelerator "
                '{ name: "trt" parameters { key: "bits" value: "16" } } } }',
            ],
        ),
    ],
)
def test_each_value_changes_its_field_and_no_other(flag, added):
    configs = [with_fields(parse_config(OWN), fields) for fields in parse_sweep(flag)]
    assert configs == [parse_config(f"{OWN} {each}") for each in added]


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("optimization.cuda.graph=true", "'graph', which is no field"),
        ("optimization.cuda.graphs=maybe", "wrong value"),
        ("optimization.priority=HIGH", "wrong value"),
        ("max_batch_size=4.5", "wrong value"),
        ("optimization.cuda=true", "where a block belongs"),
        ("instance_group.count=1,2", "only whole values"),
        ("max_batch_size", "not understood"),
        ("max_batch_size=[1", "not understood"),
    ],
)
def test_a_wrong_sweep_is_refused(flag, said):
    with pytest.raises(RepotoolError, match=said):
        parse_sweep(flag)


def test_a_list_is_one_value_for_a_repeated_field_and_choices_for_any_other():
    def count(block):
        return len(read_choices(block, "file"))

    assert count({"dynamic_batching": {"preferred_batch_size": [2, 4]}}) == 1
    assert count({"dynamic_batching": {"preferred_batch_size": [[2, 4], [8]]}, "max_batch_size": [8, 16, 32]}) == 6
    assert count({"instance_group": [{"kind": "KIND_CPU", "count": [1, 2]}, {"count": [1, 2, 3]}]}) == 6
    assert count({"instance_group": [[{"count": [1, 2]}], [{"count": 3}]]}) == 3


def test_the_value_that_measures_best_is_applied_and_an_idle_field_is_named(analyze, tmp_path):
    on_load = 'self.ms = int(config["parameters"]["pause"]["string_value"])'
    config = 'instance_group [ { kind: KIND_CPU } ]\nparameters { key: "pause" value { string_value: "12" } }\n'
    model = write_sleepy(tmp_path / "models", batch_ms="self.ms", config=config, on_load=on_load)
    flags = ["--sweep", "parameters.pause=12,2", "--sweep", "optimization.cuda.graphs=true", "--rate", "60"]
    result = analyze(model, tmp_path / "out", *flags, "--apply").result
    swept = [dict(point["settings"]["sleepy"]["fields"]) for point in result["sweep"]["points"]]
    assert sorted(each["parameters.pause"] for each in swept) == ["12", "2"]
    written = parse_config((model / "config.pbtxt").read_text())
    assert written.parameters["pause"].string_value == "2"
    assert not written.HasField("dynamic_batching")
    assert "optimization.cuda.graphs may have no effect on sleepy: the model is not on a GPU." in result["findings"]

import pytest
from hypothesis import given, settings

from repotool.config import copy_config, normalized, override_json, parse_config, rewrite_config
from repotool.errors import RepotoolError
from repotool.repository import with_instance_groups
from tests.config.strategies import any_config, joined, randoms, scramble, tokens_of

TEXT = """# Ours.
backend: "onnxruntime"
max_batch_size: 8  # Measured.
input [
  { name: "x" dims: [1, 2] },  # The first.
  { name: "z" dims: [3] }
]
dynamic_batching {
    # Keep it short.
    max_queue_delay_microseconds: 100
    preferred_batch_size: [4, 8]
}
"""


def changed(text, change):
    config = parse_config(text)
    change(config)
    return rewrite_config(text, config)


@settings(max_examples=400)
@given(randoms)
def test_any_text_becomes_any_config(chance):
    config = any_config(chance)
    text = joined(tokens_of(config, chance), chance)
    wanted = scramble(copy_config(config), chance, 0.5)
    assert rewrite_config(text, config) == text
    assert parse_config(rewrite_config(text, wanted)) == wanted


@pytest.mark.parametrize(
    ("change", "old", "new"),
    [
        (lambda c: setattr(c, "max_batch_size", 32), "size: 8 ", "size: 32 "),
        (lambda c: setattr(c, "max_batch_size", 0), "size: 8 ", "size: 0 "),
        (lambda c: c.input[0].dims.pop(0), "[1, 2]", "[2]"),
        (lambda c: c.input[1].dims.append(4), "[3]", "[3, 4]"),
        (lambda c: c.input[1].reshape.SetInParent(), "[3] }", "[3] reshape { shape: [ ] } }"),
        (lambda c: c.input.pop(), ',  # The first.\n  { name: "z" dims: [3] }', "  # The first."),
        (lambda c: c.dynamic_batching.ClearField("preferred_batch_size"), "    preferred_batch_size: [4, 8]\n", ""),
        (lambda c: setattr(c.dynamic_batching, "priority_levels", 2), "8]\n", "8]\n    priority_levels: 2\n"),
        (lambda c: c.instance_group.add(count=2), "8]\n}\n", "8]\n}\n\ninstance_group [\n  {\n    count: 2\n  }\n]\n"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_edit_touches_nothing_else(change, old, new, newline):
    assert changed(TEXT.replace("\n", newline), change) == TEXT.replace(old, new).replace("\n", newline)


def test_text_that_does_not_parse_is_not_edited():
    with pytest.raises(RepotoolError, match=r"config\.pbtxt:1:7"):
        rewrite_config("input {", parse_config(""))


def test_tritons_defaults():
    config = normalized(parse_config('name: "m" backend: "onnxruntime" max_batch_size: 8 dynamic_batching { }'))
    assert config.dynamic_batching.preferred_batch_size == [8]
    assert config.version_policy.latest.num_versions == 1
    on_cpu, on_gpus = (with_instance_groups(config, gpus).instance_group[0] for gpus in ([], [0, 1]))
    assert (on_cpu.name, on_cpu.kind, on_cpu.count) == ("m", on_cpu.KIND_CPU, 2)
    assert (on_gpus.kind, on_gpus.count, on_gpus.gpus) == (on_cpu.KIND_GPU, 1, [0, 1])


def test_an_override_names_no_field_that_the_config_leaves_out():
    config = parse_config('ensemble_scheduling { step { model_name: "a" } } output { name: "y" reshape { } }')
    wanted = {"ensemble_scheduling": {"step": [{"model_name": "a"}]}, "output": [{"name": "y", "reshape": {}}]}
    assert override_json(config) == wanted

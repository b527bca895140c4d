"""Seeded repositories of Python models and ensembles, each sound at first and then changed at random.

The changes know the schema and not the rules, so they find what the rules' author didn't think of.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from repotool.config import ModelConfig, parse_config, render_config
from repotool.config.schema import Field, Message, is_map, is_repeated, is_set

SCRIPT = """import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.streams = json.loads(args["model_config"]).get("model_transaction_policy", {}).get("decoupled")

    def execute(self, requests):
        if not self.streams:
            return [pb_utils.InferenceResponse([]) for _ in requests]
        for request in requests:
            request.get_response_sender().send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_TENSORS = """backend: "python" max_batch_size: 4 instance_group { kind: KIND_CPU }
input { name: "x" data_type: TYPE_FP32 dims: [ 4 ] }
input { name: "z" data_type: TYPE_FP32 dims: [ -1 ] optional: true }
output { name: "y" data_type: TYPE_FP32 dims: [ 4 ] } output { name: "w" data_type: TYPE_FP32 dims: [ -1 ] }
"""
_FEATURES = (
    "",
    'input { name: "image" data_type: TYPE_UINT8 format: FORMAT_NHWC dims: [ -1, 2, 3 ] reshape { shape: [ -1, 6 ] } }'
    'output { name: "class" data_type: TYPE_FP32 dims: [ 1 ] reshape { } label_filename: "labels.txt" }',
    "dynamic_batching { preferred_batch_size: [ 2, 4 ] priority_levels: 2 default_priority_level: 1"
    " priority_queue_policy { key: 1 value { timeout_action: DELAY default_timeout_microseconds: 5 } } }",
    "dynamic_batching { preserve_ordering: true default_queue_policy { default_timeout_microseconds: 9 } }"
    "response_cache { enable: true } version_policy { specific { versions: [ 1 ] } }",
    'batch_input { kind: BATCH_ELEMENT_COUNT target_name: "n" data_type: TYPE_INT32 source_input: "x" }'
    'batch_output { target_name: "y" source_input: "x" }',
    "sequence_batching { oldest { max_candidate_sequences: 2 preferred_batch_size: [ 2 ] }"
    ' control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [ 0, 1 ] } }'
    ' control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } } }',
    'sequence_batching { direct { } state { input_name: "a" output_name: "b" data_type: TYPE_FP32 dims: [ -1 ]'
    ' initial_state { name: "zero" data_type: TYPE_FP32 dims: [ 4 ] data_file: "data" } } }',
    'model_warmup { name: "first" batch_size: 1'
    ' inputs { key: "x" value { data_type: TYPE_FP32 dims: [ 4 ] input_data_file: "data" } }'
    ' inputs { key: "z" value { data_type: TYPE_FP32 dims: [ 2 ] zero_data: true } } }',
    'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'
    "model_transaction_policy { decoupled: true } version_policy { latest { num_versions: 2 } }",
)
_AUTO_COMPLETE = """
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(4)
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [4]})
        for tensor in [{"name": "y", "data_type": "TYPE_FP32", "dims": [4]}]:
            config.add_output(tensor)
        config.set_dynamic_batching()
        return config
"""
_ENSEMBLE = """platform: "ensemble" max_batch_size: 4 input { name: "in" data_type: TYPE_FP32 dims: [ 4 ] }
output { name: "out" data_type: TYPE_FP32 dims: [ 4 ] }"""
_WORDS = [
    "",
    "x",
    "y",
    "z",
    "w",
    "in",
    "out",
    "mid",
    "data",
    "labels.txt",
    "../x",
    "python",
    "ensemble",
    "model.py",
    "0",
]
_TEXT_SLIPS = [
    *[(":", ""), (":", " ="), ("{", "<"), ("{", ": {"), ("}", ""), ("}", "},"), ("}", "};"), (" ]", ", ]"), (",", "")],
    *[('"', "'"), ('"', ""), ('"', "\u201c"), (" ", "\u00a0"), (" ", "\t"), ("\n", "\r\n"), ("\n", " # caf\u00e9\n")],
    *[("\n", " // note\n"), ("4", "0x4"), ("4", "04"), ("4", "4.0"), ("4", '"4"'), ("4", "+4"), ("4", "${size}")],
    *[
        ("true", "True"),
        ("true", "TRUE"),
        ("true", "1"),
        ("TYPE_FP32", "11"),
        ("TYPE_FP32", "TYPE_FLOAT"),
        ("-1", "- 1"),
    ],
    *[("dims", "dim"), ('"x"', '"" "x"'), ('"x"', '"\\x78"'), ('"x"', '"\\q"'), ("name", "\ufeffname"), ("[ 4 ]", "4")],
    ("max_batch_size", "max_batch_size: 0 max_batch_size"),
    ("max_batch_size", "max_batch_size: 2 max_batch_size"),
]
_SCRIPT_SLIPS = [
    *[("class TritonPythonModel", "class Model"), ("def execute", "def run"), ("(self, args):", "(self, args)")],
    *[("size(4)", "size(2)"), ("size(4)", "size(8)"), ('"dims": [4]', '"dims": [5]'), ('"dims": [4]', '"shape": [4]')],
    *[("TYPE_FP32", "TYPE_INT8"), ("TYPE_FP32", "FP32"), ("return config", "pass"), ("(config)", "(self, config)")],
]
_LAYOUT_SLIPS = [
    *[("1/", "v1/"), ("1/", "01/"), ("1/", "0/"), ("1/", "7/"), ("1/", "1_old/"), ("1/", ""), ("1/", "1/1/")],
    *[("config.pbtxt", "Config.pbtxt"), ("labels.txt", "1/labels.txt"), ("warmup/", ""), ("initial_state/", "")],
]


@dataclass
class Mutant:
    prefix: str  # Of its models' names, so that one server can load many mutants.
    configs: dict[str, ModelConfig] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)

    def write(self, repository: Path) -> None:
        for name, text in self.files.items():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_bytes(text.encode())


def make_mutant(seed: int) -> Mutant:
    chance, mutant = random.Random(seed), Mutant(f"m{seed}")
    (_add_ensemble if seed % 2 else _add_lone_model)(mutant, chance)
    most_changes = 1 if seed % 2 else 2  # An ensemble breaks so easily that with two, few would load.
    kinds = chance.choices(["field", "text", "script", "layout"], [12, 3, 1, 2], k=chance.choice([1, 1, most_changes]))
    for _ in range(kinds.count("field")):
        name = chance.choice([*mutant.configs, *list(mutant.configs)[-1:] * 2])
        mutant.changes.append(f"{name}: {_change_field(mutant.configs[name], chance, [*_WORDS, *mutant.configs])}")
    mutant.files |= {f"{name}/config.pbtxt": render_config(config) for name, config in mutant.configs.items()}
    for kind in kinds:
        if kind == "layout":
            _change_layout(mutant, chance)
        elif kind != "field":
            _change_text(mutant, chance, *((".pbtxt", _TEXT_SLIPS) if kind == "text" else (".py", _SCRIPT_SLIPS)))
    return mutant


def _add_python_model(mutant: Mutant, name: str, text: str, script: str = SCRIPT) -> None:
    mutant.configs[name] = parse_config(f'name: "{name}" {text}')
    mutant.files[f"{name}/1/model.py"] = script
    needed = {"labels.txt": "labels.txt", "warmup/data": "model_warmup", "initial_state/data": "initial_state"}
    mutant.files |= {f"{name}/{file}": "sixteen bytes!!\n" for file, sign in needed.items() if sign in text}


def _add_lone_model(mutant: Mutant, chance: random.Random) -> None:
    script = SCRIPT + _AUTO_COMPLETE * (chance.random() < 0.15)
    _add_python_model(mutant, f"{mutant.prefix}a", _TENSORS + chance.choice(_FEATURES), script)


def _add_ensemble(mutant: Mutant, chance: random.Random) -> None:
    first, second, inner, outer = (mutant.prefix + letter for letter in "abde")
    if chance.random() < 0.15:
        _add_python_model(mutant, first, 'backend: "python"', SCRIPT + _AUTO_COMPLETE)
    else:
        _add_python_model(mutant, first, _TENSORS)
    wirings = [
        {outer: [(first, "x=in", "y=mid"), (first, "x=mid", "y=out")]},
        {outer: [(second, "x=in", "y=mid w=side"), (second, "x=mid z=side", "y=out")]},
        {outer: [(first, "x=in", "y=mid"), (second, "x=mid z=in", "y=out")]},
        {inner: [(first, "x=in", "y=out")], outer: [(inner, "in=in", "out=mid"), (first, "x=mid", "y=out")]},
        {inner: [(second, "x=in", "y=out")], outer: [(inner, "in=in", "out=mid"), (second, "x=mid z=in", "y=out")]},
    ]
    wiring = chance.choice(wirings)
    used = {step[0] for steps in wiring.values() for step in steps}
    if second in used:
        _add_python_model(
            mutant, second, _TENSORS + "model_transaction_policy { decoupled: true }" * (chance.random() < 0.3)
        )
    if first not in used:
        del mutant.configs[first], mutant.files[f"{first}/1/model.py"]
    for name, steps in wiring.items():
        config = mutant.configs[name] = parse_config(f'name: "{name}" {_ENSEMBLE}')
        mutant.files[f"{name}/1/.gitkeep"] = ""
        for member, *maps in steps:
            reads, writes = (dict(pair.split("=") for pair in each.split()) for each in maps)
            config.ensemble_scheduling.step.add(model_name=member, model_version=-1, input_map=reads, output_map=writes)


def _fields(message: Message) -> Iterator[tuple[Message, Field]]:
    for each in message.DESCRIPTOR.fields:
        yield message, each
        if each.message_type and is_set(message, each):
            value = getattr(message, each.name)
            children = (
                [value[key] for key in sorted(value)] if is_map(each) else value if is_repeated(each) else [value]
            )
            yield from (found for child in children if hasattr(child, "DESCRIPTOR") for found in _fields(child))


def _change_field(config: ModelConfig, chance: random.Random, words: list[str]) -> str:
    fields = list(_fields(config))
    message, chosen = chance.choices(fields, [4 if is_set(*each) else 1 for each in fields])[0]
    value = getattr(message, chosen.name)
    if is_set(message, chosen) and chance.random() < 0.25:
        message.ClearField(chosen.name)
    elif is_map(chosen):
        _change_map(value, chosen, chance, words)
    elif chosen.message_type and is_repeated(chosen):
        if value and chance.random() < 0.6:
            value.append(chance.choice(list(value)))
        else:
            _fill(value.add(), chance, words)
    elif chosen.message_type:
        _fill(value, chance, words)
    elif is_repeated(chosen):
        start = chance.randint(0, len(value))
        value[start : start + chance.randint(0, 1)] = [_any_value(chosen, chance, words)]
    else:
        setattr(message, chosen.name, _any_value(chosen, chance, words))
    return f"{message.DESCRIPTOR.name}.{chosen.name} = {' '.join(str(getattr(message, chosen.name)).split())[:120]}"


def _change_map(entries: Message, chosen: Field, chance: random.Random, words: list[str]) -> None:
    key_field, value_field = chosen.message_type.fields
    key = chance.choice(sorted(entries)) if entries and chance.random() < 0.6 else _any_value(key_field, chance, words)
    if value_field.message_type:
        _fill(entries[key], chance, words)
    elif key in entries and chance.random() < 0.4:
        old = entries.pop(key)
        entries[old] = key
    else:
        entries[key] = _any_value(value_field, chance, words)


def _fill(message: Message, chance: random.Random, words: list[str]) -> None:
    message.SetInParent()
    for each in message.DESCRIPTOR.fields:
        if chance.random() < 0.4 and not is_map(each):
            if each.message_type:
                child = getattr(message, each.name)
                _fill(child.add() if is_repeated(each) else child, chance, words)
            elif is_repeated(each):
                getattr(message, each.name).append(_any_value(each, chance, words))
            else:
                setattr(message, each.name, _any_value(each, chance, words))


def _any_value(chosen: Field, chance: random.Random, words: list[str]) -> object:
    if chosen.enum_type:
        return chance.choice(chosen.enum_type.values).number
    if chosen.type in (chosen.TYPE_STRING, chosen.TYPE_BOOL):
        return chance.choice(words) if chosen.type == chosen.TYPE_STRING else chance.random() < 0.8
    numbers = [0, 1, 2] if chosen.name == "count" else [0, 1, 2, 3, 4, 8]
    return chance.choice(numbers + [-1, -1, -2] * (chosen.type not in (chosen.TYPE_UINT32, chosen.TYPE_UINT64)))


def _change_text(mutant: Mutant, chance: random.Random, suffix: str, slips: list[tuple[str, str]]) -> None:
    name = chance.choice([name for name in mutant.files if name.endswith(suffix)])
    text = mutant.files[name]
    old, new = chance.choice([slip for slip in slips if slip[0] in text])
    at = chance.choice([match.start() for match in re.finditer(re.escape(old), text)])
    mutant.files[name] = text[:at] + new + text[at + len(old) :]
    mutant.changes.append(f"{name}: {old!r} -> {new!r} at {at}")


def _change_layout(mutant: Mutant, chance: random.Random) -> None:
    moves = [(name, old, new) for name in mutant.files for old, new in _LAYOUT_SLIPS if f"/{old}" in name]
    name, old, new = chance.choice(moves)
    moved = name.replace(f"/{old}", f"/{new}", 1)
    keeps = chance.random() < 0.3
    mutant.files[moved] = mutant.files[name] if keeps else mutant.files.pop(name)
    mutant.changes.append(f"{name} {'copied' if keeps else 'moved'} to {moved}")

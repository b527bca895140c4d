"""Values for any field of a config: reading the choices that a user gives, and writing one into a config."""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import yaml
from google.protobuf import json_format

from analyzer.candidate import Fields
from repotool.config import ModelConfig, copy_config
from repotool.config.schema import Field, Message, is_map, is_repeated
from repotool.errors import RepotoolError
from repotool.spelling import did_you_mean

MOST_COMBINATIONS = 5000


def parse_sweep(text: str) -> list[Fields]:
    """`optimization.cuda.graphs=true,false`. The values are the items of a YAML list."""
    path, _, values = text.partition("=")
    try:
        items = yaml.load(f"[{values}]", yaml.BaseLoader)  # This loader leaves every value as it was typed.
    except (yaml.YAMLError, RecursionError):
        items = None
    if not items:
        raise RepotoolError(
            f"--sweep {text!r} is not understood.",
            "Write FIELD=VALUE,VALUE, as in optimization.cuda.graphs=true,false.",
        )
    _, field, key = _find(ModelConfig(), path, "--sweep")
    names = path.removesuffix(f".{key}" if key else "").split(".")
    choices = []
    for item in items:
        if key:
            item = {key.removesuffix(".string_value"): {"string_value": item} if _holds_blocks(field) else item}
        for name in reversed(names):
            item = {name: item}
        choices += read_choices(item, "--sweep")
    return choices


def read_choices(block: object, where: str) -> list[Fields]:
    """Every combination in part of a config, in which a list stands for choices wherever one value belongs."""
    choices = [tuple(_flat(each, ModelConfig.DESCRIPTOR)) for each in _blocks(block, ModelConfig.DESCRIPTOR, where)]
    for fields in choices:
        try:
            with_fields(ModelConfig(), fields)
        except json_format.Error as error:
            raise RepotoolError(f"{where} has a wrong value: {error}", "Write it as config.pbtxt would.") from error
    return choices


def combined(axes: Sequence[Sequence[Fields]], where: str) -> list[Fields]:
    """Where two name one field, the later holds."""
    choices = (dict(itertools.chain(*each)) for each in _product(axes, where))
    return list(dict.fromkeys(tuple(each.items()) for each in choices))


def with_fields(config: ModelConfig, fields: Fields) -> ModelConfig:
    """A list takes the place of the config's own. A value that the config already has adds no empty block."""
    for path, text in fields:
        changed = copy_config(config)
        parent, field, key = _find(changed, path, path)
        before = parent.SerializeToString(deterministic=True)
        if key and _holds_blocks(field):
            getattr(parent, field.name)[key].string_value = text
        elif key:
            getattr(parent, field.name)[key] = text
        else:
            is_text = field.type in (field.TYPE_STRING, field.TYPE_ENUM) and not is_repeated(field)
            json_format.ParseDict({field.name: text if is_text else json.loads(text)}, parent)
        config = config if parent.SerializeToString(deterministic=True) == before else changed
    return config


def _find(message: Message, path: str, where: str) -> tuple[Message, Field, str]:
    """The block that holds a field, the field, and the key if it is a map. A key may have dots of its own."""
    name, _, rest = path.partition(".")
    field = _field(message.DESCRIPTOR, name, where)
    if not rest or is_map(field):
        return message, field, rest
    if is_repeated(field) or not field.message_type:
        raise RepotoolError(
            f"{where} names {rest!r} inside {name}, which takes only whole values.",
            "A list is written as in instance_group=[{kind: KIND_CPU}],[{kind: KIND_GPU}].",
        )
    return _find(getattr(message, name), rest, where)


def _field(descriptor: Any, name: object, where: str) -> Field:
    if name not in descriptor.fields_by_name:
        raise RepotoolError(
            f"{where} names {name!r}, which is no field of {descriptor.name}.",
            did_you_mean(str(name), descriptor.fields_by_name),
        )
    return descriptor.fields_by_name[name]


def _holds_blocks(field: Field) -> bool:
    return field.message_type.fields_by_name["value"].message_type is not None


def _blocks(block: object, descriptor: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(block, dict):
        raise RepotoolError(f"{where} is {block!r}, where a block belongs.", "Write its fields, as in {NAME: VALUE}.")
    entry = descriptor.fields_by_name["value"] if descriptor.GetOptions().map_entry else None
    axes = [_choices(value, entry or _field(descriptor, key, where), f"{where}: {key}") for key, value in block.items()]
    return [
        {str(key): value for key, value in zip(block, values, strict=True) if value is not None}
        for values in _product(axes, where)
    ]


def _choices(value: Any, field: Field, where: str) -> list[Any]:
    """None leaves a field as it is."""
    is_list = is_repeated(field) and not is_map(field)
    if value is None:
        return [None]
    if isinstance(value, list) and not (is_list and not any(isinstance(each, list) for each in value)):
        if not value:
            raise RepotoolError(f"{where} has no value.", "Give at least one.")
        return [choice for each in value for choice in _choices(each, field, where)]
    if is_list:
        items = value if isinstance(value, list) else [value]
        return [list(each) for each in _product([_values(item, field, where) for item in items], where)]
    return _values(value, field, where)


def _values(value: Any, field: Field, where: str) -> list[Any]:
    if field.message_type:
        return _blocks(value, field.message_type, where)
    if field.type == field.TYPE_BOOL:
        return [{"true": True, "false": False}.get(str(value).lower(), value)]
    if field.type == field.TYPE_STRING and not isinstance(value, dict):
        return [str(value)]
    return [int(value) if isinstance(value, str) and value.isdecimal() else value]


def _product(axes: Sequence[Sequence[Any]], where: str) -> list[tuple[Any, ...]]:
    if (count := math.prod(map(len, axes))) > MOST_COMBINATIONS:
        raise RepotoolError(
            f"{where} has {count:,} combinations, and the limit is {MOST_COMBINATIONS:,}.", "Give fewer values."
        )
    return list(itertools.product(*axes))


def _flat(block: dict[str, Any], descriptor: Any) -> list[tuple[str, str]]:
    pairs = []
    for name, value in block.items():
        field = descriptor.fields_by_name[name]
        if is_map(field):
            texts = {key: each.get("string_value", "") if _holds_blocks(field) else each for key, each in value.items()}
            pairs += [(f"{name}.{key}", str(text)) for key, text in texts.items()]
        elif value and field.message_type and isinstance(value, dict):
            pairs += [(f"{name}.{path}", text) for path, text in _flat(value, field.message_type)]
        else:
            is_text = isinstance(value, str) and field.type in (field.TYPE_STRING, field.TYPE_ENUM)
            pairs.append((name, value if is_text else json.dumps(value, default=str)))
    return pairs

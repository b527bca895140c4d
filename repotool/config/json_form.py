"""A config as Triton's HTTP API gives and takes it: snake_case, enums by name, 64-bit integers unquoted."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from repotool.config.schema import Field, Message, ModelConfig, is_map, is_repeated
from repotool.errors import RepotoolError

# The 64-bit fields that Triton overlooks, and leaves in protobuf's quotes.
_QUOTED = ("InitialState.dims", "SecondaryDevice.device_id", "GraphSpec.Shape.dim")
_OfBlock = Callable[[Message], dict[str, Any]]


def config_to_json(config: Message) -> dict[str, Any]:
    """As in Triton, plain fields appear even when they hold their default; blocks, only when set."""
    return {
        field.name: _field_to_json(field, getattr(config, field.name), config_to_json)
        for field in config.DESCRIPTOR.fields
        if not field.has_presence or config.HasField(field.name)
    }


def override_json(config: Message) -> dict[str, Any]:
    """For a load request: only what is set, since an older Triton refuses a newer field even at its default."""
    return {field.name: _field_to_json(field, value, override_json) for field, value in config.ListFields()}


def _field_to_json(field: Field, value: Any, of_block: _OfBlock) -> Any:
    if is_map(field):
        value_field = field.message_type.fields_by_name["value"]
        return {str(key): _value_to_json(value_field, value[key], of_block) for key in sorted(value)}
    if is_repeated(field):
        return [_value_to_json(field, item, of_block) for item in value]
    return _value_to_json(field, value, of_block)


def _value_to_json(field: Field, value: Any, of_block: _OfBlock) -> Any:
    if field.message_type is not None:
        return of_block(value)
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return str(value) if field.full_name.endswith(_QUOTED) else value


def config_from_json(content: Mapping[str, Any] | str | bytes) -> ModelConfig:
    from google.protobuf import json_format  # Slow to import, and `validate` never needs it.

    try:
        fields = json.loads(content) if isinstance(content, str | bytes) else content
        if not isinstance(fields, Mapping):
            raise ValueError("it is not a JSON object")
        return json_format.ParseDict(dict(fields), ModelConfig())
    except (ValueError, TypeError, RecursionError, json_format.Error) as error:
        raise RepotoolError(f"The model configuration is not understood: {str(error).splitlines()[0]}") from error

"""Triton's own `ModelConfig`, from tritonclient, and helpers for reading its messages."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from repotool.errors import MissingDependencyError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, TensorSpec

# For code that walks any message by its descriptor.
Message: TypeAlias = Any
Field: TypeAlias = Any

# Field names, list indices and map keys: ("input", 0, "dims"), ("parameters", "EXECUTION_ENV_PATH", "value").
FieldPath: TypeAlias = tuple[str | int, ...]


def _import_schema() -> Any:
    """Import the generated module without its package, whose `__init__` loads grpc and numpy."""
    name = "tritonclient.grpc.model_config_pb2"
    if name in sys.modules:
        return sys.modules[name]
    package = importlib.util.find_spec("tritonclient")
    path = Path(package.origin).parent / "grpc" / "model_config_pb2.py" if package and package.origin else None
    spec = importlib.util.spec_from_file_location(name, path) if path else None
    if spec is None or spec.loader is None:
        raise MissingDependencyError("tritonclient is not installed.", "Run `pip install .` in a clone of repotool.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return sys.modules.setdefault(name, module)  # So that tritonclient.grpc, imported later, shares the classes.


if TYPE_CHECKING:
    import model_config_pb2 as model_config_pb2  # The stubs that `write_stubs` generates.
else:
    model_config_pb2 = _import_schema()
ModelConfig: TypeAlias = model_config_pb2.ModelConfig
ConfigTensor: TypeAlias = model_config_pb2.ModelInput | model_config_pb2.ModelOutput
Batcher: TypeAlias = model_config_pb2.ModelDynamicBatching | model_config_pb2.ModelSequenceBatching.StrategyOldest
InstanceGroup: TypeAlias = model_config_pb2.ModelInstanceGroup


def copy_config(config: ModelConfig) -> ModelConfig:
    copy = type(config)()
    copy.CopyFrom(config)
    return copy


def is_repeated(field: Field) -> bool:
    # protobuf 6 added `is_repeated`, and 7 removes `label`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_map(field: Field) -> bool:
    return field.message_type is not None and is_map_entry(field.message_type)


def is_map_entry(descriptor: Any) -> bool:
    # By its form: asking for the `map_entry` option would import protobuf's own large schema.
    return bool(descriptor.name.endswith("Entry") and list(descriptor.fields_by_name) == ["key", "value"])


def is_set(message: Message, field: Field) -> bool:
    """As in any proto3 message, a plain field that holds its default is not set."""
    return bool(message.HasField(field.name) if field.has_presence else getattr(message, field.name))


def enum_name(message: Message, field_name: str) -> str:
    """The name of an enum field's value, or its number where the schema has no name for it."""
    number = getattr(message, field_name)
    value = message.DESCRIPTOR.fields_by_name[field_name].enum_type.values_by_number.get(number)
    return str(value.name if value else number)


def datatype_of(tensor: Message) -> DataType | None:
    """None where `data_type` is missing."""
    try:
        return DataType.from_config_name(enum_name(tensor, "data_type"))
    except ValueError:
        return None


def config_datatype(datatype: DataType) -> "model_config_pb2.DataType.ValueType":
    return model_config_pb2.DataType.Value(datatype.config_name)


def all_tensors(config: ModelConfig) -> list[ConfigTensor]:
    return [*config.input, *config.output]


def batch_axis(config: ModelConfig) -> Shape:
    """What Triton puts before every tensor's `dims`."""
    return (VARIABLE,) if config.max_batch_size > 0 else ()


def model_dims(tensor: ConfigTensor) -> Shape:
    """A tensor's shape as the model sees it, without the batch axis: its `reshape`, or else its `dims`."""
    return tuple(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def tensor_spec(config: ModelConfig, tensor: ConfigTensor) -> TensorSpec:
    """An input or output of a valid config, as a client sees it."""
    datatype = DataType.from_config_name(enum_name(tensor, "data_type"))
    return TensorSpec(tensor.name, datatype, (*batch_axis(config), *tensor.dims), getattr(tensor, "optional", False))


def parameter(config: ModelConfig, key: str) -> str | None:
    """Indexing `config.parameters` with an absent key would add it."""
    return config.parameters[key].string_value if key in config.parameters else None

"""The module that a `model.py` imports, with the names and signatures of Triton's."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from embedded_server.backends.python import protocol
from embedded_server.backends.python.stub import requests, responses
from embedded_server.backends.python.stub.errors import TritonError as TritonError
from embedded_server.backends.python.stub.errors import TritonModelException as TritonModelException
from embedded_server.backends.python.stub.model_config import ModelConfig as ModelConfig
from embedded_server.backends.python.stub.requests import InferenceRequest as InferenceRequest
from embedded_server.backends.python.stub.requests import PreferredMemory as PreferredMemory
from embedded_server.backends.python.stub.responses import InferenceResponse as InferenceResponse
from embedded_server.backends.python.stub.services import Logger as Logger
from embedded_server.backends.python.stub.services import MetricFamily as MetricFamily
from embedded_server.backends.python.stub.services import get_model_dir as get_model_dir
from embedded_server.backends.python.stub.services import is_model_ready as is_model_ready
from embedded_server.backends.python.stub.services import load_model as load_model
from embedded_server.backends.python.stub.services import unload_model as unload_model
from embedded_server.backends.python.stub.tensor import TYPE_NUMBERS, type_number
from embedded_server.backends.python.stub.tensor import Tensor as Tensor
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array, encode_tensor

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = protocol.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = protocol.SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = responses.COMPLETE_FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = requests.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = requests.RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = requests.MemoryType

# BF16 is left out because it needs ml_dtypes, which a model's own environment may lack.
TRITON_STRING_TO_NUMPY = {each.config_name: each.dtype.type for each in DataType if each is not DataType.BF16}
TRITON_STRING_TO_NUMPY["TYPE_BOOL"] = bool


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((each for each in model_config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    if triton_type_string == DataType.BF16.config_name:
        return DataType.BF16.dtype.type
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return next((each.dtype.type for each, number in TYPE_NUMBERS.items() if number == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    return type_number(np.dtype(data_type))


def serialize_byte_tensor(input_tensor: Array) -> bytes | tuple[()] | None:
    if not input_tensor.size:
        return ()
    return encode_tensor(input_tensor) if input_tensor.dtype.kind in "OS" else None


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    rest, strings = memoryview(encoded_tensor), []
    while rest:
        end = 4 + int.from_bytes(rest[:4], "little")
        strings.append(bytes(rest[4:end]))
        rest = rest[end:]
    return np.array(strings, dtype=object)


def _tensor_named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None

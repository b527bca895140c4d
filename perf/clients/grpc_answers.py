"""The tensors in gRPC answers."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from perf.clients.base import Answer
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array, decode_tensor


def read_response(message: Any) -> Answer:
    try:
        outputs = {tensor.name: _tensor(message, index) for index, tensor in enumerate(message.outputs)}
    except (ValueError, IndexError) as error:
        return Answer(error=f"the answer is not KServe v2: {error}")
    return Answer([outputs], message.model_version)


def read_stream(messages: Iterable[Any]) -> Answer:
    responses: list[Mapping[str, Array]] = []
    version, error = "", None
    for message in messages:
        part = Answer(error=message.error_message) if message.error_message else read_response(message.infer_response)
        responses += filter(None, part.responses)
        version, error = part.version or version, error or part.error
    return Answer(responses, version, error)


def _tensor(message: Any, index: int) -> Array:
    tensor = message.outputs[index]
    datatype, shape = DataType(tensor.datatype), tuple(tensor.shape)
    if message.raw_output_contents:
        return decode_tensor(message.raw_output_contents[index], datatype, shape)
    # Triton never answers with typed contents, but other servers do.
    values = [value for _, field in tensor.contents.ListFields() for value in field]
    return np.array(values, datatype.dtype).reshape(shape)

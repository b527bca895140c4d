"""The tensors in HTTP answers: one response, with or without the binary extension, or a stream of events."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPResponse
from typing import Any

import numpy as np

from perf.clients.base import Answer
from perf.clients.events import EventParser
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import Array, decode_tensor

GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError)


def read_body(response: HTTPResponse) -> bytes:
    """It is compressed only if the user's own header asked for that."""
    body = response.read()
    with suppress(zlib.error):  # What is left as it came is then reported as malformed.
        return zlib.decompress(body, GZIP_OR_DEFLATE) if response.getheader("Content-Encoding") else body
    return body


def read_response(response: HTTPResponse) -> Answer:
    body = read_body(response)
    try:
        offset = int(response.getheader("Inference-Header-Content-Length", len(body)))
        document, outputs = json.loads(body[:offset]), {}  # Not orjson, which refuses the NaN that servers write.
        for tensor in document.get("outputs", []):
            datatype, size = DataType(tensor["datatype"]), (tensor.get("parameters") or {}).get("binary_data_size")
            if size is None:
                outputs[tensor["name"]] = _flat(tensor.get("data", []), datatype).reshape(tensor["shape"])
            else:
                outputs[tensor["name"]] = decode_tensor(body[offset : offset + size], datatype, tensor["shape"])
                offset += size
    except _MALFORMED as error:
        return Answer(error=f"the answer is not KServe v2: {error}")
    return Answer([outputs], document.get("model_version") or "")


def read_events(response: HTTPResponse, specs: Sequence[TensorSpec]) -> Answer:
    """Events carry no shapes, so the tensors are flat."""
    responses: list[dict[str, Array]] = []
    version = ""
    try:
        # Whole, since only `read` reports a stream that was cut.
        for sent in EventParser().feed(read_body(response) + b"\n\n"):
            event = json.loads(sent.data)
            outputs = {spec.name: _flat(event[spec.name], spec.datatype) for spec in specs if spec.name in event}
            if "error" in event and not outputs:
                return Answer(responses, version, str(event["error"]))
            responses += [outputs] if outputs else []
            version = event.get("model_version", version)
    except _MALFORMED as error:
        return Answer(error=f"an event does not hold the model's outputs: {error}")
    return Answer(responses, version)


def _flat(values: Any, datatype: DataType) -> Array:
    array = np.array(values, datatype.dtype).ravel()
    return np.array([text.encode() for text in array], object) if datatype is DataType.BYTES else array

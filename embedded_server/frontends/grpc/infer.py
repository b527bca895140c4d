"""`ModelInferRequest` to a request, and responses to `ModelInferResponse`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.frontends.delivery import wire_type
from embedded_server.frontends.inference import KEPT_FORMS, MAX_KEPT_FORM_BYTES, InputForm, RequestForm
from embedded_server.frontends.limits import MAX_ENTRIES, SMALL_BYTES, check_entries
from embedded_server.frontends.service import Service
from embedded_server.messages import Parameters, Response, discard
from repotool.formats.protobuf_wire import ByteRange, WireError, encode_field, encode_field_header, in_memory
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import Shape
from repotool.tensors.wire import Array, encode_tensor

_CONTENTS_FIELDS = {
    DataType.BOOL: "bool_contents",
    **dict.fromkeys([DataType.INT8, DataType.INT16, DataType.INT32], "int_contents"),
    DataType.INT64: "int64_contents",
    **dict.fromkeys([DataType.UINT8, DataType.UINT16, DataType.UINT32], "uint_contents"),
    DataType.UINT64: "uint64_contents",
    DataType.FP32: "fp32_contents",
    DataType.FP64: "fp64_contents",
    DataType.BYTES: "bytes_contents",
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_RAW_FIELD = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_MOST_FIELDS_WALKED = 1000
_raw_output_header = lru_cache(maxsize=KEPT_FORMS)(
    partial(encode_field_header, service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER)
)


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise ServerError(ErrorStatus.INTERNAL, f"Unable to parse request: {error}") from None


def read_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    check_entries(len(parameters))
    return {
        name: getattr(value, value.WhichOneof("parameter_choice") or "string_param")
        for name, value in parameters.items()
    }


def _write_parameters(parameters: Parameters) -> dict[str, dict[str, Any]]:
    return {
        name: {"uint64_param" if isinstance(value, int) and value >= 2**63 else _PARAMETER_FIELDS[type(value)]: value}
        for name, value in parameters.items()
    }


@dataclass(slots=True)
class _GrpcForm(RequestForm):
    wants_empty_final: bool = False


class ParsedRequest(NamedTuple):
    model_name: str
    model_version: str
    id: str
    form: _GrpcForm | ServerError  # On a stream, a request's fault is answered under its id.
    raw: list[bytes]


class _Template(NamedTuple):
    """A request that has been parsed. Another that differs only in its raw tensors needs no parser."""

    parsed: ParsedRequest
    parts: list[tuple[bytes, int, slice]]  # For each raw tensor: the bytes before it, where they begin, and its place.

    @classmethod
    def of(cls, parsed: ParsedRequest, rest: bytes, data: bytes) -> "_Template | None":
        """None unless the raw tensors come last, as every protobuf library writes them."""
        parts, start = list[tuple[bytes, int, slice]](), 0
        for tensor in parsed.raw:
            before = (b"" if parts else rest) + encode_field_header(_RAW_FIELD, len(tensor))
            parts.append((before, start, slice(start + len(before), start := start + len(before) + len(tensor))))
        template = cls(parsed._replace(raw=[]), parts)
        return template if start == len(data) and template.match(data) else None

    def match(self, data: bytes) -> ParsedRequest | None:
        raw = []
        for before, start, place in self.parts:
            if not data.startswith(before, start):
                return None
            raw.append(data[place])
        return ParsedRequest(*self.parsed[:-1], raw)


_templates: dict[int, _Template | None] = {}  # By the request's size.


def is_large(data: bytes) -> bool:
    """Whether it has too much to parse on the event loop. Raw tensors don't count: they are only copied."""
    if len(data) <= SMALL_BYTES:
        return False
    try:
        fields = in_memory(data).fields(most=_MOST_FIELDS_WALKED)
        raw = sum(value.size for number, value in fields if number == _RAW_FIELD and isinstance(value, ByteRange))
    except WireError:
        return True
    return len(data) - raw > SMALL_BYTES


def parse_request(data: bytes) -> ParsedRequest:
    """For one that is not `is_large`."""
    if len(data) <= SMALL_BYTES:
        return ((template := _templates.get(len(data))) and template.match(data)) or parse_whole(data)
    # Protobuf would copy each raw tensor twice. Here it is copied once, and not at all for a request that is refused.
    fields = [(number, value) for number, value in in_memory(data).fields() if isinstance(value, ByteRange)]
    emptied = (encode_field(number, b"" if number == _RAW_FIELD else value.read()) for number, value in fields)
    parsed = parse_whole(b"".join(emptied))
    if isinstance(parsed.form, ServerError):
        return parsed
    return parsed._replace(raw=[value.read() for number, value in fields if number == _RAW_FIELD])


def parse_whole(data: bytes) -> ParsedRequest:
    message = parse(service_pb2.ModelInferRequest, data)
    request_id, raw = message.id, message.raw_input_contents[:MAX_ENTRIES]  # No input could use one beyond.
    message.ClearField("id")
    message.ClearField("raw_input_contents")
    rest = message.SerializeToString() if raw and len(data) - sum(map(len, raw)) <= MAX_KEPT_FORM_BYTES else b""
    form: _GrpcForm | ServerError
    try:
        form = _kept_form(rest, len(raw)) if rest else _read_form(message, len(raw))
    except ServerError as error:
        form = error.with_traceback(None)
    parsed = ParsedRequest(message.model_name, message.model_version, request_id, form, raw)
    if rest and not request_id and len(data) <= SMALL_BYTES:
        if len(_templates) >= KEPT_FORMS:
            _templates.clear()
        _templates[len(data)] = _Template.of(parsed, rest, data)
    return parsed


class Inference:
    """One request, and how its responses are to be written."""

    __slots__ = ("_deliveries", "model", "request", "wants_empty_final")

    def __init__(self, service: Service, parsed: ParsedRequest) -> None:
        """The caller sets `request.respond`."""
        name, version, request_id, form, raw = parsed
        self.model = model = service.find(name, version)
        if isinstance(form, ServerError):
            raise ServerError(form.status, form.cause)
        self.wants_empty_final = form.wants_empty_final
        self.request = form.fill(model.name, raw, service.shared_memory, request_id, discard)
        self._deliveries = form.deliveries(service.shared_memory)

    def write(self, response: Response, extra: Parameters | None = None) -> bytes:
        """The serialized `ModelInferResponse`."""
        layout, contents = [], list[bytes]()
        for name, array in response.outputs.items():
            delivery = self._deliveries.get(name)
            if delivery:
                array = delivery.apply(self.model, name, array)
            layout.append((name, array.dtype, array.shape))
            data = b"" if delivery and delivery.region is not None else encode_tensor(array)
            contents += _raw_output_header(len(data)), data
        # Serialized messages merge when they are joined.
        parts = [_describe_outputs(self.model.name, self.model.version, tuple(layout)), *contents]
        if self.request.id:
            parts.append(encode_field(service_pb2.ModelInferResponse.ID_FIELD_NUMBER, self.request.id.encode()))
        if response.parameters or extra:
            parameters = _write_parameters({**(response.parameters or {}), **(extra or {})})
            parts.append(service_pb2.ModelInferResponse(parameters=parameters).SerializeToString())
        return b"".join(parts)


@lru_cache(maxsize=KEPT_FORMS)
def _kept_form(serialized: bytes, raw_count: int) -> _GrpcForm:
    return _read_form(service_pb2.ModelInferRequest.FromString(serialized), raw_count)


def _read_form(message: Any, raw_count: int) -> _GrpcForm:
    check_entries(len(message.inputs) + len(message.outputs))
    form = _GrpcForm()
    form.parameters = form.checked(read_parameters(message.parameters))
    form.wants_empty_final = bool(form.parameters.pop("triton_enable_empty_final_response", False))
    places = iter(range(raw_count))
    for tensor in message.inputs:
        name = tensor.name
        added = form.add_input(name, tensor.datatype, tensor.shape)
        if "shared_memory_region" in tensor.parameters:
            added.region = form.checked(read_parameters(tensor.parameters))
        elif not tensor.HasField("contents"):
            added.place = next(places, None)
            if added.place is None:
                raise invalid(f"unable to find data for input tensor '{name}' for model '{message.model_name}'")
        elif raw_count:
            raise invalid(f"contents field must not be specified when using raw_input_contents for '{name}'")
        else:
            added.array = _read_contents(name, added, tensor.contents)
    for output in message.outputs:
        form.add_output(output.name, read_parameters(output.parameters))
    return form


def _read_contents(name: str, form: InputForm, contents: Any) -> Array:
    field = _CONTENTS_FIELDS.get(form.datatype)
    if field is None:
        raise invalid(f"input '{name}' is {form.datatype}, which must be sent in raw_input_contents")
    values = getattr(contents, field)
    try:
        if len(values) != math.prod(form.shape):
            raise ValueError(f"there are {len(values)}")
        return np.array(values[:], form.datatype.dtype).reshape(form.shape)
    except (ValueError, OverflowError) as error:
        tensor = f"{form.datatype} tensor of shape {list(form.shape)}"
        raise invalid(f"the {field} of input '{name}' are not a {tensor}: {error}") from None


@lru_cache(maxsize=1024)
def _describe_outputs(model: str, version: str, layout: tuple[tuple[str, np.dtype[Any], Shape], ...]) -> bytes:
    """The part of a response that repeats from one request to the next, and costs the most to build."""
    outputs = [{"name": name, "datatype": wire_type(dtype).value, "shape": shape} for name, dtype, shape in layout]
    message = service_pb2.ModelInferResponse(model_name=model, model_version=version, outputs=outputs)
    serialized: bytes = message.SerializeToString()
    return serialized

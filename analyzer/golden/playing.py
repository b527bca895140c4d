"""Sending cases to a served model, alone or at the same moment."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from analyzer.checks.server import Served
from analyzer.golden.cases import Case, CaseStep
from perf.clients.base import Answer, InferRequest
from repotool.config import model_config_pb2
from repotool.tensors.datatypes import DataType

_CORRELATION_ID = model_config_pb2.ModelSequenceBatching.Control.CONTROL_SEQUENCE_CORRID
_MOST_CLASSES = 50_000


def play_alone(served: Served, case: Case) -> list[Answer]:
    return play_together(served, [case])[0]


def play_together(served: Served, cases: Sequence[Case]) -> list[list[Answer]]:
    """The answers to each case's steps. Sequences advance in step, so there must be a free slot for each."""
    scripts = [_requests(served, case) for case in cases]
    answers: list[list[Answer]] = [[] for _ in cases]
    for position in range(max(map(len, scripts))):
        open_cases = [index for index, script in enumerate(scripts) if position < len(script)]
        requests = [scripts[index][position] for index in open_cases]
        if served.interface.decoupled:
            replies = served.client.exchange_streams(requests, served.interface.outputs)
        else:
            replies = served.client.exchange(requests)
        for index, reply in zip(open_cases, replies, strict=True):
            answers[index].append(reply)
    return answers


def fetch_labels(served: Served, case: Case) -> dict[str, list[str]]:
    """Each output's whole label file, as clients get it: by asking for the classification of every class."""
    has_labels = any(output.label_filename for config in served.configs for output in config.output)
    if not has_labels or served.interface.decoupled:
        return {}
    labels = {}
    for spec in (spec for spec in served.interface.outputs if spec.datatype is not DataType.BYTES):
        (request,) = _requests(served, replace(case, steps=case.steps[:1]))
        (answer,) = served.client.exchange([replace(request, outputs=(spec.name,), classes=_MOST_CLASSES)])
        entries = [response[spec.name].flat for response in answer.responses if spec.name in response]
        parts = [entry.decode(errors="replace").split(":", 2) for row in entries for entry in row]  # score:index:label
        if by_index := {int(part[1]): part[2].rstrip("\r") for part in parts if len(part) == 3}:
            labels[spec.name] = [by_index.get(index, "") for index in range(max(by_index) + 1)]
    return labels


def _requests(served: Served, case: Case) -> list[InferRequest]:
    requests = [_request(served, step, case.version) for step in case.steps]
    if not served.interface.stateful:
        return requests
    # Random, so as not to cut into the sequences of the server's other clients.
    number = secrets.randbelow((1 << 31) - 1) + 1
    identifier = f"repotool-{number}" if _wants_text_ids(served) else number
    last = len(requests) - 1
    return [
        replace(
            request,
            parameters={
                **request.parameters,
                "sequence_id": identifier,
                "sequence_start": position == 0,
                "sequence_end": position == last,
            },
        )
        for position, request in enumerate(requests)
    ]


def _request(served: Served, step: CaseStep, version: str) -> InferRequest:
    """A variant may take narrower types than those recorded."""
    types = {spec.name: spec.datatype for spec in served.interface.inputs if spec.datatype is not DataType.BYTES}
    inputs = {
        name: array.astype(types[name].dtype, copy=False) if name in types and array.dtype != object else array
        for name, array in step.inputs.items()
    }
    return InferRequest(served.name, inputs, version, parameters=step.parameters, binary=served.binary)


def _wants_text_ids(served: Served) -> bool:
    inputs = (each for config in served.configs for each in config.sequence_batching.control_input)
    controls = (control for each in inputs for control in each.control)
    return any(each.kind == _CORRELATION_ID and each.data_type == model_config_pb2.TYPE_STRING for each in controls)

"""The requests of each API, and the trial request that settles which of their options a server takes."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import orjson

from perf.clients import open_client
from perf.clients.base import UNREACHABLE, InferRequest, RefusedError, StuckModelError, UnreachableError
from perf.clients.http_client import encode_post, model_path
from perf.endpoint import Endpoint, Protocol
from perf.generator.generation import Generation, StreamFormat
from perf.generator.messages import Script
from perf.generator.stream_sender import TIMED_OUT, generate_once
from perf.streams.prompts import Prompts
from perf.workload import ModelInterface
from repotool.errors import RepotoolError
from repotool.llm.requests import GenerationRequest, can_fix_length, repeats_text, request_tensors, request_values

_TRIAL_TOKENS = 4
_TRIAL_TIMEOUT_S = 300.0  # Some servers load a model at its first request.
_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
# Compression would hold tokens back, and some gateways refuse a client without a name.
_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "*/*",
    "Accept-Encoding": "identity",
    "User-Agent": "repotool",
}


@dataclass(frozen=True)
class OpenAiModel:
    name: str
    chat: bool


@dataclass(frozen=True)
class AcceptedRequests:
    """The requests of a workload in a form that the server has taken."""

    script: Script
    trial: Generation
    fixes_length: bool


def negotiate(
    endpoint: Endpoint, model: ModelInterface | OpenAiModel, prompts: Prompts, timeout: float | None = None
) -> AcceptedRequests:
    """One short request goes first, so that a wrong name or option gives one message and not a run of errors."""
    longest = max(prompts.requests, key=lambda request: len(request.prompt))
    request = replace(longest, max_tokens=min(longest.max_tokens, _TRIAL_TOKENS))
    form = StreamFormat(is_openai=isinstance(model, OpenAiModel), fresh_prompts=prompts.made_up)
    if isinstance(model, OpenAiModel):
        # Strict servers refuse `ignore_eos`, which is an extension, and older ones refuse `stream_options`.
        variants = ((True, True), (False, True), (False, False))
        encoders = [(partial(_openai_request, endpoint, model, exact, usage), exact) for exact, usage in variants]
    else:
        names = {spec.name for spec in model.inputs}
        form = replace(form, repeats_text=repeats_text(names))
        encoders = [(partial(_triton_request, endpoint, model), can_fix_length(names))]
    error, timeout = "", timeout or _TRIAL_TIMEOUT_S
    for encode, fixes_length in encoders:
        trial = generate_once(endpoint, form, encode(request), timeout)
        # A stream that began was understood. If it then broke, the run shows how often that happens.
        if trial.error is None or trial.first_at is not None:
            payloads = [encode(each) for each in prompts.requests]
            return AcceptedRequests(Script(payloads, stream_format=form), trial, fixes_length)
        error = trial.error
        if not error.startswith(("HTTP 400", "HTTP 422")):
            break
    if error.startswith(TIMED_OUT):
        raise StuckModelError(model.name, timeout)
    if error.startswith(UNREACHABLE):
        raise UnreachableError(endpoint.address, "gRPC" if endpoint.protocol is Protocol.GRPC else "HTTP", error)
    raise RefusedError(
        f"{model.name!r} failed a trial request ({prompts.description}): {error}",
        "Check the model's name, --protocol, and that a prompt and its answer fit in the model's context.",
    )


def _openai_request(
    endpoint: Endpoint, model: OpenAiModel, fixes_length: bool, wants_usage: bool, request: GenerationRequest
) -> bytes:
    base = endpoint.path_prefix.removesuffix(_CHAT).removesuffix(_COMPLETIONS)
    path = (base if "/v1" in base else f"{base}/v1") + (_CHAT if model.chat else _COMPLETIONS)
    body: dict[str, Any] = {"model": model.name, "max_tokens": request.max_tokens, "temperature": 0, "stream": True}
    body |= {"messages": [{"role": "user", "content": request.prompt}]} if model.chat else {"prompt": request.prompt}
    body |= {"stream_options": {"include_usage": True}} if wants_usage else {}
    body |= {"ignore_eos": True} if fixes_length and request.exact else {}
    return _http_request(endpoint, path, body | dict(request.extra))


def _triton_request(endpoint: Endpoint, model: ModelInterface, request: GenerationRequest) -> bytes:
    values = request_values({spec.name for spec in model.inputs}, replace(request, streamed=model.decoupled))
    if lacking := [spec.name for spec in model.inputs if not spec.optional and spec.name not in values]:
        raise RepotoolError(
            f"{model.name!r} needs the input '{lacking[0]}'.", f"""Give it with --extra '{{"{lacking[0]}": ...}}'."""
        )
    if endpoint.protocol is Protocol.GRPC:
        return _grpc_request(endpoint, model, values)
    path = f"{endpoint.path_prefix}/v2{model_path(model.name, model.version)}/generate_stream"
    return _http_request(endpoint, path, values)


def _http_request(endpoint: Endpoint, path: str, body: Mapping[str, Any]) -> bytes:
    users = {name.title() for name, _ in endpoint.headers}
    defaults = {name: value for name, value in _HEADERS.items() if name not in users}
    return encode_post(endpoint, path, orjson.dumps(body), defaults)


def _grpc_request(endpoint: Endpoint, model: ModelInterface, values: Mapping[str, Any]) -> bytes:
    try:
        tensors = request_tensors(model.inputs, values)
    except (ValueError, TypeError, OverflowError) as error:
        raise RepotoolError(f"A value doesn't suit its input of {model.name!r}: {error}.", "Check --extra.") from error
    parameters = {
        name: value if isinstance(value, int) else str(value) for name, value in values.items() if name not in tensors
    }
    infer = InferRequest(model.name, tensors, model.version, {**parameters, "triton_enable_empty_final_response": True})
    with closing(open_client(endpoint)) as client:
        return client.encode(infer)

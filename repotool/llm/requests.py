"""Asking a Triton model for text, whichever of the backends' names its inputs have."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from repotool.tensors.wire import Array

PROMPT = "text_input"
ANSWER = "text_output"
_SAMPLING = "sampling_parameters"
_LLM_API = "sampling_param_"
_STREAM_FLAGS = ("stream", "streaming")
_COUNTERS = ("return_num_input_tokens", "return_num_output_tokens", "return_finish_reason")


@dataclass(frozen=True)
class GenerationRequest:
    """A greedy generation, unless `extra` says otherwise."""

    prompt: str
    max_tokens: int
    streamed: bool = False
    exact: bool = False  # Go on to `max_tokens`, past the model's own end, where the model has a way to ask for that.
    counted: bool = False  # Ask for token counts and the reason for the end, likewise.
    extra: Mapping[str, Any] = field(default_factory=dict)


def generates_text(inputs: Collection[str], decoupled: bool) -> bool:
    """Whether a model with these inputs follows the convention of Triton's language-model backends."""
    controls = (_SAMPLING, "max_tokens", f"{_LLM_API}max_tokens", *_STREAM_FLAGS)
    return PROMPT in inputs and (decoupled or any(name in inputs for name in controls))


def repeats_text(inputs: Collection[str]) -> bool:
    """Each response of TensorRT-LLM's LLM API holds all the text so far."""
    return f"{_LLM_API}max_tokens" in inputs


def can_fix_length(inputs: Collection[str]) -> bool:
    return any(name in inputs for name in (_SAMPLING, "min_tokens", "min_length"))


def request_values(inputs: Collection[str], request: GenerationRequest) -> dict[str, Any]:
    """By the name of an input; what names no input is for the request's parameters."""
    offered: dict[str, Any] = {
        **dict.fromkeys(_STREAM_FLAGS, request.streamed),
        **dict.fromkeys(["exclude_input_in_output", f"{_LLM_API}exclude_input_from_output"], True),
        **dict.fromkeys(_COUNTERS if request.counted else (), True),
    }
    if _SAMPLING in inputs:
        sampling = {"max_tokens": request.max_tokens, "temperature": 0}
        sampling |= {"ignore_eos": True} if request.exact else {}
        own = {_SAMPLING: json.dumps(sampling | dict(request.extra))}
    else:
        offered |= dict.fromkeys(["top_k", f"{_LLM_API}top_k"], 1)
        offered |= dict.fromkeys(["min_tokens", "min_length"] if request.exact else (), request.max_tokens)
        wanted = {"max_tokens": request.max_tokens, **request.extra}
        own = {f"{_LLM_API}{key}" if f"{_LLM_API}{key}" in inputs else key: value for key, value in wanted.items()}
    return {PROMPT: request.prompt, **{name: value for name, value in offered.items() if name in inputs}, **own}


def request_tensors(specs: Sequence[TensorSpec], values: Mapping[str, Any]) -> dict[str, Array]:
    """Each value that names an input, in that input's type and rank."""
    tensors = {}
    for spec in (spec for spec in specs if spec.name in values):
        value = values[spec.name]
        items = value if isinstance(value, list) else [value]
        items = [str(item).encode() for item in items] if spec.datatype is DataType.BYTES else items
        tensors[spec.name] = np.array(items, spec.datatype.dtype).reshape(*[1] * (len(spec.shape) - 1), -1)
    return tensors

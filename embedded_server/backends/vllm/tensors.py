"""From a request's tensors to a prompt, and from an engine's progress to responses."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from embedded_server.backends.vllm.engine import Completion, EngineOutput, EngineRequest
from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.messages import Request, Response
from repotool.tensors.wire import Array


class Conversation:
    """One request, and how much of each answer it has been sent."""

    def __init__(self, request: Request) -> None:
        self._inputs = request.inputs
        if "embedding_request" in self._inputs:
            raise ServerError(ErrorStatus.UNSUPPORTED, "The embedded server generates text, and makes no embeddings.")
        self.streams = self._flag("stream")
        self._repeats_prompt = not self._flag("exclude_input_in_output", default=self.streams)
        if self._repeats_prompt and self.streams:
            raise invalid("When streaming, `exclude_input_in_output` = False is not allowed.")
        images = list(self._inputs["image"].flat) if "image" in self._inputs else []
        self.prompt = EngineRequest(self._text("text_input"), self._parameters(request), images)
        self._sent: list[tuple[int, int]] = []  # Characters and tokens, for each answer.

    def response(self, progress: EngineOutput) -> Response:
        """What is new since the last response."""
        answers = progress.completions
        pairs = list(zip(answers, self._sent + [(0, 0)] * len(answers), strict=False))
        self._sent = [(len(answer.text), answer.tokens) for answer in answers]
        prefix = self.prompt.text if self._repeats_prompt else ""
        outputs = {"text_output": _strings([prefix + answer.text[characters:] for answer, (characters, _) in pairs])}
        if self._flag("return_finish_reason"):
            outputs["finish_reason"] = _strings([str(answer.finish_reason) for answer in answers])
        if self._flag("return_cumulative_logprob"):
            outputs["cumulative_logprob"] = np.array([answer.cumulative_logprob for answer in answers], np.float32)
        if self._flag("return_logprobs"):
            outputs["logprobs"] = _strings([_new_logprobs(answer, tokens) for answer, (_, tokens) in pairs])
        if self._flag("return_num_input_tokens"):
            outputs["num_input_tokens"] = np.array([progress.prompt_tokens], np.uint32)
        if self._flag("return_num_output_tokens"):
            outputs["num_output_tokens"] = np.array([each.tokens - tokens for each, (_, tokens) in pairs], np.uint32)
        return Response(outputs, final=progress.finished)

    def _flag(self, name: str, default: bool = False) -> bool:
        return bool(self._inputs[name].flat[0]) if name in self._inputs else default

    def _text(self, name: str) -> str:
        try:
            return bytes(self._inputs[name].flat[0]).decode()
        except UnicodeDecodeError:
            raise invalid(f"{name} is not UTF-8 text.") from None

    def _parameters(self, request: Request) -> dict[str, Any]:
        if "sampling_parameters" not in self._inputs:
            return dict(request.parameters)
        try:
            parameters = json.loads(self._text("sampling_parameters"))
        except (ValueError, RecursionError):
            parameters = None
        if not isinstance(parameters, dict):
            raise invalid("Invalid sampling_parameters: expected a valid JSON object.")
        return parameters


def _strings(texts: Sequence[str]) -> Array:
    return np.array([text.encode() for text in texts], object)


def _new_logprobs(answer: Completion, sent: int) -> str:
    return json.dumps(None if answer.logprobs is None else answer.logprobs[sent : answer.tokens])

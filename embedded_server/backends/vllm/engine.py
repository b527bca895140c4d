"""What the backend asks of an engine. Engines batch by themselves: each request is handed over as it arrives."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

# For one position: by token id, its "logprob", "rank" and "decoded_token".
Candidates = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class EngineRequest:
    text: str
    parameters: dict[str, Any]  # Under the names of vLLM's `SamplingParams`, and `lora_name`.
    images: Sequence[bytes] = ()  # In Base64.


@dataclass
class Completion:
    """All of one answer so far."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[Candidates] | None = None


@dataclass(frozen=True)
class EngineOutput:
    prompt_tokens: int
    completions: Sequence[Completion]
    finished: bool


class LlmEngine(Protocol):
    """Made, used and closed on one event loop, which is not the server's."""

    description: str

    def generate(self, prompt: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """Closing the generator, or cancelling its task, ends the generation. ValueError is the client's fault."""

    def close(self) -> None: ...

"""One streamed answer, as it arrived."""

import time
from dataclasses import dataclass
from typing import Any

from perf.clients.events import CUT, error_message
from repotool.llm.requests import ANSWER

_BROKEN_OFF = ("abort", "aborted", "error", "cancelled", "timeout")


@dataclass(frozen=True)
class StreamFormat:
    """How a worker sends a script's payloads, and reads their answers."""

    is_openai: bool = False
    repeats_text: bool = False  # Each chunk holds all the text so far.
    fresh_prompts: bool = False  # Payloads hold a mark, to be replaced by words that no cache has seen.


@dataclass(slots=True)
class Generation:
    """Times are those of `time.monotonic()`. Counts are the server's own, and None where it gave none."""

    first_at: float | None = None
    last_at: float = 0.0
    ended_at: float | None = None  # Of an empty chunk that gave the reason for the end.
    longest_gap: float = 0.0
    chunks: int = 0
    text: str = ""
    first_text: str = ""
    first_tokens: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    finished: bool = False
    owes_reason: bool = False  # The stream has said that it goes on, so it must also say why it ends.
    error: str | None = None

    def read(self, event: dict[str, Any], form: StreamFormat) -> None:
        """`event` is an OpenAI chunk, or one response's outputs as `generate_stream` writes them."""
        if (error := event.get("error")) or event.get("object") == "error":
            self.error = self.error or error_message(error or event)
        elif form.is_openai:
            self._read_openai(event)
        else:
            self._read_triton(event, form)

    def failure(self, form: StreamFormat) -> str | None:
        """Once the server has closed a stream in which it reported no error."""
        if (form.is_openai or self.owes_reason) and not self.finished:
            return CUT
        return "the stream held no token" if self.first_at is None and self.ended_at is None else None

    def _read_openai(self, event: dict[str, Any]) -> None:
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        calls = (call.get("function") or {} for call in delta.get("tool_calls") or ())
        text = text or "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
        usage = event.get("usage") or {}
        if usage.get("completion_tokens"):
            self.prompt_tokens, self.output_tokens = (
                _number(usage.get("prompt_tokens")),
                int(usage["completion_tokens"]),
            )
        if text:
            self._arrive(text)
        self._conclude(choice.get("finish_reason"), is_empty=not text)

    def _read_triton(self, event: dict[str, Any], form: StreamFormat) -> None:
        text, tokens = _first(event.get(ANSWER)) or "", _number(event.get("num_output_tokens"))
        if form.repeats_text:
            self.text = self.text.rstrip("\N{REPLACEMENT CHARACTER}")
            text = text[len(self.text) :]
        if tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + tokens
        self.prompt_tokens = _number(event.get("num_input_tokens")) or self.prompt_tokens
        if text or tokens:
            self._arrive(text)
        self._conclude(_first(event.get("finish_reason")), is_empty=not (text or tokens))

    def _arrive(self, text: str) -> None:
        now = time.monotonic()
        if self.first_at is None:
            self.first_at, self.first_text, self.first_tokens = now, text, self.output_tokens
        else:
            self.longest_gap = max(self.longest_gap, now - self.last_at)
        self.last_at = now
        self.chunks += 1
        self.text += text

    def _conclude(self, reason: object, is_empty: bool) -> None:
        if reason in _BROKEN_OFF:
            self.error = self.error or f"the server broke the stream off ({reason})"
        elif reason == "None":
            self.owes_reason = True
        elif reason and not self.finished:
            self.finished = True
            self.ended_at = time.monotonic() if is_empty else None


def _first(value: Any) -> Any:
    return next(iter(value), None) if isinstance(value, list) else value


def _number(value: Any) -> int | None:
    return None if _first(value) is None else int(_first(value))

"""Turning tokens into text as they come. Text that has been given out never changes."""

from collections.abc import Sequence
from typing import Any

from embedded_server.backends.vllm.parameters import Sampling

_CONTEXT_TOKENS = 5


class Detokenizer:
    """A token's text depends on its neighbours, and a character may span tokens, so a short window is decoded."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], sampling: Sampling) -> None:
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []
        self._text = ""
        self._ended = False

    @property
    def text(self) -> str:
        """Without an end that might turn out to begin a stop string."""
        if self._ended or self._sampling.include_stop_str_in_output:
            return self._text
        held_back = max(map(len, self._sampling.stop), default=1) - 1
        return self._text[: max(0, len(self._text) - held_back)]

    def add(self, token: int, may_stop: bool) -> bool:
        """Whether the text has reached a stop string."""
        self._pending.append(token)
        new = self._pending_text()
        if not new or new.endswith("\N{REPLACEMENT CHARACTER}"):
            return False
        searched, self._text = len(self._text), self._text + new
        self._context, self._pending = self._pending, []
        stops = self._sampling.stop if may_stop else []
        found = [
            (at, len(stop)) for stop in stops if (at := self._text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if found:
            start, length = min(found)
            self._text = self._text[: start + length if self._sampling.include_stop_str_in_output else start]
        return bool(found)

    def end(self) -> None:
        self._text += self._pending_text()
        self._ended = True

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(
                tokens, skip_special_tokens=self._sampling.skip_special_tokens, clean_up_tokenization_spaces=False
            )
            for tokens in (self._context, self._context + self._pending)
        )
        return str(after[len(before) :])

"""What to request: the user's prompts or made-up ones, and the lengths of prompts and answers."""

import bisect
import itertools
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perf.generator.words import made_up_words
from perf.streams.tokenizer import Tokenizer
from perf.workload import MAX_SAMPLES
from repotool.data.prompts import read_prompts
from repotool.errors import RepotoolError
from repotool.llm.requests import GenerationRequest

_MOST_TOKENS = 1_000_000
_MADE_UP_PROMPTS = 256
_MOST_MADE_UP_TOKENS = 4_000_000
_LENGTHS = re.compile(r"\s*(\d{1,9})\s*(?:(-|~|\+-|\N{PLUS-MINUS SIGN})\s*(\d{1,9}))?\s*")


@dataclass(frozen=True)
class LengthRange:
    """Uniform from `low` to `high`, or with a `deviation`, normal around their middle and cut off at them."""

    low: int
    high: int
    deviation: int = 0

    def draw(self, chance: random.Random) -> int:
        if not self.deviation:
            return chance.randint(self.low, self.high)
        return max(1, self.low, min(self.high, round(chance.gauss((self.low + self.high) / 2, self.deviation))))

    def __str__(self) -> str:
        if self.deviation:
            return f"{(self.low + self.high) // 2}~{self.deviation}"
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


def parse_lengths(text: str, flag: str) -> LengthRange:
    if found := _LENGTHS.fullmatch(text):
        first, second = int(found[1]), int(found[3] or found[1])
        is_range = found[2] in (None, "-")
        lengths = (
            LengthRange(first, second) if is_range else LengthRange(first - 3 * second, first + 3 * second, second)
        )
        if 0 < first <= lengths.high <= _MOST_TOKENS:
            return lengths
    raise RepotoolError(
        f"{flag} {text!r} is not understood.",
        f"Write 128, a range such as 64-256, or a mean and deviation such as 128~32; at most {_MOST_TOKENS:,} tokens.",
    )


@dataclass(frozen=True)
class PromptChoice:
    path: Path | None = None
    prompt_tokens: LengthRange | None = None
    output_tokens: LengthRange | None = None
    tokenizer: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # For the request's body, or its sampling parameters.
    seed: int = 0


@dataclass(frozen=True)
class Prompts:
    requests: list[GenerationRequest]
    made_up: bool
    description: str


_DEFAULT_PROMPT = LengthRange(128, 128)
_DEFAULT_OUTPUT = LengthRange(64, 64)
_DEFAULT_LIMIT = LengthRange(256, 256)


def build_prompts(choice: PromptChoice, tokenizer: Tokenizer | None) -> Prompts:
    """Answers have just the length that is asked for, but for the user's own prompts without one."""
    chance = random.Random(choice.seed)

    def request(prompt: str, tokens: int, exact: bool, sampling: Mapping[str, Any]) -> GenerationRequest:
        extra = {**sampling, **choice.extra}
        return GenerationRequest(prompt, tokens, streamed=True, exact=exact, counted=True, extra=extra)

    if choice.path is None:
        prompt, output = choice.prompt_tokens or _DEFAULT_PROMPT, choice.output_tokens or _DEFAULT_OUTPUT
        count = min(_MADE_UP_PROMPTS, _MOST_MADE_UP_TOKENS // prompt.high)
        requests = [
            request(_made_up(prompt.draw(chance), chance, tokenizer), output.draw(chance), True, {})
            for _ in range(count)
        ]
        return Prompts(requests, True, f"made-up prompts of {prompt} tokens, answers of {output}")
    if choice.prompt_tokens:
        raise RepotoolError("--prompt-tokens is for made-up prompts, and --input-data gives real ones.", "Drop one.")
    output, exact = choice.output_tokens or _DEFAULT_LIMIT, choice.output_tokens is not None
    read = itertools.islice(read_prompts(choice.path), MAX_SAMPLES)
    requests = [
        request(prompt, output.draw(chance) if exact or not limit else limit, exact, own) for prompt, limit, own in read
    ]
    answers = f"answers of {output} tokens" if exact else "answers as long as the model makes them, within their limit"
    return Prompts(requests, False, f"{len(requests):,} prompts from {choice.path.name}, {answers}")


def _made_up(tokens: int, chance: random.Random, tokenizer: Tokenizer | None) -> str:
    words = made_up_words(tokens, chance)
    if tokenizer and tokenizer.count(" ".join(words)) > tokens:
        fitting = bisect.bisect(
            range(1, len(words)), tokens, key=lambda count: tokenizer.count(" ".join(words[:count]))
        )
        words = words[: max(1, fitting)]
    return " ".join(words)

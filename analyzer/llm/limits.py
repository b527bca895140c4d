"""An engine's limits on sequences and on batched tokens, and which others are worth a restart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_FEWEST_SEQUENCES = 2
_FEWEST_TOKENS = 32
_ROOM_FOR_BURSTS = 3


@dataclass(frozen=True)
class EngineLimits:
    """None leaves a limit to the engine."""

    max_sequences: int | None = None
    max_batched_tokens: int | None = None

    def __str__(self) -> str:
        named = {"sequences": self.max_sequences, "batched tokens": self.max_batched_tokens}
        parts = [f"{count} {noun}" for noun, count in named.items() if count]
        return f"at most {' and '.join(parts)}" if parts else "the engine's own limits"


@dataclass(frozen=True)
class LimitChoices:
    """What the user wants tried; empty to have it chosen."""

    sequences: Sequence[int] = ()
    batched_tokens: Sequence[int] = ()


def sequence_limits(own: int | None, in_flight: float) -> list[int]:
    """`in_flight` is the mean number of requests in the server near its limit. The likeliest gain comes first.

    A limit that requests reach makes them wait for their first token; a lower one keeps the tokens of the rest apace.
    """
    enough = _power_of_two(_ROOM_FOR_BURSTS * in_flight)
    higher = [4 * own, 16 * own] if own and own < enough else []
    lower = [max(_FEWEST_SEQUENCES, min(enough, own or enough) // 2)]
    return [limit for limit in (*higher, *lower) if limit != own]


def token_limits(own: int | None, prompt_tokens: float, fewest: int) -> list[int]:
    """A small step lets a prompt hold up the running answers less; a large one reads prompts sooner."""
    prompt = _power_of_two(prompt_tokens)
    limits = dict.fromkeys(max(limit, fewest, _FEWEST_TOKENS) for limit in (prompt // 2, 8 * prompt))
    return [limit for limit in limits if limit != own]


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(max(least, 1))))

"""Near misses, for messages about a name that doesn't exist."""

from collections.abc import Iterable
from difflib import SequenceMatcher
from heapq import nsmallest
from itertools import pairwise

_NEAR = 0.6
_LONGEST_COMPARED = 100
_MOST_COMPARED = 40
_MOST_LISTED = 8


def similarity(word: str, other: str) -> float:
    """From 0 to 1, ignoring case."""
    return SequenceMatcher(None, word[:_LONGEST_COMPARED].lower(), other[:_LONGEST_COMPARED].lower()).ratio()


def is_typo(word: str, other: str) -> bool:
    """The two differ only in case, in underscores, or in a letter or two."""
    word, other = (each[:_LONGEST_COMPARED].lower().replace("_", "") for each in (word, other))
    longest = max(len(word), len(other))
    shared = sum(block.size for block in SequenceMatcher(None, word, other).get_matching_blocks())
    return longest - shared <= (2 if longest > 10 else 1 if longest > 3 else 0)


def nearest(word: str, choices: Iterable[str]) -> list[str]:
    """The choices, nearest first. Of very many, only the likeliest are compared in full."""
    pairs = set(pairwise(word[:_LONGEST_COMPARED].lower()))
    choices = nsmallest(_MOST_COMPARED, choices, key=lambda choice: len(pairs ^ set(pairwise(choice.lower()))))
    return sorted(choices, key=lambda choice: (-similarity(word, choice), choice))


def near_miss(word: str, choices: Iterable[str], least: float = _NEAR) -> str | None:
    """The choice that `word` was probably meant to be."""
    return next((choice for choice in nearest(word, choices)[:1] if similarity(word, choice) >= least), None)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence or two that give the real names, nearest first."""
    names = nearest(word, choices)
    if not names:
        return ""
    listed = ", ".join(names[:_MOST_LISTED]) + (" and others" if len(names) > _MOST_LISTED else "")
    guess = f"Did you mean '{names[0]}'? " if similarity(word, names[0]) >= _NEAR else ""
    return guess.strip() if guess and len(names) == 1 else f"{guess}Choose from: {listed}."

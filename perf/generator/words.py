"""Made-up prompts, from words so common that nearly every tokenizer has one token for each."""

import random

_TEXT = """
    the and for was not you are all can had her one our out day get has him his how man new now old see two way who boy
    did its let put say she too use big end far few got low may own red run set sun top try war yes yet air car eye job
"""
WORDS = tuple(_TEXT.split())
# A prompt begins with these. They have the length in bytes, and in tokens, of the words that replace them.
MARK = ("the", "old", "red", "sun", "set")
_MARK_BYTES = " ".join(MARK).encode()


def made_up_words(count: int, chance: random.Random) -> list[str]:
    return [*MARK, *chance.choices(WORDS, k=count)][:count]


def freshened(payload: bytes, chance: random.Random) -> bytes:
    """With another beginning. Prefix caches match from the first token on, so none of the prompt is found there."""
    return payload.replace(_MARK_BYTES, " ".join(chance.choices(WORDS, k=len(MARK))).encode(), 1)

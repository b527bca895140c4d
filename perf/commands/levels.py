"""Reading `--rate` and `--concurrency`: one level, a list, or a range."""

import math

from repotool.errors import RepotoolError

MOST_LEVELS = 100


def parse_levels(text: str, flag: str) -> list[float]:
    """`100`, `100,200,400`, or `START:END[:STEP]`, which doubles where it has no step."""
    try:
        numbers = [float(part.strip().removesuffix("/s")) for part in text.split(":" if ":" in text else ",")]
    except ValueError:
        numbers = []
    is_range = ":" in text
    valid = numbers and all(0 < number < math.inf for number in numbers)
    if not valid or (is_range and (len(numbers) > 3 or numbers[0] > numbers[1])):
        raise RepotoolError(
            f"{flag} {text!r} is not understood.",
            "Write a positive number, a list such as 10,20,40, or a range such as 100:500:100.",
        )
    if not is_range:
        return numbers
    start, end, *step = numbers
    count = 1 + int(((end - start) / step[0] if step else math.log2(end / start)) + 1e-9)
    if count > MOST_LEVELS:
        raise RepotoolError(
            f"{flag} {text} has {count:,} levels, and the limit is {MOST_LEVELS}.", "Take a longer step."
        )
    return [start + index * step[0] if step else start * 2**index for index in range(count)]

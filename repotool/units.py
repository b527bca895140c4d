"""Durations, sizes and counts as people type and read them."""

import re

from repotool.errors import RepotoolError

_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([^\d\s]*)\s*")
_SECONDS = {
    **dict.fromkeys(["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s", "usec"], 1e-6),
    **dict.fromkeys(["ms", "msec"], 1e-3),
    **dict.fromkeys(["s", "sec"], 1.0),
    **dict.fromkeys(["m", "min"], 60.0),
    "h": 3600.0,
}
_BYTES = {
    "b": 1.0,
    **{f"{prefix}b": 1000.0**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)},
}


def parse_duration(text: str, flag: str) -> float:
    """Seconds in `50ms`, `0.05s` or `"50 ms"`. `flag` names the option in an error."""
    return _parse(text, flag, _SECONDS, ("ms", "s"))


def parse_size(text: str, flag: str) -> int:
    """Bytes in `2GiB` or `500 MB`."""
    return round(_parse(text, flag, _BYTES, ("MiB", "GiB")))


def parse_percentage(text: str, flag: str) -> float:
    """0.15 for `15%`."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2] != "%":
        raise RepotoolError(f"{flag} {text!r} is not understood.", "Write a percentage, such as 15%.")
    return float(match[1]) / 100


def _parse(text: str, flag: str, units: dict[str, float], examples: tuple[str, str]) -> float:
    match = _QUANTITY.fullmatch(text)
    number, unit = match.groups() if match else ("50", "?")
    help = f"Write a number and a unit, such as {number}{examples[0]} or {number}{examples[1]}."
    if not unit:
        raise RepotoolError(f"{flag} {text.strip()} is ambiguous: it has no unit.", help)
    if unit.lower() not in units:
        raise RepotoolError(f"{flag} {text!r} is not understood.", help)
    return float(number) * units[unit.lower()]


def format_duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.3g} min"
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"

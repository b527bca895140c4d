"""Measured values as people read them."""


def figure(value: float | None, unit: str = "") -> str:
    """About three significant digits, and a dash for what was not measured."""
    if value is None:
        return "-"
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{digits}f} {unit}".rstrip()

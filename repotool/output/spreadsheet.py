"""CSV that a spreadsheet opens without running any of it."""

from collections.abc import Mapping, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """None becomes an empty cell, and text that would be taken for a formula gets a leading apostrophe."""
    import pandas  # Slow to load, and most runs write no CSV.

    cells = [{_as_text(name): _as_text(value) for name, value in row.items()} for row in rows]
    return pandas.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n")


def _as_text(value: object) -> object:
    if isinstance(value, float):
        return round(value, 4)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value

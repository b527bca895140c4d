"""The value of a scalar field, by the rules of protobuf's C++ parser."""

import re

from repotool.config.schema import Field
from repotool.config.syntax import Scalar
from repotool.config.tokens import string_bytes
from repotool.spelling import did_you_mean

Value = bool | int | float | str

_INTEGER = re.compile(r"0[xX][0-9a-fA-F]+|0[0-7]*|[1-9][0-9]*")
_FLOAT = re.compile(r"(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?[fF]?")
_BOOLEANS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}
# What other frameworks call Triton's types.
_TYPE_SYNONYMS = {
    "FLOAT": "FP32",
    "FLOAT32": "FP32",
    "FLOAT16": "FP16",
    "HALF": "FP16",
    "FLOAT64": "FP64",
    "DOUBLE": "FP64",
    "BFLOAT16": "BF16",
    "BYTES": "STRING",
    "STR": "STRING",
    "LONG": "INT64",
    "BOOLEAN": "BOOL",
}


class BadValueError(Exception):
    """`meant` is the text that the author surely meant, where there is no doubt."""

    def __init__(self, message: str, help: str = "", meant: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.help = help or (f"Write {meant}." if meant else "")
        self.meant = meant


def read_scalar(field: Field, scalar: Scalar) -> Value:
    if field.type == field.TYPE_STRING:
        return _string(field, scalar)
    if scalar.kind == "string":
        return _refuse_quoted(field, scalar)
    if field.type == field.TYPE_ENUM and scalar.kind == "name" and not scalar.negative:
        return _enum(field, scalar.parts[0])
    if field.type == field.TYPE_BOOL:
        return _boolean(field, scalar)
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return _float(field, scalar)
    return _integer(field, scalar)


def scalar_from_text(text: str, like: Scalar) -> Scalar:
    """What `like` would be, had the author written `text`."""
    word = text.removeprefix("-")
    kind = "string" if word.startswith('"') else "name" if word[:1].isalpha() else "number"
    return Scalar(kind, [word], word != text, like.span)


def _shown(scalar: Scalar) -> str:
    return ("-" if scalar.negative else "") + scalar.parts[0][:40]


def _string(field: Field, scalar: Scalar) -> str:
    if scalar.kind != "string" or scalar.negative:
        meant = None if scalar.kind == "string" else f'"{"-" if scalar.negative else ""}{scalar.parts[0]}"'
        raise BadValueError(f"{field.name} takes text in quotes, not {_shown(scalar)}.", meant=meant)
    try:
        return b"".join(map(string_bytes, scalar.parts)).decode(errors="replace")
    except ValueError as error:
        raise BadValueError(f"{error} is not an escape.", "Write a backslash as \\\\, or use / in a path.") from error


def _refuse_quoted(field: Field, scalar: Scalar) -> Value:
    message = f"{field.name} takes no quotes."
    meant: str | None = scalar.parts[0][1:-1]
    if len(scalar.parts) > 1 or scalar.negative or not re.fullmatch(r"-?[\w.]+", meant or "", re.ASCII):
        raise BadValueError(message, "Write the value bare.")
    try:
        read_scalar(field, scalar_from_text(meant or "", scalar))
    except BadValueError as error:
        raise BadValueError(error.message, error.help, error.meant) from None
    raise BadValueError(message, meant=meant)


def _enum(field: Field, name: str) -> int:
    values = field.enum_type.values_by_name
    if name in values:
        return int(values[name].number)
    bare = name.upper().removeprefix("TYPE_")
    bare = _TYPE_SYNONYMS.get(bare, bare)
    alike = [known for known in values if known == bare or known.endswith(f"_{bare}")]
    meant = alike[0] if len(alike) == 1 else None
    choices = [known for known in values if known != "TYPE_INVALID"]
    raise BadValueError(f"{name[:40]} is not a value of {field.name}.", did_you_mean(meant or name, choices), meant)


def _boolean(field: Field, scalar: Scalar) -> bool:
    word = _shown(scalar)
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    if _INTEGER.fullmatch(word) and _magnitude(word) <= 1:
        return bool(_magnitude(word))
    meant = word.lower() if word.lower() in ("true", "false") else None
    raise BadValueError(f"{field.name} takes true or false, not {word}.", meant=meant)


def _float(field: Field, scalar: Scalar) -> float:
    word = scalar.parts[0]
    if _FLOAT.fullmatch(word):
        word = word.rstrip("fF")
    elif word.lower() not in ("inf", "infinity", "nan"):
        raise BadValueError(f"{field.name} takes a number, not {_shown(scalar)}.")
    return -float(word) if scalar.negative else float(word)


def _integer(field: Field, scalar: Scalar) -> int:
    word = scalar.parts[0]
    if not _INTEGER.fullmatch(word):
        help = "Write -1 for a size that varies." if field.name in ("dims", "shape") else "Write digits only."
        raise BadValueError(f"{field.name} takes a whole number, not {_shown(scalar)}.", help)
    unsigned = field.type in (field.TYPE_UINT32, field.TYPE_UINT64)
    bits = 64 if field.type in (field.TYPE_INT64, field.TYPE_UINT64) else 32
    low, high = (0, 2**bits - 1) if unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    number = -_magnitude(word) if scalar.negative else _magnitude(word)
    if not low <= number <= high or (unsigned and scalar.negative):
        raise BadValueError(f"{_shown(scalar)} is out of range for {field.name}.", f"It goes from {low} to {high}.")
    return number


def _magnitude(word: str) -> int:
    if word[:2].lower() == "0x":
        return int(word, 16)
    # Python refuses to convert very long decimals, and 30 digits are out of every range already.
    return int(word, 8) if word.startswith("0") else int(word[:30])

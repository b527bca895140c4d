"""Protobuf's text format as tokens, by the rules of the C++ tokenizer that Triton uses.

A character that Triton refuses is reported and then read as what it was meant to be, so the faults behind it are
found in the same run.
"""

import re
import unicodedata
from typing import NamedTuple

from repotool.config.text import BYTE_ORDER_MARK, Edit, Problem, Span, encode_config_text, line_end

PLACEHOLDER = re.compile(r"\$\{[^{}\n]{0,200}\}|\{\{[ \t]*[A-Za-z_][^{}:\n]{0,200}\}\}")
_CURLY = "\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb"
_TOKEN = re.compile(
    rf"""(?:[ \t\r\n\v\f]+|\#[^\n\0]*)*+(?:
      (?P<name>[A-Za-z_][A-Za-z0-9_]*)
    | (?P<placeholder>{PLACEHOLDER.pattern}|\$[A-Za-z_][A-Za-z0-9_]*)
    | (?P<symbol>[{{}}\[\]<>:,;=-])
    | (?P<string>"(?:[^"\\\n\0]|\\[^\n\0])*+"|'(?:[^'\\\n\0]|\\[^\n\0])*+')
    | (?P<number>\.?[0-9](?:[eE][+-]|[A-Za-z0-9_.])*+)
    | (?P<curly>[{_CURLY}][^{_CURLY}"\n\0]{{0,1000}}+[{_CURLY}"]|"[^{_CURLY}"\n\0]{{0,1000}}+[{_CURLY}])
    | (?P<comment>//|/\*)
    | (?P<end>\Z)
    | (?P<other>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(
    rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"
    rb"|u([0-9a-fA-F]{4})|U(00[01][0-9a-fA-F]{5})|(.))",
    re.DOTALL,
)
_SIMPLE_ESCAPES = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))
_LOOKALIKES = {"\u2212": "-", "\u2013": "-", "\u2011": "-", "\uff1a": ":", "\uff0c": ","}
MAX_PROBLEMS = 200


class Token(NamedTuple):
    kind: str  # name, number, string, placeholder, symbol or end
    text: str
    start: int
    end: int


class UnreadableError(Exception):
    """The text can't be followed past this problem."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


def tokenize(text: str, problems: list[Problem]) -> list[Token]:
    """The last token is `end`."""
    tokens: list[Token] = []
    position = 0
    while match := _TOKEN.match(text, position):
        kind = str(match.lastgroup)
        token = Token(kind, match[kind], *match.span(kind))
        position = token.end
        if kind == "comment":
            position = _foreign_comment(text, token, problems)
        elif kind == "curly":
            tokens.append(_curly_string(token, problems))
        elif kind == "other":
            tokens += _stray_character(token, problems)
        else:
            tokens.append(token)
        if kind == "end":
            break
        if kind == "placeholder":
            message = f"The placeholder {token.text} was never filled in."
            problems.append(Problem("unfilled-placeholder", span_of(token), message, "Replace it with a value."))
        if len(problems) >= MAX_PROBLEMS:
            raise UnreadableError(problems.pop())
    return tokens


def span_of(token: Token) -> Span:
    return Span(token.start, token.end)


def string_bytes(literal: str) -> bytes:
    """The value of a quoted string. Raises ValueError, with the escape, for one that doesn't exist."""
    return _ESCAPE.sub(_unescape, encode_config_text(literal[1:-1]))


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, high, low, short, long, simple = match.groups()
    if simple is not None:
        if simple[0] not in _SIMPLE_ESCAPES:
            raise ValueError(match[0].decode(errors="replace"))
        return bytes([_SIMPLE_ESCAPES[simple[0]]])
    if octal or hexadecimal:
        return bytes([int(octal, 8) & 0xFF if octal else int(hexadecimal, 16)])
    if high:
        return bytes.fromhex((high + low).decode()).decode("utf-16-be").encode()
    point = int(short or long, 16)
    return chr(point).encode("utf-8", "surrogatepass") if point <= 0x10FFFF else match[0]


def _foreign_comment(text: str, token: Token, problems: list[Problem]) -> int:
    """Report a C comment, and return where it ends."""
    edits: tuple[Edit, ...] = (Edit(token.start, token.end, "#"),)
    end = line_end(text, token.start)
    if token.text == "/*":
        closing = text.find("*/", token.end)
        end = len(text) if closing < 0 else closing + 2
        ends_its_line = closing >= 0 and not text[end : line_end(text, end)].strip()
        commented = "#" + text[token.end : closing].rstrip(" ").replace("\n", "\n#")
        edits = (Edit(token.start, end, commented),) if ends_its_line else ()
    message = f"Triton doesn't read '{token.text}' as a comment."
    problems.append(Problem("invalid-character", span_of(token), message, "Start each comment line with #.", edits))
    return end


def _curly_string(token: Token, problems: list[Problem]) -> Token:
    straight = f'"{token.text[1:-1]}"'
    edits = (Edit(token.start, token.end, straight),)
    message = "Triton doesn't accept curly quotes."
    problems.append(Problem("invalid-character", span_of(token), message, f"Write {straight}.", edits))
    return token._replace(kind="string", text=straight)


def _stray_character(token: Token, problems: list[Problem]) -> list[Token]:
    """Report a character that starts no token, and return what it stands for."""
    character, span = token.text, span_of(token)
    if character in "\"'":
        raise UnreadableError(Problem("syntax-error", span, "This string is not closed on its line.", "Add the quote."))
    if character.isascii() and character.isprintable():
        return [token._replace(kind="symbol")]
    if character == BYTE_ORDER_MARK and token.start == 0:
        message = "The file has a byte-order mark, or is UTF-16; Triton reads only plain UTF-8."
        problems.append(Problem("wrong-encoding", span, message, "Save it as UTF-8 without a BOM.", (Edit(0, 1, ""),)))
        return []
    category = unicodedata.category(character)
    meant = " " if category in ("Zs", "Zl", "Zp") else "" if category == "Cf" else _LOOKALIKES.get(character)
    name = "a byte that is not UTF-8" if category == "Cs" else f"U+{ord(character):04X}"
    message = f"Triton doesn't accept {name} {unicodedata.name(character, '').lower()}".rstrip() + " here."
    if meant is None:
        raise UnreadableError(Problem("invalid-character", span, message, "Remove it, or put it in quotes."))
    help = f"Replace it with a plain '{meant}'." if meant else "Remove it."
    problems.append(Problem("invalid-character", span, message, help, (Edit(*span, meant),)))
    return [token._replace(kind="symbol", text=meant)] if meant.strip() else []


def find_strings(text: str) -> list[Span]:
    """Where the quoted strings are, even in a text that doesn't parse."""
    return [Span(*match.span("string")) for match in _TOKEN.finditer(text) if match["string"]]

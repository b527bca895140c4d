"""Protobuf's text format as a tree with positions. It knows nothing of the schema."""

from dataclasses import dataclass, field

from repotool.config.text import Edit, Problem, Span
from repotool.config.tokens import Token, UnreadableError, span_of, tokenize

MAX_NESTING = 32
_CLOSERS = {"{": "}", "<": ">"}


@dataclass
class Scalar:
    kind: str  # name, number, string or placeholder
    parts: list[str]  # Adjacent strings are joined; anything else has one part.
    negative: bool
    span: Span


@dataclass
class Block:
    """The fields between two braces, or those of the whole file."""

    entries: list["FieldEntry"]
    span: Span


@dataclass
class FieldEntry:
    """One `name: value`, or `name: [ value, value ]`."""

    name: str
    name_span: Span
    has_colon: bool
    values: list[Scalar | Block] = field(default_factory=list)
    brackets: Span | None = None
    commas: list[Span] = field(default_factory=list)
    end: int = 0  # After the comma or semicolon that may follow it.


def parse_tree(text: str, problems: list[Problem]) -> Block:
    """Typos with one likely meaning are added to `problems` and passed over. Others raise UnreadableError."""
    return Block(_Parser(text, problems).entries(None, 0), Span(0, len(text)))


class _Parser:
    def __init__(self, text: str, problems: list[Problem]) -> None:
        self._text = text
        self._problems = problems
        self._tokens = tokenize(text, problems)
        self._index = 0

    @property
    def _next(self) -> Token:
        return self._tokens[self._index]

    @property
    def _last(self) -> Token:
        return self._tokens[self._index - 1]

    def _take(self) -> Token:
        self._index += 1
        return self._last

    def _accept(self, *symbols: str) -> bool:
        found = self._next.text in symbols
        self._index += found
        return found

    def _slip(self, span: Span, message: str, help: str, replacement: str) -> None:
        self._problems.append(Problem("syntax-error", span, message, help, (Edit(*span, replacement),)))

    def _unexpected(self, wanted: str, opener: Token | None = None, help: str = "") -> UnreadableError:
        token = self._next
        if opener and token.kind == "end":
            message = f"This '{opener.text}' is never closed."
            return UnreadableError(Problem("syntax-error", span_of(opener), message, f"Add the missing {wanted}."))
        if opener:
            line = self._text.count("\n", 0, opener.start) + 1
            help = f"The '{opener.text}' on line {line} is still open."
        found = "the end of the file" if token.kind == "end" else f"'{token.text[:40]}'"
        span = span_of(self._last if token.kind == "end" else token)
        return UnreadableError(Problem("syntax-error", span, f"Expected {wanted}, found {found}.", help))

    def entries(self, opener: Token | None, depth: int) -> list[FieldEntry]:
        closer = _CLOSERS[opener.text] if opener else ""
        entries = []
        while not self._accept(closer):
            if self._next.kind == "placeholder":
                entries.append(FieldEntry("", span_of(self._take()), has_colon=False, end=self._last.end))
            elif self._next.kind == "name":
                entries.append(self._entry(depth))
            elif opener:
                raise self._unexpected(f"'{closer}'" if self._next.kind == "end" else f"a field or '{closer}'", opener)
            else:
                looks_like_json = self._index == 0 and self._next.text == "{"
                help = "A config is not JSON: it has no outer braces, and no quotes around field names."
                raise self._unexpected("a field's name", help=help if looks_like_json else "Remove it.")
        return entries

    def _entry(self, depth: int) -> FieldEntry:
        name = self._take()
        entry = FieldEntry(name.text, span_of(name), self._accept(":", "="))
        if self._last.text == "=":
            self._slip(span_of(self._last), "A field takes ':', not '='.", f"Write {name.text}: ...", ":")
        if self._accept("["):
            self._list(entry, self._last, depth)
        else:
            entry.values.append(self._value(depth))
        self._accept(",", ";")
        entry.end = self._last.end
        return entry

    def _list(self, entry: FieldEntry, opener: Token, depth: int) -> None:
        while not self._accept("]"):
            if self._next.kind == "end":
                raise self._unexpected("']'", opener)
            entry.values.append(self._value(depth))
            if self._accept(","):
                entry.commas.append(span_of(self._last))
                if self._next.text == "]":
                    self._slip(span_of(self._last), "A list may not end with a comma.", "Remove it.", "")
            elif self._next.text in _CLOSERS or self._next.kind == "number":
                gap = Span(self._last.end, self._last.end)
                self._slip(gap, "A comma is missing between two items of the list.", "Add it.", ",")
            elif self._next.text != "]":
                raise self._unexpected("']'" if self._next.kind == "end" else "',' or ']'", opener)
        entry.brackets = Span(opener.start, self._last.end)

    def _value(self, depth: int) -> Scalar | Block:
        start = self._next.start
        if self._accept(*_CLOSERS):
            if depth >= MAX_NESTING:
                message = f"Blocks nest more than {MAX_NESTING} deep; no field of a config is that deep."
                raise UnreadableError(Problem("limit-exceeded", span_of(self._last), message))
            return Block(self.entries(self._last, depth + 1), Span(start, self._last.end))
        negative = self._accept("-")
        if self._next.kind in ("symbol", "end"):
            raise self._unexpected("a value", help='Values look like 8, "text", TYPE_FP32, [ 1, 2 ] or { ... }.')
        first = self._take()
        parts = [first.text]
        while first.kind == self._next.kind == "string":
            parts.append(self._take().text)
        return Scalar(first.kind, parts, negative, Span(start, self._last.end))

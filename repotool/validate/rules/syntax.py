"""A config's text."""

import re

from repotool.config.text import Span
from repotool.config.tokens import PLACEHOLDER, find_strings
from repotool.llm.tensorrtllm_arguments import OPTIONAL_PLACEHOLDERS, TEMPLATE_MARKS
from repotool.repository.diagnostics import Diagnostic, EditText, Related
from repotool.repository.model import Model
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule

SYNTAX_ERROR = Rule(
    "syntax-error",
    ERROR,
    "The config is not in protobuf's text format: a bracket or quote is left open, or a colon or "
    "comma is out of place.",
    "Write `name: value` for a plain field, `name { ... }` for a block, and `name: [ a, b ]` for a list.",
    fixable=True,
)
WRONG_ENCODING = Rule(
    "wrong-encoding",
    ERROR,
    "The config starts with a byte-order mark or is UTF-16, as Notepad and PowerShell may write it. CRLF is fine.",
    "Save it as UTF-8 without a byte-order mark.",
    fixable=True,
)
INVALID_CHARACTER = Rule(
    "invalid-character",
    ERROR,
    "The config holds curly quotes, a non-breaking or invisible space, or a `//` comment, often "
    "pasted from a web page; or lone carriage returns make a comment hide settings that the model needs.",
    "Use straight quotes and plain spaces, and start comments with `#`.",
    fixable=True,
)
UNKNOWN_FIELD = Rule(
    "unknown-field",
    ERROR,
    "A field's name is misspelled, or the field stands in the wrong block.",
    "Use one of the names that the message lists, or move the field.",
    fixable=True,
)
INVALID_VALUE = Rule(
    "invalid-value",
    ERROR,
    "A value is of the wrong kind or out of range, such as `TYPE_FLOAT32` for `TYPE_FP32`, or a number in quotes.",
    "Put text in quotes, and write numbers, `true`, `false` and names such as `KIND_GPU` bare.",
    fixable=True,
)
DUPLICATE_FIELD = Rule(
    "duplicate-field",
    ERROR,
    "A field that takes one value is given twice, or two fields exclude each other, as the three schedulers do.",
    "Keep one. In a map such as `input_map`, give each key and value a block of its own.",
)
UNFILLED_PLACEHOLDER = Rule(
    "unfilled-placeholder",
    ERROR,
    "A template's `${...}` stands where a value belongs.",
    "Fill in the template; `repotool init REPO --engine DIR --tokenizer DIR` fills TensorRT-LLM's.",
)
QUOTED_PLACEHOLDER = Rule(
    "quoted-placeholder",
    WARNING,
    "A template's `${...}` stands inside quotes. Triton expands nothing, so the model gets that very text.",
    "Fill it in, or remove the setting to get the backend's default.",
)
DUPLICATE_KEY = Rule(
    "duplicate-key",
    WARNING,
    "A map has two entries with one key. Triton keeps the last, and says nothing.",
    "Remove one of them, or correct its key.",
)
HIDDEN_SETTINGS = Rule(
    "hidden-settings",
    WARNING,
    "Lines end in a lone carriage return, where Triton doesn't end a comment. So it ignores what follows one.",
    "Save the config with LF or CRLF line ends.",
)
LIMIT_EXCEEDED = Rule(
    "limit-exceeded",
    ERROR,
    "A file passes a limit of repotool's, such as 1 MiB or 32 nested blocks for a config, so it can't be vouched for.",
    "Check that it is the right file. docs/validate.md states the limits.",
)
_PARSER_RULES = (SYNTAX_ERROR, WRONG_ENCODING, INVALID_CHARACTER, UNKNOWN_FIELD, INVALID_VALUE, DUPLICATE_FIELD)
_BY_CODE = {rule.code: rule for rule in (*_PARSER_RULES, UNFILLED_PLACEHOLDER, LIMIT_EXCEEDED)}


def check_text(model: Model) -> Diagnostics:
    document = model.document
    if span := _hidden_by_comment(model.text):
        yield HIDDEN_SETTINGS.at(
            model, span, "This comment's line ends in a lone CR, so it runs on over the next ones."
        )
    for problem in document.problems:
        fix = EditText(problem.edits) if problem.edits else None
        yield _BY_CODE[problem.code].at(model, problem.span, problem.message, problem.help or None, fix=fix)
    for path, earlier in document.shadowed:
        related = (Related(model.place(earlier), "this entry is ignored"),)
        yield DUPLICATE_KEY.at(model, (*path, "key"), f"{path[-2]} has the key '{path[-1]}' twice.", related=related)
    if PLACEHOLDER.search(model.text):
        for string in find_strings(model.text):
            for match in PLACEHOLDER.finditer(model.text, *string):
                if match[0][2:-1] in OPTIONAL_PLACEHOLDERS and TEMPLATE_MARKS & set(model.written.parameters):
                    continue  # TensorRT-LLM's models take these to mean the default.
                if match[0].startswith("$"):  # Braces alone are at home in a prompt template.
                    yield QUOTED_PLACEHOLDER.at(model, Span(*match.span()), f"{match[0]} was never filled in.")


def _hidden_by_comment(text: str) -> Span | None:
    if "\r" not in text:
        return None
    for match in re.finditer(r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(#.*)""", text):
        first, *rest = (match[1] or "").split("\r")
        if any(line.strip() and not line.lstrip().startswith("#") for line in rest):
            return Span(match.start(), match.start() + len(first))
    return None


def without_refused_placeholders(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """A placeholder that an error already quotes needs no warning."""
    quoting = {(each.line, found) for each in diagnostics if each.severity is ERROR for found in _placeholders(each)}
    return [
        each
        for each in diagnostics
        if each.code != QUOTED_PLACEHOLDER.code or (each.line, _placeholders(each)[0]) not in quoting
    ]


def _placeholders(diagnostic: Diagnostic) -> list[str]:
    return [match[0] for match in PLACEHOLDER.finditer(diagnostic.message)]


def blamed_on_line_ends(model: Model, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Whatever else is said of a config with hidden settings may only follow from that."""
    cause = next((each for each in diagnostics if each.code == HIDDEN_SETTINGS.code), None)
    if cause is None:
        return diagnostics
    if error := next((each for each in diagnostics if each.severity is ERROR), None):
        return [INVALID_CHARACTER.at(model, cause.place, f"{cause.message} As a result: {error.message}", cause.help)]
    return [cause]

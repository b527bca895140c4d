"""Diagnostics as text for people, and as JSON, SARIF and GitHub annotations for programs."""

import json
import linecache
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from repotool import __version__
from repotool.repository.diagnostics import Diagnostic, Place, Severity
from repotool.units import counted
from repotool.validate.catalog import RULES

JSON_FORMAT_VERSION = 1
_WIDEST_SOURCE = 120
_MOST_NAMED = 8
_COLORS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.HINT: "cyan", Severity.NOTE: "blue"}
_SARIF_LEVELS = {Severity.ERROR: "error", Severity.WARNING: "warning"}

# Given a text and a color's name, the text in that color.
Paint = Callable[[str, str], str]


def printable(text: str) -> str:
    """A repository's names and text must not steer the terminal, and may not even be UTF-8."""
    return "".join(
        " " if each == "\t" else each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text
    )


def summary(diagnostics: Sequence[Diagnostic], models: int) -> str:
    counts = Counter(diagnostic.severity for diagnostic in diagnostics)
    found = ", ".join(counted(counts[severity], severity) for severity in Severity if counts[severity])
    text = f"{counted(models, 'model')} checked: {found or 'no faults'}."
    fixable = sum(diagnostic.fix is not None for diagnostic in diagnostics)
    return text + (f" --fix repairs {fixable}; --diff shows how." if fixable else "")


def as_text(diagnostics: Sequence[Diagnostic], paint: Paint) -> str:
    return "".join("\n".join(_text_lines(diagnostic, paint)) + "\n\n" for diagnostic in _hints_once(diagnostics))


def _hints_once(diagnostics: Sequence[Diagnostic]) -> Iterator[Diagnostic]:
    """For people. The first of each kind of hint stands for the rest, and names their models."""
    models: dict[str, dict[str, None]] = defaultdict(dict)
    for each in diagnostics:
        if each.severity is Severity.HINT:
            models[each.code][each.model] = None
    for each in diagnostics:
        if each.severity is not Severity.HINT:
            yield each
        elif names := list(models.pop(each.code, ())):
            listed = ", ".join(names[:_MOST_NAMED]) + (", ..." if names[_MOST_NAMED:] else "")
            yield replace(each, message=f"{each.message} In {len(names)} models: {listed}") if names[1:] else each


def _text_lines(diagnostic: Diagnostic, paint: Paint) -> list[str]:
    color = _COLORS[diagnostic.severity]
    label = paint(f"{diagnostic.severity}[{diagnostic.code}]", color)
    lines = [f"{printable(str(diagnostic.place))}: {label}: {printable(diagnostic.message)}"]
    if excerpt := _excerpt(diagnostic.place):
        source, indent, width = excerpt
        number = f"{diagnostic.line:>4}"
        lines += [f"{number} | {source}", f"{' ' * len(number)} | {' ' * indent}{paint('^' * width, color)}"]
    lines += [f"  see: {printable(f'{each.place}: {each.message}')}" for each in diagnostic.related]
    return lines + [
        f"{' ' * 8 if index else '  help: '}{printable(line)}"
        for index, line in enumerate(diagnostic.help.splitlines())
    ]


def _excerpt(place: Place) -> tuple[str, int, int] | None:
    """The source line, cut to fit, and where the caret starts and how wide it is, in terminal cells."""
    if not place.line or not place.column:
        return None
    source = (place.source[place.line - 1] if place.source else linecache.getline(str(place.file), place.line)).rstrip()
    if not source:
        return None
    first = max(0, place.column - _WIDEST_SOURCE // 2) if len(source) > _WIDEST_SOURCE else 0
    shown, start = printable(source[first : first + _WIDEST_SOURCE]), place.column - 1 - first
    return shown, _cells(shown[:start]), max(1, _cells(shown[start : start + place.width]))


def _cells(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else not unicodedata.combining(each) for each in text)


def as_json(diagnostics: Sequence[Diagnostic], models: Sequence[str], passed: bool) -> str:
    def located(place: Place) -> dict[str, Any]:
        return {"file": str(place.file), "line": place.line, "column": place.column}

    entries = [
        {"code": each.code, "severity": each.severity, "model": each.model, **located(each.place)}
        | {"message": each.message, "mend": each.help, "fixable": each.fix is not None}
        | {"related": [located(related.place) | {"message": related.message} for related in each.related]}
        for each in diagnostics
    ]
    report = {"format_version": JSON_FORMAT_VERSION, "passed": passed, "models": list(models), "diagnostics": entries}
    return json.dumps(report, indent=2) + "\n"


def as_sarif(diagnostics: Sequence[Diagnostic]) -> str:
    rules = [
        {
            "id": rule.code,
            "shortDescription": {"text": rule.fault},
            "help": {"text": rule.help},
            "defaultConfiguration": {"level": _SARIF_LEVELS.get(rule.severity, "note")},
        }
        for rule in RULES.values()
    ]
    results = [
        {
            "ruleId": each.code,
            "level": _SARIF_LEVELS.get(each.severity, "note"),
            "message": {"text": f"{each.message} {each.help}".rstrip()},
            "locations": [_sarif_location(each.place)],
            "relatedLocations": [
                {"id": index, **_sarif_location(related.place), "message": {"text": related.message}}
                for index, related in enumerate(each.related)
            ],
        }
        for each in diagnostics
    ]
    driver = {"name": "repotool", "version": __version__, "rules": rules}
    run = {"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _sarif_location(place: Place) -> dict[str, Any]:
    path = _from_working_folder(place.file)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")
    location: dict[str, Any] = {"artifactLocation": {"uri": uri}}
    if place.line and place.column:
        end = place.column + place.width
        location["region"] = {"startLine": place.line, "startColumn": place.column, "endColumn": end}
    return {"physicalLocation": location}


def as_github(diagnostics: Sequence[Diagnostic]) -> str:
    def escaped(text: str, special: str) -> str:
        return "".join(f"%{ord(each):02X}" if each in special else printable(each) for each in text)

    lines = []
    for each in _hints_once(diagnostics):
        properties = {"file": _from_working_folder(each.file).as_posix(), "line": each.line, "col": each.column}
        properties["title"] = each.code
        listed = ",".join(f"{key}=" + escaped(str(value), "%\r\n:,") for key, value in properties.items() if value)
        message = "\n".join(filter(None, [each.message, each.help, *(f"{r.place}: {r.message}" for r in each.related)]))
        lines.append(f"::{_SARIF_LEVELS.get(each.severity, 'notice')} {listed}::" + escaped(message, "%\r\n") + "\n")
    return "".join(lines)


def _from_working_folder(path: Path) -> Path:
    """Code hosts match an annotation to a file only by its path within the checkout."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path

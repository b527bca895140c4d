"""`repotool explain`."""

import textwrap
from typing import Annotated

import typer

from repotool.repository.diagnostics import Severity
from repotool.validate.catalog import RULES, find_rule, reference

_MEANINGS = {
    Severity.ERROR: "Triton would refuse to load the model",
    Severity.WARNING: "the model loads, and then misbehaves",
    Severity.HINT: "the model could be faster",
    Severity.NOTE: "something could not be checked",
}


def explain(
    code: Annotated[str | None, typer.Argument(metavar="[CODE]", help="A code from validate's report.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference of every rule.")] = False,
) -> None:
    """Show the fault behind one of validate's codes, and its fix. Without a code, list them all."""
    if markdown:
        typer.echo(reference(), nl=False)
    elif code is None:
        for rule in RULES.values():
            typer.echo(f"{rule.code:<26}{rule.severity:<9}{textwrap.shorten(rule.fault, 84, placeholder=' ...')}")
    else:
        rule = find_rule(code)
        paragraphs = [f"{rule.code} ({rule.severity}: {_MEANINGS[rule.severity]})", rule.fault, f"Help: {rule.help}"]
        paragraphs += ["`repotool validate --fix` repairs the cases that leave no doubt."] if rule.fixable else []
        paragraphs += [f"To turn it off for a line: # repotool: ignore[{rule.code}]"]
        typer.echo("\n\n".join(textwrap.fill(paragraph, 100, break_on_hyphens=False) for paragraph in paragraphs))

"""Writing YAML and comments in which a user's names stay text."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import yaml

from repotool.validate.reports import printable

# PyYAML leaves these bare, and Go's parsers would take them for booleans and numbers.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+.]?[0-9][0-9a-fA-FoOxX_.:+-]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"' if _AMBIGUOUS.fullmatch(text) else None)


_Dumper.add_representer(str, _represent_text)


def as_yaml(*documents: dict[str, Any]) -> str:
    """Keys whose value is None are left out."""
    return yaml.dump_all(map(_pruned, documents), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None}
    return [_pruned(item) for item in value if item is not None] if isinstance(value, list) else value


def as_comment(paragraphs: Iterable[str]) -> str:
    """For YAML and the shell alike."""
    wrapper = textwrap.TextWrapper(118, break_long_words=False, break_on_hyphens=False, subsequent_indent="  ")
    return "".join(f"# {line}\n" for paragraph in paragraphs for line in wrapper.wrap(printable(paragraph)))


def without_variables(text: str) -> str:
    """Compose expands $NAME, and Kubernetes $(NAME) in a command. Both read $$ as a dollar sign."""
    return text.replace("$", "$$")

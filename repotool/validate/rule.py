"""A rule: a stable code, a severity, and the text that `explain` and the reference show."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from repotool.config import FieldPath, ModelConfig
from repotool.config.schema import Message
from repotool.config.text import Span
from repotool.repository.diagnostics import ChangeConfig, Diagnostic, Fix, Place, Related, Severity
from repotool.repository.model import Model

Diagnostics = Iterator[Diagnostic]
ERROR, WARNING, HINT, NOTE = Severity


@dataclass(frozen=True)
class Rule:
    code: str
    severity: Severity
    fault: str
    help: str
    fixable: bool = False

    def at(
        self,
        model: Model,
        where: FieldPath | Span | Path | Place,
        message: str,
        help: str | None = None,
        *,
        fix: Fix | None = None,
        related: tuple[Related, ...] = (),
        explains: tuple[FieldPath, ...] = (),
    ) -> Diagnostic:
        """Without a `help` for this very case, the rule's own is given."""
        place = where if isinstance(where, Place) else Place(where) if isinstance(where, Path) else model.place(where)
        config_field = () if isinstance(where, Span | Path | Place) else where
        help = self.help if help is None else help
        fix = fix if self.fixable else None
        return Diagnostic(
            self.code, self.severity, model.name, place, message, help, related, fix, config_field, explains
        )


def follow(config: ModelConfig, path: FieldPath) -> Message:
    found: Message = config
    for part in path:
        found = found[part] if isinstance(part, int) else getattr(found, part)
    return found


def setting(path: FieldPath, value: object) -> ChangeConfig:
    """The fix that gives a field this value, or with None removes it."""

    def change(config: ModelConfig) -> None:
        owner, name = follow(config, path[:-1]), str(path[-1])
        owner.ClearField(name)
        if isinstance(value, tuple):
            getattr(owner, name).extend(value)
        elif value is not None:
            setattr(owner, name, value)

    return ChangeConfig(change)


def quoted(names: Iterable[object]) -> str:
    """'a', 'b' and 'c'."""
    words = [f"'{name}'" for name in names]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))

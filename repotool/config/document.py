"""A config's text together with the `ModelConfig` that it holds, and where each field is written."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from repotool.config.scalars import BadValueError, Value, read_scalar, scalar_from_text
from repotool.config.schema import Field, FieldPath, Message, ModelConfig, is_map, is_map_entry, is_repeated, is_set
from repotool.config.syntax import Block, FieldEntry, Scalar, parse_tree
from repotool.config.text import Edit, Problem, Span
from repotool.config.tokens import MAX_PROBLEMS, UnreadableError
from repotool.errors import RepotoolError
from repotool.spelling import did_you_mean, is_typo, near_miss, nearest


@dataclass
class Document:
    text: str
    config: ModelConfig = field(default_factory=ModelConfig)
    tree: Block | None = None  # None where the text could not be followed to its end.
    problems: list[Problem] = field(default_factory=list)
    spans: dict[FieldPath, Span] = field(default_factory=dict)
    # Fields that were written but not understood, so that `config` lacks them.
    lost: set[FieldPath] = field(default_factory=set)
    # Map entries that a later one with the same key replaces.
    shadowed: list[tuple[FieldPath, Span]] = field(default_factory=list)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return list(accumulate((len(line) + 1 for line in self.lines), initial=0))

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column, both counted from 1."""
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def span(self, path: FieldPath) -> Span:
        """Where `path` is written or, failing that, the nearest thing that holds it."""
        while path and path not in self.spans:
            path = path[:-1]
        return self.spans.get(path, Span(0, 0))

    def require_valid(self, name: str) -> None:
        for problem in self.problems:
            line, column = self.position(problem.span.start)
            raise RepotoolError(f"{name}:{line}:{column}: {problem.message}", problem.help)


def parse_document(text: str) -> Document:
    """Never raises: whatever Triton's parser would refuse is in `problems`."""
    document = Document(text)
    try:
        tree = parse_tree(text, document.problems)
        _Binder(document).bind(tree, document.config, ())
        document.tree = tree
    except UnreadableError as error:
        document.problems.append(error.problem)
    document.problems.sort(key=lambda problem: problem.span)
    return document


def parse_config(text: str, name: str = "config.pbtxt") -> ModelConfig:
    """Raises RepotoolError for the first fault, under the file name `name`."""
    document = parse_document(text)
    document.require_valid(name)
    return document.config


class _Binder:
    """Fills a message from a tree, by the schema."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def _report(self, code: str, span: Span, message: str, help: str = "", replacement: str | None = None) -> None:
        problem = Problem(code, span, message, help, () if replacement is None else (Edit(*span, replacement),))
        if len(self._document.problems) >= MAX_PROBLEMS:
            raise UnreadableError(problem)
        self._document.problems.append(problem)

    def bind(self, block: Block, message: Message, path: FieldPath) -> None:
        for entry in block.entries:
            field = message.DESCRIPTOR.fields_by_name.get(entry.name) or self._guess_field(entry, message, path)
            if field is None:
                continue
            here = (*path, field.name)
            if self._is_batcher_of_ensemble(entry, field, block):
                continue
            if self._is_taken(entry, message, field) or not self._has_right_form(entry, field):
                self._document.lost.add(here)
                continue
            is_plain = field.message_type is None and (entry.brackets or entry.values)
            span = (entry.brackets or entry.values[0].span) if is_plain else entry.name_span
            self._document.spans.setdefault(here, span)
            for value in entry.values:
                if isinstance(value, Block):
                    self._bind_block(entry, value, message, field, here)
                else:
                    self._bind_scalar(value, message, field, here)

    def _guess_field(self, entry: FieldEntry, message: Message, path: FieldPath) -> Field | None:
        """Report an unknown name. Returns the field that it surely stands for."""
        if not entry.name:  # A placeholder, which may stand for any fields.
            self._document.lost.add((*path, ""))
            return None
        fields = message.DESCRIPTOR.fields_by_name
        ranked = nearest(entry.name, fields)
        typos = [name for name in ranked[:2] if is_typo(entry.name, name)]
        home = _home_of(entry.name)
        sure = typos == ranked[:1] != [] and (not home or entry.name.rstrip("s") == typos[0].rstrip("s"))
        help = f"It belongs {home}." if home and not sure else did_you_mean(entry.name, fields)
        where = next((f"'{part}'" for part in reversed(path) if isinstance(part, str)), "a config")
        message_text = f"'{entry.name[:60]}' is not a field of {where}."
        self._report("unknown-field", entry.name_span, message_text, help, ranked[0] if sure else None)
        if not sure:
            self._document.lost.add((*path, near_miss(entry.name, fields) or entry.name))
        return fields[ranked[0]] if sure else None

    def _is_batcher_of_ensemble(self, entry: FieldEntry, field: Field, block: Block) -> bool:
        """Whichever of the two comes first, it is the batcher that must go."""
        is_batcher = field.name in ("dynamic_batching", "sequence_batching")
        if not is_batcher or all(each.name != "ensemble_scheduling" for each in block.entries):
            return False
        message = f"An ensemble has no {field.name} of its own: each step goes through its member's scheduler."
        self._report("duplicate-field", entry.name_span, message, f"Move {field.name} to the members' configs.")
        return True

    def _is_taken(self, entry: FieldEntry, message: Message, field: Field) -> bool:
        if not is_repeated(field) and is_set(message, field):
            in_map = is_map_entry(message.DESCRIPTOR)
            help = "Give each key and value a block of its own." if in_map else "Keep one of the two."
            self._report("duplicate-field", entry.name_span, f"{field.name} is given twice.", help)
            return True
        if field.containing_oneof and (rival := message.WhichOneof(field.containing_oneof.name)):
            help = "Keep one."
            if {field.name, rival} == {"dynamic_batching", "sequence_batching"}:
                help = "Keep one. For a model with state, that is sequence_batching, whose `oldest` forms batches too."
            self._report("duplicate-field", entry.name_span, f"{field.name} and {rival} exclude each other.", help)
            return True
        return False

    def _has_right_form(self, entry: FieldEntry, field: Field) -> bool:
        name, wants_block = field.name, field.message_type is not None
        if entry.brackets and not is_repeated(field):
            help = f"Write {name} {{ ... }}." if wants_block else "Remove the brackets."
            self._report("invalid-value", entry.brackets, f"{name} takes one value, not a list.", help)
            return False
        for value in entry.values:
            if isinstance(value, Scalar) and value.kind == "placeholder":
                return False
            if isinstance(value, Block) != wants_block:
                inner = (
                    f"{name} {{ {field.message_type.fields[0].name}: ... }}" if _has_fields(field) else f"{name} {{ }}"
                )
                message = f"{name} takes {'a block' if wants_block else 'a plain value, not a block'}."
                self._report("invalid-value", value.span, message, f"Write {inner if wants_block else name + ': ...'}")
                return False
        if not wants_block and not entry.has_colon:
            gap = Span(entry.name_span.end, entry.name_span.end)
            self._report("syntax-error", gap, f"A colon is missing after {name}.", f"Write {name}: ...", ":")
        return True

    def _bind_scalar(self, scalar: Scalar, message: Message, field: Field, path: FieldPath) -> None:
        value = self._read(scalar, field)
        if value is None:
            self._document.lost.add(path)
        elif is_repeated(field):
            values = getattr(message, field.name)
            self._document.spans[(*path, len(values))] = scalar.span
            values.append(value)
        else:
            self._document.spans[path] = scalar.span
            setattr(message, field.name, value)

    def _read(self, scalar: Scalar, field: Field) -> Value | None:
        try:
            return read_scalar(field, scalar)
        except BadValueError as error:
            self._report("invalid-value", scalar.span, error.message, error.help, error.meant)
            return None if error.meant is None else read_scalar(field, scalar_from_text(error.meant, scalar))

    def _bind_block(self, entry: FieldEntry, block: Block, message: Message, field: Field, path: FieldPath) -> None:
        target = getattr(message, field.name)
        head = Span(block.span.start, block.span.start + 1) if entry.brackets else entry.name_span
        if is_map(field):
            self._bind_pair(block, target, field, path, head)
        elif is_repeated(field):
            self._document.spans[(*path, len(target))] = head
            self.bind(block, target.add(), (*path, len(target) - 1))
        else:
            target.SetInParent()
            self.bind(block, target, path)

    def _bind_pair(self, block: Block, target: Message, field: Field, path: FieldPath, head: Span) -> None:
        key = pair_key(block, field)
        here = (*path, key)
        if key in target:
            self._document.shadowed.append((here, self._document.span((*here, "key"))))
        self._document.spans[here] = head
        pair = target.GetEntryClass()()
        self.bind(block, pair, here)
        if field.message_type.fields_by_name["value"].message_type:
            target[key].CopyFrom(pair.value)
        else:
            target[key] = pair.value


def pair_key(block: Block, field: Field) -> str | int:
    """The key of one entry of the map `field`."""
    key_field = field.message_type.fields_by_name["key"]
    key: str | int = key_field.default_value
    for entry in block.entries:
        if entry.name == "key" and entry.values and isinstance(scalar := entry.values[0], Scalar):
            try:
                found = read_scalar(key_field, scalar)
            except BadValueError:
                found = scalar.parts[0] if isinstance(key, str) and scalar.kind == "name" else key
            key = key or (found if isinstance(found, str) else int(found))
    return key


def _has_fields(field: Field) -> bool:
    return field.message_type is not None and len(field.message_type.fields) > 0


def _home_of(name: str) -> str | None:
    """Where in a config a field of this name may stand, if anywhere."""
    queue = deque([(ModelConfig.DESCRIPTOR, "")])
    while queue:
        descriptor, opening = queue.popleft()
        if name in descriptor.fields_by_name:
            return f"inside {opening}...{' }' * opening.count('{')}" if opening else "at the top level"
        queue += [
            (child.message_type, f"{opening}{child.name} {{ ") for child in descriptor.fields if child.message_type
        ]
    return None

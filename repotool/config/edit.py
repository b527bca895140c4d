"""Change a config's text as little as possible, so that it holds another config. Comments and layout stay."""

from collections.abc import Sequence

from repotool.config.document import pair_key, parse_document
from repotool.config.render import INDENT, block_lines, field_lines, list_text, ordered_fields, pair_lines, scalar_text
from repotool.config.schema import Field, Message, ModelConfig, is_map, is_repeated, is_set
from repotool.config.syntax import Block, FieldEntry
from repotool.config.text import Edit, Span, apply_edits, line_end, line_start


def rewrite_config(text: str, wanted: ModelConfig) -> str:
    """Raises RepotoolError if `text` doesn't parse. Only comments inside a removed block are lost."""
    document = parse_document(text)
    document.require_valid("config.pbtxt")
    assert document.tree is not None
    editor = _Editor(text, document.tree)
    editor.change_message(document.tree, document.config, wanted)
    return apply_edits(text, editor.edits())


class _Editor:
    def __init__(self, text: str, root: Block) -> None:
        self._text = text
        self._root = root
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._edits: list[Edit] = []
        self._removed: list[Span] = []

    def edits(self) -> list[Edit]:
        return [*self._edits, *map(self._removal, self._removed)]

    def change_message(self, block: Block, old: Message, new: Message) -> None:
        added: list[str] = []
        for field in ordered_fields(old):
            before, after = getattr(old, field.name), getattr(new, field.name)
            if is_set(old, field) == is_set(new, field) and before == after:
                continue
            entries = [entry for entry in block.entries if entry.name == field.name]
            if not is_set(new, field) and field.name not in ("max_batch_size", "shape"):
                self._remove_entries(entries)
            elif not entries:
                added += [""] if block is self._root and field.message_type is not None else []
                added += field_lines(new, field, {}, ())
            elif field.message_type is None:
                self._change_scalars(entries, field, before, after)
            elif is_map(field):
                self._change_map(entries, field, before, after)
            elif is_repeated(field):
                self._change_items(entries, before, after)
            else:
                self.change_message(_blocks(entries)[0], before, after)
        if added:
            self._add_fields(block, added)

    def _change_scalars(self, entries: list[FieldEntry], field: Field, before: Message, after: Message) -> None:
        values = [value for entry in entries for value in entry.values]
        if not is_repeated(field):
            self._edits.append(Edit(*values[-1].span, scalar_text(field, after)))
        elif len(before) == len(after):
            changed = [(value, new) for value, old, new in zip(values, before, after, strict=True) if old != new]
            self._edits += [Edit(*value.span, scalar_text(field, new)) for value, new in changed]
        elif after and (dropped := _dropped(before, after)):
            self._remove_values(entries, dropped)
        else:
            span = entries[0].brackets or values[0].span
            text = list_text(field, after)
            is_tight = self._text[span.start] == "[" and self._text[span.start + 1] not in " \t\r\n]"
            self._edits.append(Edit(*span, f"[{text[2:-2]}]" if is_tight else text))
            self._remove_entries(entries[1:])

    def _change_items(self, entries: list[FieldEntry], before: Message, after: Message) -> None:
        if dropped := _dropped(before, after):
            self._remove_values(entries, dropped)
            return
        for block, old, new in zip(_blocks(entries), before, after, strict=False):
            self.change_message(block, old, new)
        self._remove_values(entries, set(range(len(after), len(before))))
        self._append(entries[-1], [block_lines(item, {}, ()) for item in after[len(before) :]])

    def _change_map(self, entries: list[FieldEntry], field: Field, before: Message, after: Message) -> None:
        blocks = _blocks(entries)
        keys = [pair_key(block, field) for block in blocks]
        self._remove_values(entries, {index for index, key in enumerate(keys) if key not in after})
        pair = after.GetEntryClass()
        for key, block in dict(zip(keys, blocks, strict=True)).items():
            if key in after:
                self.change_message(block, pair(key=key, value=before[key]), pair(key=key, value=after[key]))
        added = [pair_lines(field, key, after[key]) for key in sorted(after) if key not in before]
        self._append(entries[-1], added, into_list=all(key in after for key in keys))

    def _append(self, entry: FieldEntry, items: list[list[str]], into_list: bool = True) -> None:
        """Add blocks after the last of `entry`, in the form that it has."""
        if entry.brackets and entry.values and into_list:
            last = entry.values[-1].span
            text = "".join(f",{self._after(last.start, lines)}" for lines in items)
            self._edits.append(Edit(last.end, last.end, text))
        else:
            fields = [[f"{entry.name} {lines[0]}", *lines[1:]] for lines in items]
            text = "".join(self._after(entry.name_span.start, lines) for lines in fields)
            self._edits.append(Edit(entry.end, entry.end, text))

    def _add_fields(self, block: Block, lines: list[str]) -> None:
        if block is self._root:
            unfinished = self._text and not self._text.endswith("\n")
            lines = ([""] if unfinished else []) + (lines if self._text else lines[not lines[0] :])
            self._edits.append(Edit(block.span.end, block.span.end, self._newline.join([*lines, ""])))
            return
        closer = block.span.end - 1
        if self._starts_line(closer):
            first = block.entries[0].name_span.start if block.entries else None
            indent = self._indent(first) if first and self._starts_line(first) else self._indent(closer) + INDENT
            start = line_start(self._text, closer)
            self._edits.append(Edit(start, start, "".join(indent + line + self._newline for line in lines)))
        elif block.entries:
            space = "" if self._text[closer - 1] == " " else " "
            self._edits.append(Edit(closer, closer, f"{space}{' '.join(line.strip() for line in lines)} "))
        else:
            indent = self._newline + self._indent(closer)
            text = "".join(indent + INDENT + line for line in lines) + indent
            self._edits.append(Edit(block.span.start + 1, closer, text))

    def _after(self, sibling: int, lines: list[str]) -> str:
        """`lines`, to follow what starts at `sibling`: on lines of their own if it has one."""
        if self._starts_line(sibling):
            return "".join(self._newline + self._indent(sibling) + line for line in lines)
        return " " + " ".join(line.strip() for line in lines)

    def _remove_entries(self, entries: list[FieldEntry]) -> None:
        self._removed += [Span(entry.name_span.start, entry.end) for entry in entries]

    def _remove_values(self, entries: list[FieldEntry], indices: set[int]) -> None:
        """`indices` count through the values of all the entries."""
        offset = 0
        for entry in entries:
            kept = [index for index in range(len(entry.values)) if offset + index not in indices]
            offset += len(entry.values)
            if entry.values and not kept:
                self._remove_entries([entry])
                continue
            for index, value in enumerate(entry.values):
                span = None if index in kept else value.span
                comma = entry.commas[index] if index < len(entry.commas) and index not in kept[:-1] else None
                touching = span and comma and span.end == comma.start
                self._removed += (
                    [Span(span.start, comma.end)] if touching and span and comma else filter(None, (span, comma))
                )

    def _removal(self, span: Span) -> Edit:
        """Take the spaces after `span` too, and its lines if nothing else is on them."""
        text, (start, end) = self._text, span
        rest = text[end : line_end(text, end)]
        if self._starts_line(start) and not rest.strip() and not self._has_insertion(end):
            return Edit(line_start(text, start), min(end + len(rest) + 1, len(text)), "")
        spaces = len(rest) - len(rest.lstrip(" ")) if text[start - 1 : start] in " [{\n" else 0
        # Something must stay between the neighbours, lest they run together.
        return Edit(start, end + spaces, " " if text[start - 1 : start].isalnum() and rest[:1].isalnum() else "")

    def _has_insertion(self, offset: int) -> bool:
        return any(edit.start == offset and edit.text and offset < len(self._text) for edit in self._edits)

    def _starts_line(self, offset: int) -> bool:
        return not self._text[line_start(self._text, offset) : offset].strip()

    def _indent(self, offset: int) -> str:
        line = self._text[line_start(self._text, offset) : offset]
        return line[: len(line) - len(line.lstrip())]


def _blocks(entries: list[FieldEntry]) -> list[Block]:
    return [value for entry in entries for value in entry.values if isinstance(value, Block)]


def _dropped(before: Sequence[object], after: Sequence[object]) -> set[int]:
    """The indices whose removal turns `before` into `after`; empty if removals alone can't."""
    dropped, matched = set(), 0
    for index, item in enumerate(before):
        if matched < len(after) and item == after[matched]:
            matched += 1
        else:
            dropped.add(index)
    return dropped if matched == len(after) else set()

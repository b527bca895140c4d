"""A config as text, laid out as in Triton's documentation."""

from collections.abc import Iterator, Mapping

from repotool.config.schema import Field, FieldPath, Message, ModelConfig, is_map, is_repeated, is_set

INDENT = "  "
Comments = Mapping[FieldPath, str]
_ESCAPES = {ord('"'): '\\"', ord("\\"): "\\\\", **{code: f"\\{code:03o}" for code in (*range(32), 127)}, 10: "\\n"}
# People put these first, whatever the order of the schema.
_LEADING = ("name", "platform", "backend", "runtime", "default_model_filename", "max_batch_size", "count")


def render_config(config: ModelConfig, comments: Comments | None = None) -> str:
    """`comments` go above the fields that they name; the one under `()` heads the file."""
    comments = comments or {}
    lines = [*_comment_lines(comments, ()), ""] if () in comments else []
    after_block = False
    for field in ordered_fields(config):
        # A config is clearer with its batch size said, even when that is the default.
        if is_set(config, field) or field.name == "max_batch_size":
            is_block = field.message_type is not None
            if (is_block or after_block) and lines and lines[-1]:
                lines.append("")
            lines += field_lines(config, field, comments, ())
            after_block = is_block
    return "\n".join(lines) + "\n"


def render_field(message: Message, name: str) -> str:
    """One field, without a final newline; empty where it is not set."""
    field = message.DESCRIPTOR.fields_by_name[name]
    return "\n".join(field_lines(message, field, {}, ())) if is_set(message, field) else ""


def ordered_fields(message: Message) -> list[Field]:
    leading = _LEADING if message.DESCRIPTOR.name in ("ModelConfig", "ModelInstanceGroup") else ("name",)
    return sorted(message.DESCRIPTOR.fields, key=lambda f: leading.index(f.name) if f.name in leading else len(leading))


def scalar_text(field: Field, value: object) -> str:
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return str(field.enum_type.values_by_number[value].name)
    if field.type == field.TYPE_FLOAT:
        return f"{value:.9g}"
    return str(value).lower()


def list_text(field: Field, values: Message) -> str:
    return f"[ {', '.join(scalar_text(field, value) for value in values)} ]" if values else "[ ]"


def field_lines(message: Message, field: Field, comments: Comments, parent: FieldPath) -> Iterator[str]:
    path, value = (*parent, field.name), getattr(message, field.name)
    yield from _comment_lines(comments, path)
    if field.message_type is None:
        yield f"{field.name}: {list_text(field, value) if is_repeated(field) else scalar_text(field, value)}"
    elif is_map(field):
        for key in sorted(value):
            yield from _comment_lines(comments, (*path, key))
            yield from _prefixed(f"{field.name} ", pair_lines(field, key, value[key]))
    elif is_repeated(field):
        yield f"{field.name} ["
        for index, item in enumerate(value):
            lines = [*_comment_lines(comments, (*path, index)), *block_lines(item, comments, (*path, index))]
            lines[-1] += "," if index < len(value) - 1 else ""
            yield from (INDENT + line for line in lines)
        yield "]"
    else:
        yield from _prefixed(f"{field.name} ", block_lines(value, comments, path))


def block_lines(message: Message, comments: Comments, path: FieldPath) -> list[str]:
    lines = [
        line
        for field in ordered_fields(message)
        if is_set(message, field) or _is_worth_saying(message, field)
        for line in field_lines(message, field, comments, path)
    ]
    if message.DESCRIPTOR.name in ("ModelTensorReshape", "ModelParameter") and len(lines) == 1:
        return [f"{{ {lines[0]} }}"]
    return ["{", *(INDENT + line for line in lines), "}"] if lines else ["{ }"]


def pair_lines(field: Field, key: object, value: Message) -> list[str]:
    """One entry of the map `field`, from its opening brace."""
    key_field, value_field = field.message_type.fields
    if value_field.message_type is None:
        return [f"{{ key: {scalar_text(key_field, key)} value: {scalar_text(value_field, value)} }}"]
    lines = [f"key: {scalar_text(key_field, key)}", *_prefixed("value ", block_lines(value, {}, ()))]
    return ["{", *(INDENT + line for line in lines), "}"]


def _is_worth_saying(message: Message, field: Field) -> bool:
    """Defaults that a reader would miss."""
    owner = message.DESCRIPTOR.name
    return field.name == "shape" or (field.name == "kind" and owner in ("Control", "BatchInput", "BatchOutput"))


def _prefixed(prefix: str, lines: list[str]) -> list[str]:
    return [prefix + lines[0], *lines[1:]]


def _comment_lines(comments: Comments, path: FieldPath) -> list[str]:
    return [f"# {line}".replace("\0", " ").rstrip() for line in comments.get(path, "").splitlines()]

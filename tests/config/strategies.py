"""Random configs, and random ways to write them down."""

from hypothesis import strategies as st

from repotool.config import ModelConfig
from repotool.config.render import scalar_text
from repotool.config.schema import is_map, is_repeated, is_set

_WORDS = ["", "a", "b", 'quo"te', "back\\slash", "line\nbreak", "caf\u00e9 \U0001f680", "# no comment", "}"]


def any_value(field, chance):
    if field.enum_type:
        return chance.choice(field.enum_type.values).number
    if field.type == field.TYPE_STRING:
        return chance.choice(_WORDS)
    if field.type == field.TYPE_BOOL:
        return chance.random() < 0.7
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return chance.choice([0, 1, 0.1, -2.5e-7])
    return chance.choice([0, 1, 7, 2**31 - 1, 3 if field.type in (field.TYPE_UINT32, field.TYPE_UINT64) else -1])


def scramble(message, chance, share):
    """Set, change or clear about `share` of the fields, at every depth."""
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        if chance.random() > share:
            continue
        value = getattr(message, field.name)
        if is_set(message, field) and chance.random() < 0.2:
            message.ClearField(field.name)
        elif is_map(field):
            key_field, value_field = field.message_type.fields
            for key in [any_value(key_field, chance) for _ in range(2)]:
                if key in value and chance.random() < 0.5:
                    del value[key]
                elif value_field.message_type:
                    scramble(value[key], chance, share)
                else:
                    value[key] = any_value(value_field, chance)
        elif is_repeated(field):
            _scramble_list(value, field, chance, share)
        elif field.message_type:
            scramble(value, chance, share)
        else:
            setattr(message, field.name, any_value(field, chance))
    return message


def _scramble_list(values, field, chance, share):
    for _ in range(chance.randint(1, 3)):
        if values and chance.random() < 0.4:
            del values[chance.randrange(len(values))]
        elif field.message_type:
            scramble(chance.choice(list(values)) if values and chance.random() < 0.4 else values.add(), chance, share)
        else:
            values.insert(chance.randint(0, len(values)), any_value(field, chance))


def tokens_of(message, chance):
    """One of the many spellings that the text format allows."""
    fields = [field for field in message.DESCRIPTOR.fields if is_set(message, field)]
    for field in chance.sample(fields, len(fields)):
        value = getattr(message, field.name)
        if is_map(field):
            values = [value.GetEntryClass()(key=key, value=value[key]) for key in sorted(value)]
        else:
            values = list(value) if is_repeated(field) else [value]
        spelled = [_value_tokens(field, each, chance) for each in values]
        if is_repeated(field) and chance.random() < 0.5:
            spelled = [["[", *[token for each in spelled for token in (",", *each)][1:], "]"]]
        for each in spelled:
            yield from [field.name, *[":"] * (not field.message_type or chance.random() < 0.3), *each]
            yield from chance.choice([[], [], [], [","], [";"]])


def _value_tokens(field, value, chance):
    if field.message_type:
        opener, closer = chance.choice(["{}", "{}", "<>"])
        return [opener, *tokens_of(value, chance), closer]
    return [hex(value) if type(value) is int and chance.random() < 0.2 else scalar_text(field, value)]


def joined(tokens, chance):
    gaps = chance.choice([[" "], [" ", "\n"], [" ", " ", "\n  ", "\t", " # note\n"], [" ", "\r\n"], ["", " "]])
    text = ""
    for token in tokens:
        gap = chance.choice(gaps)
        text += (gap or " " * (text[-1:].isalnum() and token[0] not in "{}[]<>:,;")) + token
    return text + chance.choice(["", "\n", " # the end"])


randoms = st.randoms(use_true_random=True)  # Seeded by hypothesis.


def any_config(chance):
    return scramble(ModelConfig(), chance, 0.35)

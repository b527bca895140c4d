"""What clients rely on besides the answers: names, types, shapes and labels. Widening any of it breaks nobody."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from analyzer.golden.cases import Labels
from perf.workload import ModelInterface
from repotool.tensors.spec import TensorSpec, format_shape, shape_fits


def find_breaks(recorded: ModelInterface, served: ModelInterface) -> list[str]:
    """How a client of the recorded model would fail on the served one."""
    breaks = [
        *_tensor_breaks("input", recorded.inputs, served.inputs),
        *_tensor_breaks("output", recorded.outputs, served.outputs),
    ]
    was_optional = {spec.name: spec.optional for spec in recorded.inputs}
    renamed = _renamings(recorded.inputs, served.inputs).values()
    if served.max_batch_size is None:  # The server gives no config, so the rest can't be told.
        return breaks
    for spec in served.inputs:
        if not spec.optional and was_optional.get(spec.name, True) and spec.name not in renamed:
            breaks.append(f"Input {spec.name!r} is now required, and clients may not send it.")
    if recorded.max_batch_size is not None and 0 < served.max_batch_size < _most_rows(recorded):
        before = recorded.max_batch_size or "any number"
        breaks.append(f"A request may now hold {served.max_batch_size} rows at most, down from {before}.")
    if served.stateful != recorded.stateful:
        breaks.append(f"Requests {'now' if served.stateful else 'no longer'} belong to sequences.")
    if served.decoupled != recorded.decoupled:
        breaks.append(f"Answers {'now' if served.decoupled else 'no longer'} come as a stream.")
    return breaks


def as_variant_of(recorded: ModelInterface, served: ModelInterface) -> ModelInterface:
    """The recorded contract, with what another build is free to change: widths of types, and the batch limit."""

    def retyped(specs: Sequence[TensorSpec], others: Sequence[TensorSpec]) -> list[TensorSpec]:
        types = {other.name: other.datatype for other in others}
        pairs = ((spec, types.get(spec.name, spec.datatype)) for spec in specs)
        return [
            replace(spec, datatype=new)
            if (new.is_float and spec.datatype.is_float) or (new.is_integer and spec.datatype.is_integer)
            else spec
            for spec, new in pairs
        ]

    inputs, outputs = retyped(recorded.inputs, served.inputs), retyped(recorded.outputs, served.outputs)
    return replace(recorded, inputs=inputs, outputs=outputs, max_batch_size=None)


def label_changes(recorded: Labels, served: Labels) -> Iterator[str]:
    for name, labels in recorded.items():
        now = served.get(name)
        if now is None:
            yield f"Output {name!r} no longer has labels."
        elif len(now) != len(labels):
            yield f"Output {name!r} has {len(now)} classes, and had {len(labels)}."
        elif changed := [index for index, label in enumerate(labels) if now[index] != label]:
            first = changed[0]
            yield (
                f"{len(changed)} of the {len(labels)} labels of {name!r} have changed: "
                f"class {first} is {now[first]!r}, and was {labels[first]!r}."
            )


def _most_rows(interface: ModelInterface) -> float:
    if interface.max_batch_size:
        return interface.max_batch_size
    first_sizes = [spec.shape[0] for spec in interface.inputs if spec.shape and spec.shape[0] > 0]
    return min(first_sizes, default=math.inf)


def _renamings(recorded: Sequence[TensorSpec], served: Sequence[TensorSpec]) -> dict[str, str]:
    """A tensor that has gone, paired with a new one of its type and shape."""
    old_names, new_names = {spec.name for spec in recorded}, {spec.name for spec in served}
    added, pairs = [spec for spec in served if spec.name not in old_names], {}
    for gone in (spec for spec in recorded if spec.name not in new_names):
        if like := next((spec for spec in added if replace(spec, name=gone.name) == gone), None):
            added.remove(like)
            pairs[gone.name] = like.name
    return pairs


def _tensor_breaks(side: str, recorded: Sequence[TensorSpec], served: Sequence[TensorSpec]) -> Iterator[str]:
    by_name, renamed = {spec.name: spec for spec in served}, _renamings(recorded, served)
    for old in recorded:
        subject, new = f"{side.title()} {old.name!r}", by_name.get(old.name)
        if new is None:
            yield f"{subject} is now named {renamed[old.name]!r}." if old.name in renamed else f"{subject} is gone."
            continue
        if new.datatype is not old.datatype:
            yield f"{subject} is now {new.datatype}, and was {old.datatype}."
        # All that was accepted must still be, and nothing may come back that could not before.
        if not (shape_fits(old.shape, new.shape) if side == "input" else shape_fits(new.shape, old.shape)):
            yield f"{subject} now has shape {format_shape(new.shape)}, and had {format_shape(old.shape)}."

"""Joining models into a pipeline: an input is fed by an earlier output of its name, or by the only one that fits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from repotool.errors import RepotoolError
from repotool.spelling import did_you_mean
from repotool.tensors.spec import VARIABLE, TensorSpec, format_shape

# Two steps that both call a tensor INPUT0 don't mean the same tensor by it.
_GENERIC_NAME = re.compile(r"(?i)(input|in|x)[_:]*\d*")


@dataclass(frozen=True)
class ScaffoldStep:
    model: str
    inputs: Sequence[TensorSpec]  # Shapes as on the wire, batch axis included.
    outputs: Sequence[TensorSpec]
    input_map: dict[str, str] = field(default_factory=dict)  # From the model's names to the pipeline's.
    output_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Pipeline:
    steps: Sequence[ScaffoldStep]
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    notes: Sequence[str]


@dataclass
class _AvailableTensor:
    """A tensor that a later step can be fed."""

    label: str  # STEP.OUTPUT, or the name of one of the pipeline's inputs.
    spec: TensorSpec
    name: str  # In the pipeline.
    is_output: bool
    is_used: bool = False


def wire(steps: Sequence[ScaffoldStep], connections: Mapping[str, str]) -> Pipeline:
    """`connections` maps STEP.INPUT to STEP.OUTPUT, or to a name for an input of the pipeline."""
    targets = [f"{step.model}.{spec.name}" for step in steps for spec in step.inputs]
    for target in connections:
        if target not in targets:
            raise RepotoolError(f"--connect names {target!r}, which is no step's input.", did_you_mean(target, targets))
    wiring = _Wiring(connections)
    wired = [wiring.add(step, steps[index + 1 :]) for index, step in enumerate(steps)]
    return Pipeline(
        wired,
        [replace(source.spec, name=source.name) for source in wiring.sources if not source.is_output],
        [replace(source.spec, name=source.name) for source in wiring.sources if not source.is_used],
        wiring.notes,
    )


class _Wiring:
    def __init__(self, connections: Mapping[str, str]) -> None:
        self.sources: list[_AvailableTensor] = []
        self.notes: list[str] = []
        self._connections = connections

    def add(self, step: ScaffoldStep, later: Sequence[ScaffoldStep]) -> ScaffoldStep:
        fed = {spec.name: source for spec in step.inputs if (source := self._named_source(step, spec))}
        for source in fed.values():
            source.is_used = True
        open_inputs = [spec for spec in step.inputs if spec.name not in fed and not spec.optional]
        fed |= self._typed_sources(step, open_inputs, later)
        if any(source.is_output for source in self.sources) and not any(source.is_output for source in fed.values()):
            self.notes.append(f"No earlier output fits an input of {step.model}, so it runs beside the other steps.")
        for spec in step.inputs:
            source = fed.get(spec.name) or self._new_source(step, spec, spec.name, is_output=False)
            source.is_used = True
            source.spec = source.spec if source.is_output else _narrowed(source.spec, spec)
            fed[spec.name] = source
        produced = {spec.name: self._new_source(step, spec, spec.name, is_output=True) for spec in step.outputs}
        return replace(
            step,
            input_map={name: source.name for name, source in fed.items()},
            output_map={name: source.name for name, source in produced.items()},
        )

    def _new_source(self, step: ScaffoldStep, spec: TensorSpec, name: str, *, is_output: bool) -> _AvailableTensor:
        label = f"{step.model}.{spec.name}" if is_output else name
        while any(source.name == name for source in self.sources):
            name = f"{step.model}_{name}"
        self.sources.append(_AvailableTensor(label, spec, name, is_output))
        return self.sources[-1]

    def _named_source(self, step: ScaffoldStep, spec: TensorSpec) -> _AvailableTensor | None:
        target = f"{step.model}.{spec.name}"
        newest_first = self.sources[::-1]
        if target in self._connections:
            source = self._connected_source(step, spec, self._connections[target])
        else:
            namesakes = [source for source in newest_first if source.spec.name.lower() == spec.name.lower()]
            shared = [source for source in namesakes if _fits(source.spec, spec) and not _is_generic(spec)]
            found = [source for source in namesakes if source.is_output] or shared
            if not found:
                return None
            source = found[0]
        if not _fits(source.spec, spec):
            raise RepotoolError(
                f"{target} takes {_describe(spec)}, but {source.label} is {_describe(source.spec)}.",
                f"Make the two agree, or feed it something else with --connect {target}=STEP.OUTPUT.",
            )
        return source

    def _connected_source(self, step: ScaffoldStep, spec: TensorSpec, label: str) -> _AvailableTensor:
        if source := next((source for source in self.sources[::-1] if source.label == label), None):
            return source
        if "." in label:
            help = did_you_mean(label, [source.label for source in self.sources if source.is_output])
            raise RepotoolError(f"--connect names {label!r}, which is no output of a step before {step.model}.", help)
        return self._new_source(step, spec, label, is_output=False)

    def _typed_sources(
        self, step: ScaffoldStep, inputs: Sequence[TensorSpec], later: Sequence[ScaffoldStep]
    ) -> dict[str, _AvailableTensor]:
        """A guess is made only where there is no other: swapped tensors load, and give wrong answers."""
        awaited = {spec.name for other in later for spec in other.inputs if not _is_generic(spec)}
        spare = [source for source in self.sources if not source.is_used and source.spec.name not in awaited]
        chosen = {}
        for spec in inputs:
            fitting = [source for source in spare if _fits(source.spec, spec)]
            if not fitting:
                continue
            if fitting[1:] or sum(_fits(fitting[0].spec, other) for other in inputs) > 1:
                labels = " or ".join(source.label for source in fitting)
                raise RepotoolError(
                    f"Names and types don't settle whether {step.model}.{spec.name} is fed by {labels}.",
                    f"Say which: --connect {step.model}.{spec.name}={fitting[0].label}. "
                    "A plain name after the = makes it an input of the whole.",
                )
            chosen[spec.name] = fitting[0]
            self.notes.append(f"{step.model}.{spec.name} is fed by {fitting[0].label}, the only output that fits it.")
        return chosen


def _is_generic(spec: TensorSpec) -> bool:
    return _GENERIC_NAME.fullmatch(spec.name) is not None


def _fits(source: TensorSpec, target: TensorSpec) -> bool:
    if source.datatype is not target.datatype or len(source.shape) != len(target.shape):
        return False
    return all(one == other or VARIABLE in (one, other) for one, other in zip(source.shape, target.shape, strict=True))


def _narrowed(shared: TensorSpec, spec: TensorSpec) -> TensorSpec:
    """An input of the pipeline must suit every step that it feeds."""
    shape = tuple(max(sizes) for sizes in zip(shared.shape, spec.shape, strict=True))
    return replace(shared, shape=shape, optional=shared.optional and spec.optional)


def _describe(spec: TensorSpec) -> str:
    return f"{spec.datatype} {format_shape(spec.shape)}"

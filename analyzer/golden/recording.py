"""Making a model's goldens: its answers, how to compare them, and its contract."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from analyzer.checks.result import Check
from analyzer.checks.server import ModelServer, Served
from analyzer.golden.batches import play_in_batches
from analyzer.golden.cases import Case, Goldens, expected_tensors
from analyzer.golden.checking import check_batches
from analyzer.golden.noise import fit_to_noise
from analyzer.golden.playing import fetch_labels, play_alone
from analyzer.golden.requests import DEFAULT_COUNT, RequestOptions, cases_from_file, synthetic_cases
from analyzer.golden.rules import OutputRule, applicable, complete_rules
from analyzer.subject import table_sizes
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import encode_tensor

_REPEATS = 2
# Unless a count is given, a model with large tensors gets fewer cases.
_USUAL_BYTES = 1 << 20
_FEWEST_CASES = 4


class UnrecordableError(RepotoolError):
    """The model gives no answer worth keeping to these requests."""


@dataclass(frozen=True)
class Recording:
    goldens: Goldens
    notes: Sequence[str]
    in_batches: Check


def record(
    server: ModelServer,
    served: Served,
    choice: RequestOptions | None,
    old: Goldens | None,
    options: Mapping[str, OutputRule],
) -> Recording:
    """Without a `choice`, the requests of `old` are sent again."""
    outputs = served.interface.outputs
    given = _kept_rules(old, served, same_requests=choice is None) | applicable(options, outputs)
    if choice is None:
        assert old is not None
        help = "Fix the file's requests, or record new ones with --fresh."
        cases = [_answered(served, _retyped(case, served), given, help) for case in old.cases]
    else:
        cases = _new_cases(server, served, choice, given)
    repeats = [(case, play_alone(served, case)) for case in cases * _REPEATS]
    batched = play_in_batches(server, served, cases)
    rules, notes = complete_rules(given, expected_tensors(cases)), []
    for spec in (spec for spec in outputs if spec.name in rules and given.get(spec.name, OutputRule()).is_blank):
        # Where a stream is cut into responses depends on timing.
        is_text = served.interface.decoupled and spec.datatype is DataType.BYTES
        default = OutputRule(text=True) if is_text else rules[spec.name]
        rules[spec.name], note = fit_to_noise(spec.name, default, repeats, batched.answers)
        notes += [note] if note else []
    if all(rule.ignore for rule in rules.values()):
        raise UnrecordableError(
            f"{served.name!r} has no output that stays the same from run to run.",
            "Turn its sampling off or fix its seed, or choose a comparison with --compare.",
        )
    rules = {spec.name: rules[spec.name] for spec in outputs if spec.name in rules}
    variant_rules = _suitable(old.variant_rules, served) if old else {}
    goldens = Goldens(cases, served.interface, fetch_labels(served, cases[0]), rules, variant_rules, server.describe())
    return Recording(goldens, notes, check_batches(served, batched, rules, len(cases)))


def _suitable(rules: Mapping[str, OutputRule], served: Served) -> dict[str, OutputRule]:
    types = {spec.name: spec.datatype for spec in served.interface.outputs}
    return {name: rule for name, rule in rules.items() if name in types and rule.suits(types[name])}


def _kept_rules(old: Goldens | None, served: Served, *, same_requests: bool) -> dict[str, OutputRule]:
    """The user may have chosen them. A plain tolerance belongs to the values and the type that it was set for."""
    if old is None:
        return {}
    before = {spec.name: spec.datatype for spec in (old.contract or served.interface).outputs}
    retyped = {spec.name for spec in served.interface.outputs if before.get(spec.name) is not spec.datatype}
    return {
        name: rule
        for name, rule in _suitable(old.rules, served).items()
        if (same_requests and name not in retyped) or rule.tests.keys() - {"atol", "rtol"}
    }


def _retyped(case: Case, served: Served) -> Case:
    """With its numbers in the types that the model takes now."""
    types = {spec.name: spec.datatype.dtype for spec in served.interface.inputs if spec.datatype is not DataType.BYTES}
    steps = []
    for step in case.steps:
        numbers = (name for name, array in step.inputs.items() if name in types and array.dtype != object)
        changed = {name: step.inputs[name].astype(types[name]) for name in numbers}
        seeded = {
            name: each.values(DataType.from_dtype(types[name])) for name, each in step.seeded.items() if name in types
        }
        steps.append(replace(step, inputs={**step.inputs, **changed, **seeded}))
    return replace(case, steps=steps)


def _new_cases(
    server: ModelServer, served: Served, choice: RequestOptions, rules: Mapping[str, OutputRule]
) -> list[Case]:
    def take(cases: Iterable[Case], help: str) -> list[Case]:
        taken, size = [], 0
        for case in itertools.islice(cases, choice.count or DEFAULT_COUNT):
            taken.append(_answered(served, case, rules, help))
            size += _stored_size(taken[-1])
            if choice.count is None and size > _USUAL_BYTES and len(taken) >= _FEWEST_CASES:
                break
        return taken

    if choice.path:
        return take(cases_from_file(served.interface, choice), "Check that the data is meant for this model.")
    needed = server.selection.needs[served.name]
    limits = {} if any(model.errors for model in needed) else table_sizes(needed[0], needed)
    help = "Give real inputs with --input-data, or other sizes with --shape."
    try:
        return take(synthetic_cases(served.interface, choice, limits, signed=True), help)
    except UnrecordableError:  # It may take a root or a logarithm.
        return take(synthetic_cases(served.interface, choice, limits, signed=False), help)


def _stored_size(case: Case) -> int:
    inputs = (array for step in case.steps for name, array in step.inputs.items() if name not in step.seeded)
    outputs = (array for arrays in expected_tensors([case]).values() for array in arrays)
    return sum(len(encode_tensor(array)) for array in itertools.chain(inputs, outputs))


def _answered(served: Served, case: Case, rules: Mapping[str, OutputRule], help: str) -> Case:
    answers = play_alone(served, case)
    if error := next((answer.error for answer in answers if answer.error is not None), None):
        raise UnrecordableError(f"{served.name!r} refused {case.name!r}: {error}", help)
    steps = [replace(step, responses=answer.responses) for step, answer in zip(case.steps, answers, strict=True)]
    answered = replace(case, steps=steps)
    for name, arrays in expected_tensors([answered]).items():
        rule = rules.get(name, OutputRule())
        if arrays[0].dtype != object and not (rule.allow_nan or rule.ignore) and any(np.isnan(a).any() for a in arrays):
            raise UnrecordableError(
                f"{served.name!r} answered {case.name!r} with NaN in {name!r}.",
                f"{help} If NaN is right, add --compare {name}:allow_nan.",
            )
    return answered

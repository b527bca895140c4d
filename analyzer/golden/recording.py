"""Making a model's goldens: its answers, how to compare them, and its contract."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from analyzer.checks.result import Check
from analyzer.checks.server import ModelServer, Served
from analyzer.golden.answers import AnswerChecker, has_nan
from analyzer.golden.batch_verdict import check_batches
from analyzer.golden.batches import play_in_batches
from analyzer.golden.cases import Case, Goldens, encoded_size, expected_tensors
from analyzer.golden.choosing import choose_cases
from analyzer.golden.comparing import describe_mismatches
from analyzer.golden.noise import fit_to_noise, fit_to_quantizing, is_quantized
from analyzer.golden.playing import fetch_labels, play_alone
from analyzer.golden.requests import (
    DEFAULT_COUNT,
    RequestOptions,
    case_of_many_rows,
    cases_from_file,
    extreme_cases,
    synthetic_cases,
)
from analyzer.golden.rules import OutputRule, applicable, complete_rules, has_values, toothless_rules
from analyzer.golden.versions import for_older_versions, lost_versions
from analyzer.preprocessing import examples_for
from analyzer.subject import table_sizes
from perf.members import examples_on_server
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType

_REPEATS = 2
# Unless a count is given, a model with large tensors gets fewer cases.
_USUAL_BYTES = 1 << 20
_FEWEST_CASES = 4


class UnrecordableError(RepotoolError):
    """The model gives no answer worth keeping to these requests."""


class _ContradictionError(RepotoolError):
    """An answer has other names, types or shapes than the config."""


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
    from_callers: Iterable[Case],
) -> Recording:
    """Without a `choice`, the requests of `old` are sent again."""
    outputs = served.interface.outputs
    chosen = applicable(options, outputs)
    given = _kept_rules(old, served, same_requests=choice is None) | chosen
    if choice is None:
        assert old is not None
        help, lost = "Fix the file's requests, or record new ones with --fresh.", lost_versions(old, served)
        cases = [
            _answered(served, _retyped(each, served), given, help) for each in old.cases if each.version not in lost
        ]
    else:
        cases = _accepted(served, from_callers, given)
        try:
            cases += _new_cases(server, served, choice, given)
        except UnrecordableError:
            if not cases:
                raise
    if not cases:
        raise UnrecordableError(f"There is no request to send to {served.name!r}.", "Record new ones with --fresh.")
    cases += _of_differing_versions(served, cases, given)
    expected = expected_tensors(cases)
    rules, notes = complete_rules(given, expected), []
    every_case = [*cases, *for_older_versions(served, cases)]
    repeats = [(case, play_alone(served, case)) for case in every_case * _REPEATS]
    batched = play_in_batches(server, served, every_case, AnswerChecker(served.interface, rules))
    together = [*batched.answers, *itertools.chain(*batched.in_rows.values())]
    quantized = cache(lambda: any(map(is_quantized, server.selection.needs[served.name])))  # It reads the files.
    defaults = complete_rules({}, expected_tensors(old.cases)) if old else {}
    for spec in (spec for spec in outputs if spec.name in expected):
        name, note = spec.name, None
        if is_open := given.get(name, OutputRule()).is_blank:
            if served.interface.decoupled and spec.datatype is DataType.BYTES:  # Timing decides where a stream is cut.
                rules[name] = replace(rules[name], exact=False, text=True)
            rules[name], note = fit_to_noise(name, rules[name], repeats, together)
        # The model may have been quantized since. Nobody chose a default tolerance, but `exact` may have been chosen.
        if is_open or (name not in chosen and given[name].atol is not None and given[name] == defaults.get(name)):
            looser, why = fit_to_quantizing(name, rules[name], together)
            if why and quantized():
                rules[name], note = looser, why
        notes += [note] if note else []
    if toothless := next(toothless_rules(rules, expected), None):
        raise RepotoolError(f"In {served.name!r}, {toothless}.", "Choose a stricter comparison with --compare.")
    empty = [name for name, arrays in expected.items() if not has_values(arrays)]
    notes += [f"{name!r} has no values in any case, so only its shape is compared." for name in empty]
    if all(rules[name].ignore or name in empty for name in expected):
        raise UnrecordableError(
            f"{served.name!r} has no output that holds values and stays the same from run to run.",
            "Turn its sampling off or fix its seed, give real inputs with --input-data, or choose a --compare.",
        )
    rules = {spec.name: rules[spec.name] for spec in outputs if spec.name in rules}
    variant_rules = _suitable(old.variant_rules, served) if old else {}
    labels = fetch_labels(served, cases[0])
    goldens = Goldens(cases, served.interface, labels, rules, variant_rules, server.describe(), served.versions)
    return Recording(goldens, notes, check_batches(batched, AnswerChecker(served.interface, rules), len(every_case)))


def _of_differing_versions(served: Served, cases: Sequence[Case], given: Mapping[str, OutputRule]) -> list[Case]:
    """An older version that answers as the newest does needs no cases of its own."""
    checker = AnswerChecker(served.interface, complete_rules(given, expected_tensors(cases)))
    copies = for_older_versions(served, cases)
    differing = {case.version for case in copies if checker.mismatches(case, play_alone(served, case))}
    help = "Fix that version, or stop serving it with version_policy."
    return [_answered(served, case, given, help) for case in copies if case.version in differing]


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
        if (same_requests and name not in retyped) or rule.tests.keys() - {"atol", "rtol", "scaled"}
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


def _accepted(served: Served, cases: Iterable[Case], rules: Mapping[str, OutputRule]) -> list[Case]:
    """Those that the model answers, until they pass the usual size."""
    taken, size = [], 0
    for case in cases:
        with suppress(UnrecordableError):
            taken.append(_answered(served, case, rules, ""))
            size += encoded_size(taken[-1])
        if size > _USUAL_BYTES:
            break
    return taken


def _new_cases(
    server: ModelServer, served: Served, choice: RequestOptions, rules: Mapping[str, OutputRule]
) -> list[Case]:
    model, count = served.interface, choice.count or DEFAULT_COUNT

    def take(cases: Iterable[Case], help: str, extremes: Iterable[Case] = ()) -> list[Case]:
        taken, size = [], 0
        for case in itertools.islice(cases, count):
            taken.append(_answered(served, case, rules, help))
            size += encoded_size(taken[-1], with_seeded=False)
            if choice.count is None and size > _USUAL_BYTES and len(taken) >= _FEWEST_CASES:
                break
        extra = []
        for case in itertools.chain(case_of_many_rows(model, taken), extremes) if taken else ():
            with suppress(UnrecordableError, _ContradictionError):
                if encoded_size(case := _answered(served, case, rules, help), with_seeded=False) <= _USUAL_BYTES:
                    extra.append(case)
        extra = extra[: max(count // 4, count - len(taken))]
        return [*taken[: count - len(extra)], *extra]

    if choice.path:
        folder = server.selection.needs[served.name][0].folder
        preprocess = (
            partial(examples_for, folder) if server.is_ours else partial(examples_on_server, served.client, served.name)
        )
        chosen = choose_cases(cases_from_file(model, choice, preprocess), model, count, choice.seed or 0)
        taken = take(chosen, "Check that the data is meant for this model.")
        return sorted(taken, key=lambda case: (len(case.name), case.name))  # As in the file.
    needed = server.selection.needs[served.name]
    limits = {} if any(each.errors for each in needed) else table_sizes(needed[0], needed)
    help = "Give real inputs with --input-data, or other sizes with --shape."
    extremes = list(extreme_cases(model, choice, limits))
    try:
        return take(synthetic_cases(model, choice, limits, signed=True), help, extremes)
    except UnrecordableError:  # It may take a root or a logarithm.
        return take(synthetic_cases(model, choice, limits, signed=False), help, extremes)


def _answered(served: Served, case: Case, rules: Mapping[str, OutputRule], help: str) -> Case:
    answers = play_alone(served, case)
    if error := next((answer.error for answer in answers if answer.error is not None), None):
        raise UnrecordableError(f"{served.name!r} refused {case.name!r}: {error}", help)
    if faults := describe_mismatches(AnswerChecker(served.interface, rules).contradictions(case, answers)):
        raise _ContradictionError(
            f"{served.name!r} does not answer as its config says. {' '.join(faults)}", "Fix the model or the config."
        )
    steps = [replace(step, responses=answer.responses) for step, answer in zip(case.steps, answers, strict=True)]
    answered = replace(case, steps=steps)
    for name, arrays in expected_tensors([answered]).items():
        rule = rules.get(name, OutputRule())
        if not (rule.allow_nan or rule.ignore) and any(map(has_nan, arrays)):
            raise UnrecordableError(
                f"{served.name!r} answered {case.name!r} with NaN in {name!r}.",
                f"{help} If NaN is right, add --compare {name}:allow_nan.",
            )
    return answered

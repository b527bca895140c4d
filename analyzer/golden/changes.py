"""How new goldens differ from those on file."""

from collections.abc import Iterator
from dataclasses import replace

from analyzer.golden.cases import Case, Goldens, expected_tensors
from analyzer.golden.comparing import compare_case, describe_mismatches
from analyzer.golden.contract import find_breaks, label_changes
from analyzer.golden.rules import complete_rules
from perf.clients.base import Answer
from repotool.tensors.wire import encode_tensor
from repotool.units import counted


def describe_changes(old: Goldens, new: Goldens) -> list[str]:
    """Answers that moved within their tolerance are no change."""
    assert new.contract is not None
    found = [*_contract_changes(old, new), *label_changes(old.labels, new.labels)]
    found += [f"Output {name!r} now has labels." for name in new.labels.keys() - old.labels.keys()]
    if old.versions[:-1] != new.versions[:-1]:
        found.append(
            f"The versions are {', '.join(new.versions)}, and were {', '.join(old.versions) or 'not recorded'}."
        )
    rules = complete_rules(old.rules, expected_tensors(old.cases))
    for name, rule in new.rules.items():
        if name in old.rules and rule not in (rules[name], old.rules[name]):
            found.append(f"{name!r} is compared by {rule}, and was by {old.rules[name]}.")
    before = {case.name: case for case in old.cases}
    pairs = [(before[case.name], case) for case in new.cases if _same_requests(before.get(case.name), case)]
    for verb, side in (("Dropped", old.cases), ("New", new.cases)):
        if len(side) > len(pairs):
            found.append(f"{verb}: {counted(len(side) - len(pairs), 'case')}.")
    if blank := sum(step.responses is None for case, _ in pairs for step in case.steps):
        found.append(f"Answers are added to {counted(blank, 'request')}.")
    mismatches = (
        replace(mismatch, would_pass="")
        for was, now in pairs
        for mismatch in compare_case(was, [Answer(s.responses or ()) for s in now.steps], rules, new.contract.decoupled)
    )
    return found + describe_mismatches(mismatches)


def _contract_changes(old: Goldens, new: Goldens) -> Iterator[str]:
    assert new.contract is not None
    if old.contract is None:
        yield "The contract is added."
    elif breaks := find_breaks(old.contract, new.contract):
        yield from breaks
    elif find_breaks(new.contract, old.contract) or len(new.contract.inputs) != len(old.contract.inputs):
        yield "The contract is wider than it was, which breaks no client."


def _same_requests(old: Case | None, new: Case) -> bool:
    def content(case: Case) -> list[object]:
        inputs = [{name: (a.shape, encode_tensor(a)) for name, a in step.inputs.items()} for step in case.steps]
        return [case.version, inputs, [step.parameters for step in case.steps]]

    return old is not None and content(old) == content(new)

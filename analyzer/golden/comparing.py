"""Whether answers are the recorded ones and, if not, where they are worst and what would let them pass."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from analyzer.golden.cases import Case
from analyzer.golden.rules import OutputRule, round_up
from perf.clients.base import Answer
from perf.workload import Tensors
from repotool.tensors.compare import comparable, cosines, top_k_agreement
from repotool.tensors.spec import format_shape
from repotool.tensors.wire import Array

_TEXT_SHOWN = 60


@dataclass(frozen=True)
class Mismatch:
    output: str  # Empty where the request failed.
    test: str
    text: str
    badness: float = math.inf  # Among mismatches of one output and test, the greatest sets the tolerance.
    would_pass: str = ""
    case: str = ""
    place: str = ""  # Within the case.


def compare_case(
    case: Case, answers: Sequence[Answer], rules: Mapping[str, OutputRule], streams: bool
) -> list[Mismatch]:
    found = []
    for number, (step, answer) in enumerate(zip(case.steps, answers, strict=True), 1):
        if answer.error is not None:
            mismatches = [Mismatch("", "error", f"the request failed: {answer.error}")]
        elif step.responses is None:
            continue
        else:
            mismatches = list(_compare_responses(step.responses, answer.responses, rules, streams))
        place = f", step {number}" if len(case.steps) > 1 else ""
        found += [replace(each, case=case.name, place=place + each.place) for each in mismatches]
    return found


def describe_mismatches(mismatches: Iterable[Mismatch]) -> list[str]:
    """A line for each output and test, about its worst case."""
    groups = defaultdict(list)
    for mismatch in mismatches:
        groups[mismatch.output, mismatch.test].append(mismatch)
    lines = []
    for group in groups.values():
        worst, cases = max(group, key=lambda each: each.badness), len({each.case for each in group})
        others = f", the worst of {cases} cases" if cases > 1 else ""
        help = f" {worst.would_pass} would pass." if worst.would_pass else ""
        lines.append(f"In {worst.case!r}{worst.place}{others}: {worst.text.rstrip('.')}.{help}")
    return lines


def _compare_responses(
    expected: Sequence[Tensors], actual: Sequence[Tensors], rules: Mapping[str, OutputRule], streams: bool
) -> Iterator[Mismatch]:
    if not expected and actual:
        yield Mismatch("", "count", f"{len(actual)} responses came, and none is expected")
    for name in dict.fromkeys(name for response in expected for name in response):
        rule = rules[name]
        wanted, got = ([response[name] for response in side if name in response] for side in (expected, actual))
        if not got and not (rule.ignore and rule.optional):
            yield Mismatch(name, "missing", f"{name} is missing from the answer")
        elif rule.ignore:
            continue
        elif (wanted[0].dtype == object) != (got[0].dtype == object):
            yield Mismatch(name, "type", f"{name} has changed between strings and numbers")
        elif rule.joins_text:
            yield from _compare_text(name, _joined(wanted), _joined(got), rule.prefix)
        elif len(wanted) != len(got):
            yield Mismatch(name, "count", f"{name} came in {len(got)} responses, expected {len(wanted)}")
        elif streams:  # Flat, since over HTTP a stream has no shapes.
            for number, (left, right) in enumerate(zip(wanted, got, strict=True), 1):
                mismatches = compare_tensor(name, left.ravel(), right.ravel(), rule)
                yield from (replace(each, place=f", response {number}") for each in mismatches)
        else:
            yield from compare_tensor(name, wanted[0], got[0], rule)


def compare_tensor(name: str, expected: Array, actual: Array, rule: OutputRule) -> Iterator[Mismatch]:
    if expected.shape != actual.shape:
        shapes = format_shape(actual.shape), format_shape(expected.shape)
        yield Mismatch(name, "shape", f"{name} has shape {shapes[0]}, expected {shapes[1]}")
        return
    if not expected.size:
        return
    expected, actual = np.atleast_1d(expected, actual)
    if expected.dtype == object:
        yield from _compare_strings(name, expected, actual)
        return
    with np.errstate(invalid="ignore"):
        left, right = comparable(expected, actual)
    if rule.allow_nan:
        both = np.isnan(left) & np.isnan(right)
        left, right = np.where(both, 0, left), np.where(both, 0, right)
    # Before any test, since NaN is neither above nor below a tolerance.
    if (strays := ~(np.isfinite(left) & np.isfinite(right))).any():
        where = _element(name, int(strays.argmax()), expected, actual)
        yield Mismatch(name, "nan", f"{where} ({strays.sum():,} of {strays.size:,} are NaN or infinite on a side)")
        return
    if rule.exact or rule.atol is not None or rule.rtol is not None:
        yield from _compare_elements(name, (expected, actual), left, right, rule)
    if rule.cosine is not None:
        yield from _compare_directions(name, (expected, actual), left, right, rule.cosine)
    if rule.top_k is not None:
        yield from _compare_classes(name, expected, actual, rule)


def _compare_elements(
    name: str, pair: tuple[Array, Array], left: Array, right: Array, rule: OutputRule
) -> Iterator[Mismatch]:
    atol, rtol = (0.0, 0.0) if rule.exact else (rule.atol or 0.0, rule.rtol or 0.0)
    errors = np.abs(left - right)
    if pair[0].dtype.kind in "iu" and pair[1].dtype.kind in "iu":  # Large integers may be equal as floats.
        errors = np.maximum(errors, pair[0] != pair[1])
    needed = (errors - rtol * np.abs(left)) / (1.0 if rule.exact else rule.atol_shares(pair[0]))
    if beyond := int(np.count_nonzero(needed > atol)):
        where, worst = _element(name, int(needed.argmax()), *pair), float(needed.max())
        scaled = rule.scaled and not rule.exact
        fault = "differ" if rule.exact else f"are beyond {OutputRule(atol=atol, rtol=rtol, scaled=scaled)}"
        enough = OutputRule(atol=round_up(worst), rtol=rtol or None, scaled=scaled)
        yield Mismatch(name, "elements", f"{where} ({beyond:,} of {needed.size:,} {fault})", worst, str(enough))


def _compare_directions(
    name: str, pair: tuple[Array, Array], left: Array, right: Array, least: float
) -> Iterator[Mismatch]:
    lowest = float(cosines(np.atleast_2d(left), np.atleast_2d(right)).min())
    if not lowest >= least - 1e-12:
        where = _element(name, int(np.abs(left - right).argmax()), *pair)
        help = f"cosine={max(0.0, 1 - round_up(1 - lowest)):.12g}" if lowest > 0.01 else ""
        yield Mismatch(name, "cosine", f"the cosine of {name} is {lowest:.7g}, below {least:g}; {where}", -lowest, help)


def _compare_classes(name: str, expected: Array, actual: Array, rule: OutputRule) -> Iterator[Mismatch]:
    assert rule.top_k is not None
    left, right = (np.nan_to_num(np.asarray(each, np.float64), nan=-np.inf) for each in (expected, actual))
    left, right = left.reshape(-1, left.shape[-1]), right.reshape(-1, left.shape[-1])
    with np.errstate(over="ignore"):
        changed = np.flatnonzero(top_k_agreement(left, right, rule.top_k) < 1)
    if not changed.size:
        return
    wanted, chosen = (np.argsort(-each[changed], axis=-1, kind="stable")[:, : rule.top_k] for each in (left, right))
    lowest_wanted, lowest_chosen = (np.take_along_axis(left[changed], each, -1).min(-1) for each in (wanted, chosen))
    gaps = lowest_wanted - lowest_chosen
    worst = int(gaps.argmax())
    if gaps[worst] > (rule.tie or 0.0):
        row = np.unravel_index(changed[worst], expected.shape[:-1] or (1,))
        text = f"the best classes of {name}{format_shape(map(int, row))} are {chosen[worst].tolist()}"
        help = str(OutputRule(top_k=rule.top_k, tie=round_up(float(gaps[worst]))))
        yield Mismatch(name, "top_k", f"{text}, expected {wanted[worst].tolist()}", float(gaps[worst]), help)


def _compare_strings(name: str, expected: Array, actual: Array) -> Iterator[Mismatch]:
    if (differs := expected != actual).any():
        index = int(differs.argmax())
        where = name + format_shape(map(int, np.unravel_index(index, expected.shape)))
        wanted, got = (_joined([each.ravel()[index : index + 1]]) for each in (expected, actual))
        yield Mismatch(name, "exact", f"{where} {_divergence(wanted, got)[1]}", float(differs.sum()))


def _compare_text(name: str, expected: str, actual: str, prefix: int | None) -> Iterator[Mismatch]:
    if expected[:prefix] != actual[:prefix]:
        shared, text = _divergence(expected, actual)
        yield Mismatch(name, "text", f"{name} {text}", -shared, f"prefix={shared}" if shared else "")


def _joined(arrays: Sequence[Array]) -> str:
    """Decoded last, since a stream may split a character."""
    return b"".join(item for array in arrays for item in array.flat).decode(errors="backslashreplace")


def shared_prefix(expected: Sequence[Array], actual: Sequence[Array]) -> int | None:
    """The characters that the joined texts share at their start; None if they are equal."""
    left, right = _joined(expected), _joined(actual)
    return None if left == right else _divergence(left, right)[0]


def _divergence(expected: str, actual: str) -> tuple[int, str]:
    pairs = enumerate(zip(expected, actual, strict=False))
    shared = next((index for index, (left, right) in pairs if left != right), min(len(expected), len(actual)))
    start = max(0, shared - _TEXT_SHOWN // 3)
    end, lead = start + _TEXT_SHOWN, "..." if start else ""
    shown = [repr(lead + text[start:end] + ("..." if len(text) > end else "")) for text in (actual, expected)]
    return shared, f"is {shown[0]}, expected {shown[1]}"


def _element(name: str, flat_index: int, expected: Array, actual: Array) -> str:
    index = np.unravel_index(flat_index, expected.shape)
    return f"{name}{format_shape(map(int, index))} is {actual[index]!s}, expected {expected[index]!s}"

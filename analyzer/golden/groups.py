"""Which cases can share a batch, and made-up cases for those among which a leak would not show."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from analyzer.checks.server import Served
from analyzer.golden.answers import AnswerChecker
from analyzer.golden.cases import Case, CaseStep
from analyzer.golden.playing import play_alone
from perf.clients.base import Answer
from perf.workload import shape_key
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

_ATTEMPTS = 6
_OTHER_TEXTS = (b"A fine, moving film.", b"The worst service ever.", b"7", b"What time is it?", b"no")


@dataclass(frozen=True)
class BatchGroup:
    """Cases of one version and shape. One without a name is made up, and its answers are not judged."""

    cases: Sequence[Case]
    shows_leaks: bool  # Their answers differ.

    def draw(self, count: int, shuffler: random.Random) -> list[Case]:
        """Each case comes once before any comes twice."""
        rounds = -(-count // len(self.cases))
        return [case for _ in range(rounds) for case in shuffler.sample(self.cases, len(self.cases))][:count]


def find_groups(served: Served, cases: Sequence[Case], checker: AnswerChecker) -> list[BatchGroup]:
    alike = defaultdict(list)
    for case in cases:
        step = case.steps[0]
        alike[case.version, frozenset(shape_key(step.inputs)), tuple(step.parameters.items())].append(case)
    return [_group(served, group, checker) for group in alike.values()]


def revealing(groups: Sequence[BatchGroup]) -> list[list[BatchGroup]]:
    """For each version, its groups that show leaks, or else all of them."""
    versions = defaultdict(list)
    for group in groups:
        versions[group.cases[0].version].append(group)
    return [[each for each in own if each.shows_leaks] or own for own in versions.values()]


def _group(served: Served, cases: list[Case], checker: AnswerChecker) -> BatchGroup:
    def differs(answers: Sequence[Answer]) -> bool:
        steps = min(len(answers), len(first.steps))
        return bool(checker.mismatches(replace(first, steps=first.steps[:steps]), answers[:steps]))

    answered = [case for case in cases if all(step.responses is not None for step in case.steps)]
    if not answered:
        return BatchGroup(cases, False)
    first = answered[0]
    if any(differs([Answer(step.responses or ()) for step in case.steps]) for case in answered[1:]):
        return BatchGroup(cases, True)
    for attempt in range(_ATTEMPTS):
        steps = [
            CaseStep({name: _altered(array, attempt) for name, array in step.inputs.items()}, None, step.parameters)
            for step in first.steps
        ]
        answers = play_alone(served, decoy := Case("", steps, first.version))
        # One that the model refuses could fail the rest of its batch.
        if all(answer.error is None for answer in answers) and differs(answers):
            return BatchGroup([*cases, decoy], True)
    return BatchGroup(cases, False)


def _altered(array: Array, attempt: int) -> Array:
    """Other values: first from within the range of these, and then from further off."""
    datatype, generator = DataType.from_dtype(array.dtype), np.random.default_rng(attempt)
    if datatype is DataType.BYTES:
        texts = [_OTHER_TEXTS[attempt - 1] if attempt else b" ".join(item.split(b" ")[::2]) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if not attempt:
        rolled = np.roll(array, 1)
        return np.asarray(rolled / 2 if datatype.is_float else rolled).astype(array.dtype)
    size = float(np.abs(array.astype(np.float64)).max(initial=1.0))
    if datatype.is_float:
        return np.asarray(size * (generator.random(array.shape) * attempt - attempt // 2)).astype(array.dtype)
    return np.asarray(generator.integers(0, int(min(size, 1 << 30)) + 1, array.shape)).astype(array.dtype)

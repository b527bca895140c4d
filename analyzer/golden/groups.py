"""Which cases can share a batch, and made-up cases for those among which a leak would not show."""

import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
_EVERY_SIZE_UP_TO = 32
_SIZES_BUDGET_S = 30.0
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


def batch_sizes(most: int) -> list[int]:
    """The ends first. Kernels change at powers of two, so above a few dozen only those and their neighbours come."""
    powers = (2**power + step for power in range(most.bit_length()) for step in (0, 1))
    sizes = dict.fromkeys([2, most, *range(3, _EVERY_SIZE_UP_TO), *powers, most - 1])
    return [size for size in sizes if 2 <= size <= most]


def while_time_lasts(sizes: Iterable[int]) -> Iterator[int]:
    """Leaves out the sizes that a slow model would take too long over, going by the last one."""
    deadline, seconds_a_row = time.monotonic() + _SIZES_BUDGET_S, 0.0
    for number, size in enumerate(sizes):
        started = time.monotonic()
        # The first sizes are the ends, which matter most, and a small batch overstates a large one's cost.
        if started + size * seconds_a_row < deadline + (_SIZES_BUDGET_S * 4 if number < 2 else 0):
            yield size
            seconds_a_row = (time.monotonic() - started) / size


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

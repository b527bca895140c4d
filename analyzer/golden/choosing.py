"""Which of a file's samples to record: its extremes, where a change hides, and a random draw of the rest."""

import itertools
import random
import string
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from analyzer.golden.cases import Case
from perf.workload import ModelInterface
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, TensorSpec
from repotool.tensors.wire import Array

_MOST_COLUMNS = 64  # An input of up to this many numbers is a table's row, whose columns each have their extremes.
_SPREAD_SAMPLES = 1000
_MEASURES = 6
_CHARACTERS = [
    *(each.encode() for each in (string.ascii_uppercase, string.digits, string.punctuation, "\t\n\r")),
    bytes(range(128, 256)),
]


def choose_cases(cases: Iterable[Case], model: ModelInterface, count: int, seed: int) -> list[Case]:
    """The most telling first, so that the list may be cut anywhere. It holds few cases at a time, whatever the file."""
    drawn: list[Case] = []
    early: list[Array] = []
    holders: dict[int, Case] = {}  # For each measure, the case with the most of it.
    records, shuffler, total = np.empty(0), random.Random(seed), 0
    for total, case in enumerate(cases, 1):
        measures = _measures(case, model.inputs)
        measures = np.concatenate([measures[:2], -measures[:2], measures[2:], -measures[2:]])
        if total == 1:
            records = np.full(len(measures), -np.inf)
        holders.update(dict.fromkeys(np.flatnonzero(measures > records).tolist(), case))
        records = np.maximum(records, measures)
        if total <= _SPREAD_SAMPLES:
            early.append(measures)
        if total <= count:
            drawn.append(case)
        elif (place := shuffler.randrange(total)) < count:
            drawn[place] = case
    if not total:
        return []
    gaps = records - np.median(early, axis=0)
    oddness = gaps / np.maximum(np.mean(np.abs(early - np.median(early, axis=0)), axis=0), 1e-6 * gaps + 1e-30)
    # The longest and the shortest come first, by either measure of length.
    order = [0, 2, 1, 3, *np.argsort(-oddness, kind="stable").tolist()]
    extremes = {holders[each].name: holders[each] for each in order if gaps[each] > 0}
    unusual = [replace(case, in_load=total <= count) for case in extremes.values()][: count * 2 // 3 or 1]
    names = {case.name for case in unusual}
    usual = [case for case in shuffler.sample(drawn, len(drawn)) if case.name not in names]
    mixed = itertools.chain(unusual[:2], *itertools.zip_longest(usual, unusual[2:]))
    chosen = [case for case in mixed if case]
    spare = {case.name for case in usual[count - len(unusual) :]}
    return [case for case in chosen if case.name not in spare]


def _measures(case: Case, specs: Sequence[TensorSpec]) -> Array:
    """The length, the length without padding or in words, and then what else sets a sample apart."""
    parts = [sum(_of_tensor(step.inputs.get(spec.name), spec) for step in case.steps) for spec in specs]
    lengths = np.sum([np.asarray(part)[:2] for part in parts], axis=0)
    return np.asarray(np.nan_to_num(np.concatenate([lengths, *parts]), posinf=1e300, neginf=-1e300))


def _of_tensor(array: Array | None, spec: TensorSpec) -> Array:
    columns = 0 if VARIABLE in spec.shape[1:] or spec.datatype is DataType.BYTES else int(np.prod(spec.shape[1:]))
    measures = np.zeros(2 + _MEASURES + (columns if columns <= _MOST_COLUMNS else 0))
    if array is None or not array.size:
        return measures
    if array.dtype == object:
        text = b" ".join(array.flat)
        shares = [1 - len(text.translate(None, each)) / max(1, len(text)) for each in _CHARACTERS]
        words = text.split()
        measures[:] = [len(text), len(words), max(map(len, words), default=0), *shares]
        return measures
    values = array.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        # Padding need not be zeros, but it is one value over and over.
        changes = np.count_nonzero(values[1:] != values[:-1])
        spread = [values.min(), values.max(), values.mean(), values.std(), np.isnan(values).sum()]
    measures[: 2 + _MEASURES] = np.array([values.size, changes, np.count_nonzero(values), *spread])
    if len(measures) == 2 + _MEASURES + values.size:
        measures[2 + _MEASURES :] = values
    return measures

"""Sending cases as the rows of one request, and taking its answer apart again."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence

import numpy as np

from analyzer.checks.server import Served
from analyzer.golden.batch_sizes import batch_sizes, while_time_lasts
from analyzer.golden.cases import Case, CaseStep, encoded_size
from analyzer.golden.groups import BatchGroup, revealing
from analyzer.golden.playing import play_alone
from analyzer.golden.prompts import is_language_model
from perf.clients.base import Answer
from perf.workload import ModelInterface, Tensors
from repotool.tensors.wire import Array

_MOST_BYTES = 48 << 20  # Of a request with its answer. Triton takes 64 MiB over HTTP.
# A server, or a proxy before it, may be set to take less. The result then says that these sizes were not covered.
_TOO_LARGE = re.compile(r"^HTTP 413|max-request-size|http-max-input-size|message larger than max", re.IGNORECASE)


def most_rows(model: ModelInterface) -> int:
    """That cases can be stacked to. A sequence's request has one row, and a stream's rows can't be told apart."""
    return 1 if model.stateful or model.decoupled or is_language_model(model) else model.max_batch_size or 1


def play_in_rows(served: Served, groups: Sequence[BatchGroup]) -> Iterator[tuple[int, Case, Answer]]:
    """For each row of each request: how many rows that had, the row's case, and its part of the answer."""
    most, shuffler = most_rows(served.interface), random.Random(0)
    stackable = [each for each in groups if most > 1 and _has_one_row(each.cases[0])]
    for own in revealing(stackable):
        for size, group in zip(while_time_lasts(batch_sizes(most)), itertools.cycle(own)):
            yield from _play_stacked(served, group.draw(size, shuffler))
    for group in stackable:
        rows = group.draw(max(2, len(group.cases)), shuffler)
        for start in range(0, len(rows), most):
            yield from _play_stacked(served, rows[start : start + most])


def _has_one_row(case: Case) -> bool:
    return {array.shape[:1] for array in case.steps[0].inputs.values()} == {(1,)}


def _play_stacked(served: Served, rows: Sequence[Case]) -> Iterator[tuple[int, Case, Answer]]:
    rows = rows[: max(1, _MOST_BYTES // max(1, *map(encoded_size, rows)))]
    first = rows[0].steps[0]
    inputs = {name: np.concatenate([row.steps[0].inputs[name] for row in rows]) for name in first.inputs}
    (answer,) = play_alone(served, Case("", [CaseStep(inputs, None, first.parameters)], rows[0].version))
    if _TOO_LARGE.search(answer.error or ""):
        return
    outputs = answer.responses[0] if answer.responses else {}
    if name := next((name for name, array in outputs.items() if array.shape[:1] != (len(rows),)), None):
        answer = Answer(error=f"{name} has shape {list(outputs[name].shape)}, and the request had {len(rows)} rows")
    for index, row in enumerate(rows):
        if row.name:
            yield len(rows), row, answer if answer.error else Answer([_row_of(outputs, index, row.steps[0])])


def _row_of(outputs: Tensors, index: int, step: CaseStep) -> Tensors:
    alone = step.responses[0] if step.responses else {}
    rows = {name: array[index : index + 1] for name, array in outputs.items()}
    return {name: _unpadded(row, alone[name]) if name in alone else row for name, row in rows.items()}


def _unpadded(row: Array, alone: Array) -> Array:
    """A row is padded to the longest in its request, as by a tokenizer, at its end or at its start."""
    if row.shape == alone.shape or row.ndim != alone.ndim or np.less(row.shape, alone.shape).any():
        return row
    start = row[tuple(slice(size) for size in alone.shape)]
    end = row[tuple(slice(whole - size, None) for whole, size in zip(row.shape, alone.shape, strict=True))]
    if object in (row.dtype, alone.dtype):
        return start if np.array_equal(start, alone) else end
    with np.errstate(invalid="ignore"):
        return min((start, end), key=lambda part: float(np.nansum(np.abs(part.astype(float) - alone.astype(float)))))

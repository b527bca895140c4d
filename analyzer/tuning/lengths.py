"""How long each request is by the time that it reaches each model. A text's length shows only after its tokenizer."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from analyzer.tuning.constants import TRACED_REQUESTS, TRACING_S
from perf.members import Ensembles
from perf.workload import Tensors, Workload
from repotool.config import ModelConfig
from repotool.errors import RepotoolError
from repotool.tensors.spec import VARIABLE


@dataclass(frozen=True)
class Lengths:
    """Of the first requests of a workload, in their order."""

    shape_keys: Mapping[str, Sequence[int]]  # By model. Equal for requests that may share a batch.
    elements: Mapping[str, Sequence[int]]  # By model, where they differ.
    ranked: Sequence[int]  # The numbers of the requests that have the usual rows, the shortest first.

    def at(self, quantile: float) -> int:
        return self.ranked[min(int(quantile * len(self.ranked)), len(self.ranked) - 1)]

    def relative(self, model: str) -> list[float]:
        """To the request on which the cost table is timed."""
        own = self.elements[model]
        return [each / max(1, own[self.at(0.5)]) for each in own]

    def like(self, number: int) -> list[int]:
        return [each for each in self.ranked if all(own[each] == own[number] for own in self.elements.values())]


def trace_lengths(workload: Workload, members: Sequence[ModelConfig], ensembles: Ensembles, rows: int) -> Lengths:
    entry, requests = workload.model.name, [each for steps in workload.sequences for each in steps]
    seen = {config.name: requests for config in members if config.name == entry}
    for config in members if not workload.model.stateful else ():
        if config.name != entry and any(VARIABLE in tensor.dims for tensor in config.input):
            seen[config.name] = _trace(ensembles, entry, config.name, requests)
    seen = {name: own for name, own in seen.items() if own}
    count = min([len(requests), *map(len, seen.values())])
    counts = {name: [sum(array.size for array in each.values()) for each in own[:count]] for name, own in seen.items()}
    own_rows = workload.rows[:count]
    elements = {each.name: own for each in members if len(set(own := counts.get(each.name, own_rows))) > 1}
    usual = [number for number in range(count) if own_rows[number] == rows] or range(count)
    keys = {each.name: _shape_keys(each, seen.get(each.name, requests)) for each in members}
    return Lengths(keys, elements, sorted(usual, key=lambda number: sum(own[number] for own in elements.values())))


def _trace(ensembles: Ensembles, entry: str, member: str, requests: Sequence[Tensors]) -> list[Tensors]:
    reached: list[Tensors] = []
    deadline = time.monotonic() + TRACING_S
    with suppress(RepotoolError, StopIteration):  # Such as a step that streams. The first run reports a real fault.
        for request in requests[:TRACED_REQUESTS]:
            reached.append(next(ensembles.follow(entry, member, request)))
            if time.monotonic() > deadline:
                break
    return reached


def _shape_keys(config: ModelConfig, requests: Sequence[Tensors]) -> list[int]:
    varying = {each.name for each in config.input if VARIABLE in each.dims and not each.allow_ragged_batch}
    keys = (tuple((name, each[name].shape[1:] if name in varying else ()) for name in each) for each in requests)
    numbers: dict[object, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]

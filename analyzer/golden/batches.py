"""Getting cases into shared batches, and proving from the server's statistics that they were."""

import random
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from analyzer.checks.server import ModelServer, Served
from analyzer.golden.cases import Case, CaseStep
from analyzer.golden.playing import play_alone, play_together
from perf.clients.base import Answer
from perf.server_statistics import read_statistics, server_sides
from perf.workload import shape_key
from repotool.config import ModelConfig
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

_LEAST_ROUNDS = 3
_MOST_ROUNDS = 8
_SMALLEST_BURST = 16
_LARGEST_BURST = 64
_STATISTICS_LAG_S = 0.03  # Triton counts a batch just after it has answered.
# A bounded queue turns away part of a burst, as it was configured to.
_SHED = re.compile(r"exceeds maximum queue size|request timeout expired", re.IGNORECASE)


@dataclass
class Batched:
    batchers: Sequence[str]  # The models on the way that can put requests together.
    answers: list[tuple[Case, list[Answer]]] = field(default_factory=list)
    largest: dict[str, int] = field(default_factory=dict)  # Rows, for each model that did put requests together.
    held_open: bool = False

    @property
    def unbatched(self) -> list[str]:
        return [name for name in self.batchers if name not in self.largest]


def play_in_batches(server: ModelServer, served: Served, cases: Sequence[Case]) -> Batched:
    batchers = [config for config in served.configs if _can_batch(config, served, cases)]
    result = Batched([config.name for config in batchers])
    all_cases = [*cases, *_altered_copies(served, cases)] if batchers else list(cases)
    shuffler = random.Random(0)

    def play_round(number: int) -> None:
        before = read_statistics(served.client)
        for burst in _bursts(served, all_cases, shuffler, mixed=number % 2 == 1, filled=bool(batchers)):
            for case, answers in zip(burst, play_together(served, burst), strict=True):
                if case.name and not any(_SHED.search(answer.error or "") for answer in answers):
                    result.answers.append((case, answers))
        time.sleep(_STATISTICS_LAG_S)
        for name, side in server_sides(before, read_statistics(served.client)).items():
            executions = sum(cost.executions for cost in side.batches.values())
            if name in result.batchers and side.requests > executions and max(side.batches, default=0) > 1:
                result.largest[name] = max(result.largest.get(name, 0), *side.batches)

    for number in range(_MOST_ROUNDS if batchers else 1):
        if number >= _LEAST_ROUNDS and (server.is_ours or not result.unbatched):
            break
        play_round(number)
    if result.unbatched and server.is_ours:
        result.held_open = True
        with server.holding_batches_open([config for config in batchers if config.name in result.unbatched]):
            for number in range(2):
                play_round(number)
    return result


def _can_batch(config: ModelConfig, served: Served, cases: Sequence[Case]) -> bool:
    inputs = (array for case in cases for array in case.steps[0].inputs.values())
    rows = min(map(len, inputs), default=1) if served.interface.batched else 1
    if served.interface.sequence_slots == 1:
        return False
    has_batcher = config.HasField("dynamic_batching") or config.HasField("sequence_batching")
    return bool(has_batcher and config.max_batch_size >= 2 * rows)


def _bursts(
    served: Served, all_cases: Sequence[Case], shuffler: random.Random, *, mixed: bool, filled: bool
) -> Iterator[list[Case]]:
    """Unless `mixed`, like shapes go side by side, since a batch ends at the first request of another shape."""
    order = list(all_cases) * (-(-_SMALLEST_BURST // len(all_cases)) if filled else 1)
    shuffler.shuffle(order)
    if not mixed:
        order.sort(key=lambda case: str(shape_key(case.steps[0].inputs)))
    # A sequence beyond the slots would wait for others to end, while they wait for it.
    size = min(_LARGEST_BURST, served.interface.sequence_slots or _LARGEST_BURST)
    for start in range(0, len(order), size):
        yield order[start : start + size]


def _altered_copies(served: Served, cases: Sequence[Case]) -> Iterator[Case]:
    """Company for a case that only its own copies could join, among which a leak would not show. They have no name."""
    keys = [shape_key(case.steps[0].inputs) for case in cases]
    counts = Counter(keys)
    for case in (case for case, key in zip(cases, keys, strict=True) if counts[key] == 1):
        steps = [
            CaseStep({name: _altered(array) for name, array in step.inputs.items()}, parameters=step.parameters)
            for step in case.steps
        ]
        copy = Case("", steps)
        # One that the model refuses could fail the rest of its batch.
        if all(answer.error is None for answer in play_alone(served, copy)):
            yield copy


def _altered(array: Array) -> Array:
    """Other values, from within the range of these."""
    datatype = DataType.from_dtype(array.dtype)
    if datatype is DataType.BYTES:
        return np.array([b" ".join(item.split(b" ")[::2]) for item in array.flat], object).reshape(array.shape)
    rolled = np.roll(array, 1)
    return (rolled / 2).astype(array.dtype) if datatype.is_float else rolled

"""Getting cases into shared batches, and proving from the server's statistics that they were."""

import itertools
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from analyzer.checks.server import ModelServer, Served
from analyzer.golden.answers import AnswerChecker
from analyzer.golden.batch_sizes import batch_sizes, while_time_lasts
from analyzer.golden.cases import Case
from analyzer.golden.groups import BatchGroup, find_groups, revealing
from analyzer.golden.playing import play_together
from analyzer.golden.stacked_rows import most_rows, play_in_rows
from perf.clients.base import Answer
from perf.server_statistics import read_statistics, server_sides
from repotool.config import ModelConfig

_LEAST_ROUNDS = 3
_MOST_ROUNDS = 8
_SMALLEST_BURST = 16
_USUAL_BURST = 64
_LARGEST_BURST = 256  # Each request has its own connection.
_STATISTICS_LAG_S = 0.03  # Triton counts a batch just after it has answered.
# A bounded queue turns away part of a burst, as it was configured to.
_SHED = re.compile(r"exceeds maximum queue size|request timeout expired", re.IGNORECASE)


@dataclass
class Batched:
    batchers: dict[str, int]  # The models on the way that can put requests together, with their limits.
    shows_leaks: bool = True
    answers: list[tuple[Case, list[Answer]]] = field(default_factory=list)
    sizes: dict[str, set[int]] = field(default_factory=dict)  # For each model that did put requests together.
    in_rows: dict[int, list[tuple[Case, list[Answer]]]] = field(default_factory=lambda: defaultdict(list))
    held_open: bool = False

    @property
    def unbatched(self) -> list[str]:
        return [name for name in self.batchers if name not in self.sizes]


def play_in_batches(server: ModelServer, served: Served, cases: Sequence[Case], checker: AnswerChecker) -> Batched:
    """As concurrent requests, and as the rows of single ones."""
    batchers = [config for config in served.configs if _can_batch(config, served, cases)]
    result, shuffler = Batched({config.name: config.max_batch_size for config in batchers}), random.Random(0)
    groups = [BatchGroup(cases, False)]
    if batchers or most_rows(served.interface) > 1:
        groups = find_groups(served, cases, checker)
        # Sequences that share a state go wrong even where their answers are alike.
        result.shows_leaks = served.interface.stateful or all(own[0].shows_leaks for own in revealing(groups))
    # A sequence beyond the slots would wait for others to end, while they wait for it.
    most = min(_LARGEST_BURST, served.interface.sequence_slots or _LARGEST_BURST)
    fullest = min(most, max(result.batchers.values(), default=0))

    def play_round(number: int) -> None:
        count = max(_SMALLEST_BURST, 2 * fullest) if batchers else 1
        order = _shuffled(groups, count, shuffler, mixed=number % 2 == 1)
        size = min(most, max(_USUAL_BURST, 2 * fullest))
        _play(served, (order[start : start + size] for start in range(0, len(order), size)), result)

    for number in range(_MOST_ROUNDS if batchers else 1):
        if number >= _LEAST_ROUNDS and (server.is_ours or not result.unbatched):
            break
        play_round(number)
    if batchers and server.is_ours:
        result.held_open = bool(result.unbatched)
        with server.holding_batches_open(batchers):
            for number in range(2 if result.held_open else 0):
                play_round(number)
            _play(served, _bursts_of_each_size(groups, fullest, shuffler), result)
    for rows, case, answer in play_in_rows(served, groups):
        result.in_rows[rows].append((case, [answer]))
    return result


def _play(served: Served, bursts: Iterable[list[Case]], result: Batched) -> None:
    before = read_statistics(served.client, result.batchers)
    for burst in bursts:
        for case, answers in zip(burst, play_together(served, burst), strict=True):
            if case.name and not any(_SHED.search(answer.error or "") for answer in answers):
                result.answers.append((case, answers))
    time.sleep(_STATISTICS_LAG_S)
    for name, side in server_sides(before, read_statistics(served.client, result.batchers)).items():
        executions = sum(cost.executions for cost in side.batches.values())
        if side.requests > executions and max(side.batches, default=0) > 1:
            result.sizes.setdefault(name, set()).update(side.batches)


def _can_batch(config: ModelConfig, served: Served, cases: Sequence[Case]) -> bool:
    inputs = (array for case in cases for array in case.steps[0].inputs.values())
    rows = min(map(len, inputs), default=1) if served.interface.batched else 1
    if served.interface.sequence_slots == 1:
        return False
    has_batcher = config.HasField("dynamic_batching") or config.HasField("sequence_batching")
    return bool(has_batcher and config.max_batch_size >= 2 * rows)


def _shuffled(groups: Sequence[BatchGroup], least: int, shuffler: random.Random, *, mixed: bool) -> list[Case]:
    """Unless `mixed`, like shapes go side by side, since a batch ends at the first request of another shape."""
    copies = -(-least // sum(len(group.cases) for group in groups))
    order = [case for group in groups for case in group.draw(copies * len(group.cases), shuffler)]
    return shuffler.sample(order, len(order)) if mixed else order


def _bursts_of_each_size(groups: Sequence[BatchGroup], most: int, shuffler: random.Random) -> Iterator[list[Case]]:
    for own in revealing(groups):
        for size, group in zip(while_time_lasts(batch_sizes(most)), itertools.cycle(own)):
            yield group.draw(size, shuffler)

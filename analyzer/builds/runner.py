"""Running a build in this process, as the server would: to check its answers, and to time its batches."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from analyzer.builds.making import BUCKET_PARAMETER
from analyzer.builds.original import Original
from analyzer.subject import Subject
from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.registry import find_backend
from embedded_server.errors import ServerError
from embedded_server.messages import Request, discard
from perf.workload import Tensors, shape_key
from repotool.config import copy_config
from repotool.config.schema import all_tensors
from repotool.errors import RepotoolError
from repotool.quantize.accuracy import Accuracy
from repotool.quantize.samples import SampleBatch

_BATCHED_REQUESTS = (1, 4, 16)
_CHECKED_TOGETHER = 8  # Rows, of different lengths where the build allows.
_PASS_S = 0.3  # Of the original, over the requests that are timed.
_ROUNDS = 3


class BuildRunner:
    def __init__(self, original: Original, subject: Subject, on_gpu: bool) -> None:
        """`subject` has the build in place of the original."""
        models = {each.name: each for each in subject.models}
        model = models[original.model.name]
        self._original, self._config = original, copy_config(model.config)
        self._config.ClearField("instance_group")
        for tensor in all_tensors(self._config):  # The samples and the reference have the graph's own shapes.
            tensor.ClearField("reshape")
        if not on_gpu and model.spec.thread_parameter:  # A rate is won or lost by what each core gets done.
            self._config.parameters[model.spec.thread_parameter].string_value = "1"
        self._is_ragged = all(each.allow_ragged_batch for each in self._config.input)
        parameters = models[original.tokenizer.name].config.parameters if original.tokenizer else {}
        self._sizes = {
            key: int(parameters[key].string_value) for key in (BUCKET_PARAMETER, "max_length") if key in parameters
        }
        no_host: Any = None  # Only Python models call the server.
        source = ModelSource(self._config, model.folder, model.versions[-1].number)
        self._instance = find_backend(self._config).load(
            source, Placement("trial", "GPU" if on_gpu else "CPU"), no_host
        )

    def close(self) -> None:
        self._instance.close()

    def accuracy(self) -> Accuracy:
        return self._original.reference.compare_answers(self._answers(self._original.singles))

    def requests_worth_timing(self) -> int:
        requests, started = self._original.requests, time.perf_counter()
        for count, request in enumerate(requests, 1):
            self._run([self._as_sent(request)])
            if time.perf_counter() - started > _PASS_S and count >= 2 * _BATCHED_REQUESTS[1]:
                return count
        return len(requests)

    def pass_ms(self, count: int, most_joined: int) -> tuple[float, float]:
        """The milliseconds for each of the first requests, and for each of the batches that they form."""
        requests = list(map(self._as_sent, self._original.requests[:count]))
        batches, started = list(self._batches(requests, most_joined)), time.perf_counter()
        for batch in batches:
            self._run(batch)
        elapsed = 1e3 * (time.perf_counter() - started)
        return elapsed / len(requests), elapsed / len(batches)

    def _batches(self, requests: Sequence[Tensors], most: int) -> Iterator[list[Tensors]]:
        """As the batcher forms them from a queue: a request of another shape ends a batch."""
        batch: list[Tensors] = []
        for request in requests:
            is_alike = not batch or self._is_ragged or shape_key(request) == shape_key(batch[0])
            if batch and (
                not is_alike
                or len(batch) == most
                or sum(map(self._rows, [*batch, request])) > self._config.max_batch_size
            ):
                yield batch
                batch = []
            batch.append(request)
        yield batch

    def _answers(self, singles: Sequence[SampleBatch]) -> Iterator[tuple[SampleBatch, Tensors]]:
        by_token = self._original.padding.token_outputs if self._original.padding else []
        for start in range(0, len(singles), _CHECKED_TOGETHER):
            group = singles[start : start + _CHECKED_TOGETHER]
            requests = [each.load() for each in group]
            batches = self._batches(list(map(self._as_sent, requests)), _CHECKED_TOGETHER)
            for single, request, outputs in zip(
                group, requests, itertools.chain(*map(self._run, batches)), strict=True
            ):
                trimmed = {
                    name: outputs[name][:, : next(iter(request.values())).shape[1]]
                    for name in by_token
                    if name in outputs
                }
                yield single, {**outputs, **trimmed}

    def _run(self, requests: Sequence[Tensors]) -> list[Tensors]:
        wanted = [each.name for each in self._config.output]
        batch = [
            Request(self._config.name, dict(each), discard, outputs=wanted, rows=self._rows(each)) for each in requests
        ]
        try:
            return [response.outputs for response in self._instance.execute(batch).responses if response]
        except ServerError as error:
            raise RepotoolError(str(error)) from error

    def _rows(self, request: Tensors) -> int:
        return len(next(iter(request.values()))) if self._config.max_batch_size else 1

    def _as_sent(self, request: Tensors) -> Tensors:
        """Padded to its bucket, as the tokenizer would."""
        if BUCKET_PARAMETER not in self._sizes or not self._original.padding:
            return request
        length = next(iter(request.values())).shape[1]
        gap = min(-length % self._sizes[BUCKET_PARAMETER], self._sizes["max_length"] - length)
        fills = {"input_ids": self._original.padding.pad_id}
        return {
            name: np.pad(each, [(0, 0), (0, gap)], constant_values=fills.get(name, 0)) for name, each in request.items()
        }


def time_in_turns(runners: Sequence[BuildRunner], count: int, most_ms: float) -> list[dict[int, float]]:
    """Each one's milliseconds for a request, by how many the batcher may join, up to batches of `most_ms`.

    They take turns, and the least of its rounds counts, so that a slow spell of the machine favours none.
    """
    costs: list[dict[int, float]] = [{} for _ in runners]
    for _, size in itertools.product(range(_ROUNDS), _BATCHED_REQUESTS):
        for runner, own in zip(runners, costs, strict=True):
            # Its batches cost no less than those of the size before.
            if size in own or not own or own[max(own)] * min(size, 2 * max(own)) < most_ms:
                request_ms, batch_ms = runner.pass_ms(count, size)
                if size == 1 or batch_ms <= most_ms:
                    own[size] = min(request_ms, own.get(size, math.inf))
    return costs

"""What a request to an ensemble has become when it reaches a member.

A server shows no tensor between steps, so the steps before that member are run one by one.
"""

import heapq
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from perf.clients.base import Client, InferRequest, RefusedError
from perf.workload import Tensors
from repotool.config import ModelConfig, config_from_json, model_config_pb2, tensor_spec
from repotool.data.fitting import Example
from repotool.data.samples import read_examples
from repotool.data.text_columns import PAIR, TEXT
from repotool.errors import RepotoolError
from repotool.tensors.spec import Shape

_MOST_EXAMPLES = 2000  # That are preprocessed, of a larger file.


def steps_in_order(config: ModelConfig) -> Iterator[model_config_pb2.ModelEnsembling.Step]:
    """An ensemble's steps, each after those that feed it."""
    waiting, known = list(config.ensemble_scheduling.step), {tensor.name for tensor in config.input}
    while step := next((each for each in waiting if known.issuperset(each.input_map.values())), None):
        waiting.remove(step)
        known.update(step.output_map.values())
        yield step


@dataclass(frozen=True)
class Ensembles:
    config_of: Callable[[str], ModelConfig]
    infer: Callable[[str, str, Tensors], Tensors | None]  # By a model's name and version. None for no answer.

    @classmethod
    def on(cls, client: Client) -> "Ensembles":
        """Of a server that has them loaded."""

        def infer(name: str, version: str, inputs: Tensors) -> Tensors | None:
            [answer] = client.exchange([InferRequest(name, inputs, version)])
            if answer.error is not None:
                raise RepotoolError(f"{name!r} refused a sample: {answer.error}", "Check the data.")
            return next(iter(answer.responses), None)

        return cls(cache(lambda name: config_from_json(client.model_config(name))), infer)

    def leads_to(self, name: str, member: str) -> bool:
        steps = () if name == member else self.config_of(name).ensemble_scheduling.step
        return name == member or any(self.leads_to(step.model_name, member) for step in steps)

    def follow(self, name: str, member: str, inputs: Tensors) -> Iterator[Tensors]:
        """The member's inputs, once for each time that it is called."""
        if name == member:
            yield inputs
            return
        tensors, steps = dict(inputs), list(steps_in_order(self.config_of(name)))
        for position, step in enumerate(steps, 1):
            sent = {key: tensors[tensor] for key, tensor in step.input_map.items() if tensor in tensors}
            yield from self.follow(step.model_name, member, sent)
            if not any(self.leads_to(later.model_name, member) for later in steps[position:]):
                return
            response = self.infer(step.model_name, str(step.model_version) if step.model_version > 0 else "", sent)
            if response is None:
                return
            tensors |= {tensor: response[key] for key, tensor in step.output_map.items() if key in response}

    def examples(
        self, name: str, member: str, path: Path, shapes: Mapping[str, Shape] | None = None
    ) -> Iterator[Example]:
        """A file of the ensemble's inputs, as the member's. The rows of one example are padded together."""
        config, draws = self.config_of(name), random.Random(0)
        batched, has_rows = config.max_batch_size > 0, self.config_of(member).max_batch_size > 0
        read = read_examples(path, [tensor_spec(config, each) for each in config.input], batched=batched, shapes=shapes)
        chosen = heapq.nsmallest(_MOST_EXAMPLES, enumerate(read), key=lambda _: draws.random())
        for example in (part for _, whole in sorted(chosen) for part in whole.parts(max(1, config.max_batch_size))):
            first = example.rows[0]
            request = {key: np.stack([row[key] for row in example.rows]) for key in first} if batched else first
            for tensors in self.follow(name, member, request):
                reached = Example.of(tensors, has_rows)
                labels = example.labels if len(reached.rows) == len(example.rows) else reached.labels
                yield Example(reached.rows, labels, first[TEXT].item() if first.keys() == {TEXT, PAIR} else None)


def examples_on_server(client: Client, member: str, path: Path) -> Iterator[Example] | None:
    """Through the outermost ensemble that the server has around this model, if it has just one."""
    ensembles = Ensembles.on(client)
    try:
        ready = {entry["name"] for entry in client.repository_index() if entry.get("state") == "READY"}
        entry = sole_entry(ensembles, member, ready)
    except RefusedError:
        return None
    return ensembles.examples(entry, member, path) if entry else None


def sole_entry(ensembles: Ensembles, member: str, names: set[str]) -> str | None:
    around = {name for name in names - {member} if ensembles.leads_to(name, member)}
    outermost = [name for name in around if not any(ensembles.leads_to(other, name) for other in around - {name})]
    return outermost[0] if len(outermost) == 1 else None

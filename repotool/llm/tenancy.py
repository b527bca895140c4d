"""Which GPUs the models of a repository take, and how much of each."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from repotool.config.schema import enum_name, parameter
from repotool.llm.cards import Card
from repotool.llm.estimate import Estimate
from repotool.repository.model import Model


@dataclass(frozen=True)
class Tenant:
    model: Model
    size_bytes: int  # Of one instance, on this GPU.


def device_lists(text: str | None) -> list[list[int]] | None:
    """`0,1;2,3`, a list for each instance. None where the text is something else."""
    if not re.fullmatch(r"\s*\d{1,4}(\s*[,;]\s*\d{1,4})*\s*", text or ""):
        return None
    return [[int(gpu) for gpu in part.split(",")] for part in (text or "").split(";")]


def gpus_taken(model: Model, span: int) -> list[int]:
    """A GPU once for each instance on it. Where a config leaves it open, GPU 0 stands for every GPU."""
    engine = model.engine
    named = device_lists(parameter(model.config, engine.gpus_parameter)) if engine else None
    taken: list[list[int]] = []
    for group in model.config.instance_group or [None]:
        kind, count = (enum_name(group, "kind"), min(max(group.count, 1), 1024)) if group else ("KIND_AUTO", 1)
        if engine and not (kind == "KIND_GPU" and engine.follows_instance_group):
            lists = named or [list(range(min(span, 1024)))]
            taken += [lists[index % len(lists)][:span] for index in range(len(taken), len(taken) + count)]
        elif engine or (kind != "KIND_CPU" and model.spec.computes_on_gpu):
            taken += [list(group.gpus if group else ()) or [0]] * count
    return [gpu for each in taken for gpu in each]


def tenants_by_gpu(estimates: Iterable[tuple[Model, Estimate]], card: Card) -> dict[int, list[Tenant]]:
    tenants = defaultdict(list)
    for model, estimate in estimates:
        share = estimate.serving.memory_share if model.engine and model.engine.reserves_memory else None
        size = max(estimate.least_bytes, int(card.memory_bytes * (share or 0)))
        for gpu in gpus_taken(model, estimate.serving.gpus):
            tenants[gpu].append(Tenant(model, size))
    return dict(sorted(tenants.items()))

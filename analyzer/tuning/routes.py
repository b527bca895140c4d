"""The models that a request passes through, in an order in which each comes after those that feed it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perf.members import steps_in_order
from repotool.repository import Model


@dataclass(frozen=True)
class Visit:
    """To one of the simulator's stations."""

    model: str
    after: frozenset[int] = frozenset()  # The positions of the visits that it waits for.


Route = Sequence[Visit]


def route_of(model: Model, models: Mapping[str, Model]) -> Route:
    """Nested ensembles are flattened. A BLS model is one visit, whose cost includes the models that it calls."""
    visits: list[Visit] = []

    def add(current: Model, after: frozenset[int]) -> frozenset[int]:
        first = len(visits)
        if not current.config.ensemble_scheduling.step:
            visits.append(Visit(current.name, after))
        sources = {tensor.name: after for tensor in current.config.input}
        for step in steps_in_order(current.config):
            feeders = frozenset().union(*(sources[tensor] for tensor in step.input_map.values()))
            sources |= dict.fromkeys(step.output_map.values(), add(models[step.model_name], feeders))
        return frozenset(range(first, len(visits)))

    add(model, frozenset())
    return visits


def longest_path(route: Route, times: Mapping[str, float]) -> float:
    """The time to pass through a route, where parallel branches overlap."""
    done: list[float] = []
    for visit in route:
        done.append(max((done[index] for index in visit.after), default=0.0) + times.get(visit.model, 0.0))
    return max(done, default=0.0)

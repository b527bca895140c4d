"""The models that a request passes through, in an order in which each comes after those that feed it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perf.members import steps_in_order
from repotool.repository import Model


@dataclass(frozen=True)
class Stop:
    model: str
    after: frozenset[int] = frozenset()  # The positions of the stops that it waits for.


Route = Sequence[Stop]


def route_of(model: Model, models: Mapping[str, Model]) -> Route:
    """Nested ensembles are flattened. A BLS model is one stop, whose cost includes the models that it calls."""
    stops: list[Stop] = []

    def visit(current: Model, after: frozenset[int]) -> frozenset[int]:
        first = len(stops)
        if not current.config.ensemble_scheduling.step:
            stops.append(Stop(current.name, after))
        sources = {tensor.name: after for tensor in current.config.input}
        for step in steps_in_order(current.config):
            feeders = frozenset().union(*(sources[tensor] for tensor in step.input_map.values()))
            sources |= dict.fromkeys(step.output_map.values(), visit(models[step.model_name], feeders))
        return frozenset(range(first, len(stops)))

    visit(model, frozenset())
    return stops


def longest_path(route: Route, times: Mapping[str, float]) -> float:
    """The time to pass through a route, where parallel branches overlap."""
    done: list[float] = []
    for stop in route:
        done.append(max((done[index] for index in stop.after), default=0.0) + times.get(stop.model, 0.0))
    return max(done, default=0.0)

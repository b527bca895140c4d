"""Letting a graph that was exported for one batch size take any smaller batch."""

from repotool.graphs.editing import NewNodes, renamed, replace_all, sizes_of, with_sizes
from repotool.graphs.graph import Graph


def with_filled_batches(graph: Graph, size: int) -> Graph:
    """Real rows are repeated, since zeros may be no valid input. The extra answers are dropped."""
    head, tail = NewNodes(graph, "filling/in"), NewNodes(graph, "filling/out")
    zero = head.constant([0])
    rows = head.add("Gather", head.add("Shape", graph.body.input[0].name), zero)
    repeated = head.add("Mod", head.constant(list(range(size))), rows)
    end = head.add("Gather", head.constant(list(range(size + 1))), rows)  # It fails on a batch that is too large.
    inner_names = {value.name: f"{value.name}/filled" for value in (*graph.body.input, *graph.body.output)}
    for value in graph.body.input:
        head.add("Gather", value.name, repeated, output=inner_names[value.name])
    for value in graph.body.output:
        tail.add("Slice", inner_names[value.name], zero, end, zero, output=value.name)
    inner = renamed(graph, inner_names)
    result = inner.rewritten([*head.nodes, *inner.body.node, *tail.nodes], head.tensors)
    for side, values in ((result.body.input, graph.body.input), (result.body.output, graph.body.output)):
        replace_all(side, [with_sizes(value, ["batch", *sizes_of(value)[1:]]) for value in values])
    return result

"""Which outputs are a classifier's scores, whose best class must not change."""

import re
from collections.abc import Collection, Mapping

from onnx import NodeProto

from repotool.errors import RepotoolError
from repotool.graphs.graph import Graph

_SCORES = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_NOT_SCORES = re.compile(r"embed|hidden|feature|pool|present|past|state|box|audio|wave|latent|image", re.IGNORECASE)
_NORMALIZING = {"LayerNormalization", "RMSNormalization", "LpNormalization", "ReduceL2", "Sqrt", "Tanh"}
_DECIDING = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Softmax", "LogSoftmax", "Sigmoid"}


def find_classifiers(graph: Graph, named: Collection[str]) -> frozenset[str]:
    """In doubt an output counts as scores: to check an embedding's top-1 costs less than to miss a classifier's."""
    outputs = [output.name for output in graph.body.output]
    for name in named:
        if name not in outputs:
            raise RepotoolError(
                f"--classifier names {name!r}, which is no output.", f"The outputs are: {', '.join(outputs)}."
            )
    producers = {name: node for node in graph.body.node for name in node.output}
    return frozenset(name for name in outputs if name in named or _holds_scores(name, producers))


def _holds_scores(name: str, producers: Mapping[str, NodeProto]) -> bool:
    if _SCORES.search(name) or _NOT_SCORES.search(name):
        return bool(_SCORES.search(name))
    # An embedding leaves a normalization with no layer after it.
    pending, seen = [name], set()
    while pending:
        node = producers.get(pending.pop())
        if node is None or node.output[0] in seen or node.op_type in _DECIDING or node.op_type == "Shape":
            continue
        if node.op_type in _NORMALIZING:
            return False
        seen.add(node.output[0])
        pending += node.input
    return True

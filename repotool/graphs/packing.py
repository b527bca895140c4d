"""Running a text encoder's layers on the real tokens alone.

All but attention treats each token by itself, so it can take the tokens of the whole batch as one row, without the
padding between them (ByteDance's Effective Transformer). Tensors are packed where they enter such work, and spread
out again where anything else reads them. The padding then holds another token's values, which the mask hides.
"""

from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from repotool.graphs.editing import NewNodes
from repotool.graphs.graph import ONNX_DOMAINS, Graph, attribute, copy_node, used_names
from repotool.graphs.tokens import NotAnEncoderError, mask_input, observed_shapes

_PREFIX = "packing"
_PRODUCTS = {"MatMul", "MatMulInteger"}
_BY_ELEMENT = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu", "Cast", "Identity"}
_BY_ELEMENT |= {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Reciprocal"}
_ALONG_LAST_AXIS = {"LayerNormalization", "RMSNormalization", "ReduceMean"}
_Shapes = Mapping[str, tuple[int | str, ...]]


def is_packed(graph: Graph) -> bool:
    return any(node.output[0].startswith(f"{_PREFIX}/") for node in graph.body.node)


def packed(graph: Graph) -> Graph:
    """With the same inputs and outputs, and the same answers for all but the padding."""
    if is_packed(graph):
        return graph
    mask = mask_input(graph)
    kinds = _PRODUCTS | _BY_ELEMENT | _ALONG_LAST_AXIS
    masking = _masking(graph, mask)
    candidates = [node for node in graph.body.node if node.op_type in kinds and node.domain in ONNX_DOMAINS]
    candidates = [node for node in candidates if masking.isdisjoint(node.input)]
    shapes = {tensor.name: tuple[int | str, ...](tensor.dims) for tensor in graph.body.initializer}
    names = {name for node in candidates for name in (*node.input, node.output[0]) if name}
    shapes |= observed_shapes(graph, sorted(names - shapes.keys()))
    by_token = [node for node in candidates if _is_by_token(node, shapes)]
    chosen, for_first = _around_products(by_token, shapes), _for_first_token(graph, by_token)
    if not chosen:
        raise NotAnEncoderError("none of its matrix products takes [batch, length, width]")

    new = NewNodes(graph, _PREFIX)
    is_real = new.add("Cast", new.add("Reshape", mask, new.constant([-1])), to=TensorProto.BOOL)
    real_places = new.add("NonZero", is_real)  # [1, tokens], so that a packed tensor keeps its three axes.
    counted = new.add("CumSum", new.add("Cast", is_real, to=TensorProto.INT64), new.constant(0))
    sources = new.add("Reshape", new.add("Sub", counted, new.constant(1)), new.add("Shape", mask))

    def as_rows(tensor: str, name: str) -> str:
        return new.add("Reshape", tensor, new.constant([-1, shapes[name][2]]))

    packs: dict[str, str] = {}
    firsts: dict[str, str] = {}
    for node in graph.body.node:
        if node.output[0] in for_first:
            for name in node.input:
                if name not in for_first and name not in firsts and _holds_tokens(name, shapes):
                    firsts[name] = new.add("Gather", name, new.constant([0]), axis=1)
            new.nodes.append(copy_node(node, [firsts.get(name, name) for name in node.input], node.output))
            continue
        if node.output[0] not in chosen:
            new.nodes.append(node)
            continue
        for name in node.input:
            if name not in packs and _holds_tokens(name, shapes):
                packs[name] = new.add("Gather", as_rows(name, name), real_places)
        output = node.output[0]
        packs[output] = f"{output}/packed"
        new.nodes.append(
            copy_node(node, [packs.get(name, name) for name in node.input], [packs[output], *node.output[1:]])
        )
        new.add("Gather", as_rows(packs[output], output), sources, output=output)  # Dropped where nothing reads it.
    return graph.rewritten(new.nodes, new.tensors)


def _for_first_token(graph: Graph, by_token: list[NodeProto]) -> set[str]:
    """The outputs of those nodes of which only the first token is ever read, as after a classifier's last attention."""
    zeros = {each.name for each in graph.body.initializer if not each.dims and not graph.array(each)}
    eligible, found = {node.output[0] for node in by_token}, set[str]()
    read_whole = {value.name for value in graph.body.output}
    for node in reversed(graph.body.node):
        if node.output[0] in eligible and node.output[0] not in read_whole:
            found.add(node.output[0])
        elif not (node.op_type == "Gather" and attribute(node, "axis") == 1 and node.input[1] in zeros):
            read_whole.update(used_names(node))
    return found


def _masking(graph: Graph, mask: str) -> set[str]:
    """The tensors that are made of the mask and of no other input. What they do to the padding must still be done."""
    of_mask, of_others = {mask}, {value.name for value in graph.body.input} - {mask}
    for node in (node for node in graph.body.node if node.op_type != "Shape"):
        for derived in (of_mask, of_others):
            if not derived.isdisjoint(used_names(node)):
                derived.update(node.output)
    return of_mask - of_others


def _holds_tokens(name: str, shapes: _Shapes) -> bool:
    shape = shapes.get(name, ())
    return len(shape) == 3 and shape[:2] == ("batch", "length") and isinstance(shape[2], int) and shape[2] > 0


def _is_by_token(node: NodeProto, shapes: _Shapes) -> bool:
    others = [shapes[name] for name in node.input if name and not _holds_tokens(name, shapes)]
    if not _holds_tokens(node.output[0], shapes):
        return False
    if node.op_type in _PRODUCTS:
        weight = shapes[node.input[1]]
        return _holds_tokens(node.input[0], shapes) and len(weight) == 2 and all(isinstance(n, int) for n in weight)
    if node.op_type.endswith("Normalization") and (attribute(node, "axis", -1) not in (-1, 2) or any(node.output[1:])):
        return False
    return all(set(shape[:-1]) <= {1} and not any(isinstance(size, str) for size in shape) for shape in others)


def _around_products(nodes: list[NodeProto], shapes: _Shapes) -> set[str]:
    """The outputs of those that are connected with a matrix product. Packing the rest would only cost copies."""
    chosen: set[str] = set()
    touched = {node.output[0] for node in nodes if node.op_type in _PRODUCTS}
    while found := [n for n in nodes if n.output[0] not in chosen and not touched.isdisjoint([*n.input, n.output[0]])]:
        chosen |= {node.output[0] for node in found}
        touched |= {
            name for node in found for name in (*used_names(node), node.output[0]) if _holds_tokens(name, shapes)
        }
    return chosen

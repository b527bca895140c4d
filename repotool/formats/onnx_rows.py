"""Whether an ONNX graph treats its first axis as independent rows, judged by shape inference on trial sizes."""

from collections.abc import Mapping

import onnx

from repotool.formats.onnx_graph import constants, integer_attribute, integer_values, load_skeleton
from repotool.formats.onnx_shapes import GraphShapes
from repotool.formats.signature import Signature
from repotool.tensors.spec import VARIABLE, Shape

_ROWS = 1009  # A prime that no layer has for a width, so it marks the first axis wherever that goes.
_OTHER_SIZE = 64
_SELECTING = frozenset({"NonZero", "NonMaxSuppression", "Unique", "Compress"})


class RowTrial:
    """For a signature whose inputs all have a known rank and a variable first axis."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._model = load_skeleton(signature.path)

    def objection(self) -> str:
        """Why rows of several requests can't share a run. Empty if the graph shows no reason."""
        shapes = GraphShapes(self._model, self._input_shapes(_ROWS))
        tensors = constants(self._model.graph)
        for node in self._model.graph.node:
            if _mixes_rows(node, shapes, tensors):
                return f"its {node.op_type} node works along the first axis, so requests would affect each other"
        selected = _selected_tensors(self._model.graph)
        input_axes = {tensor.axis_name(0) for tensor in self._signature.required_inputs} - {""}
        for output in self._signature.outputs:
            rows, *others = shapes.shape(output.name) or (VARIABLE,)
            if rows not in (VARIABLE, _ROWS) or _ROWS in others:
                return f"output {output.name!r} does not have one row for each row of the input"
            if rows == VARIABLE and output.name in selected and output.axis_name(0) not in input_axes:
                return f"the number of rows in output {output.name!r} depends on the data"
        if not shapes.is_consistent and self._first_axis_is_at_fault():
            return "the graph has one size of the first axis built into it"
        return ""

    def ties_first_axes(self) -> bool:
        """Whether the graph fails when the inputs' first axes differ, which shows them to be one axis."""
        equal = self._input_shapes(_ROWS)
        unequal = {name: (_ROWS + index, *shape[1:]) for index, (name, shape) in enumerate(equal.items())}
        return self._accepts(equal) and not self._accepts(unequal)

    def _first_axis_is_at_fault(self) -> bool:
        """A trial may also fail on the size that was made up for another axis, or on a node that no size suits."""
        if any(VARIABLE in (tensor.shape or ())[1:] for tensor in self._signature.required_inputs):
            return self._accepts(self._input_shapes(1))
        return GraphShapes(self._model).is_consistent

    def _accepts(self, input_shapes: Mapping[str, Shape]) -> bool:
        return GraphShapes(self._model, input_shapes).is_consistent

    def _input_shapes(self, rows: int) -> dict[str, Shape]:
        return {
            tensor.name: (rows, *(_OTHER_SIZE if size == VARIABLE else size for size in (tensor.shape or ())[1:]))
            for tensor in self._signature.required_inputs
        }


def _mixes_rows(node: onnx.NodeProto, shapes: GraphShapes, tensors: Mapping[str, onnx.TensorProto]) -> bool:
    shape = shapes.shape(node.input[0] if node.input else "") or ()
    match node.op_type:
        case "LSTM" | "GRU" | "RNN":
            axes = [integer_attribute(node, "layout", 0)]  # The time axis.
        case "Softmax" | "LogSoftmax":
            axes = [integer_attribute(node, "axis", -1)]
        case "Gather":
            axes = [integer_attribute(node, "axis", 0)]
        case "MatMul":
            axes = [-1]
        case "ReduceMean" | "CumSum":
            listed = [axis for attribute in node.attribute if attribute.name == "axes" for axis in attribute.ints]
            axes = listed or integer_values(tensors.get(node.input[-1] if node.input else "")) or []
        case _:
            axes = []
    return any(-len(shape) <= axis < len(shape) and shape[axis] == _ROWS for axis in axes)


def _selected_tensors(graph: onnx.GraphProto) -> set[str]:
    """The tensors downstream of an operator that picks rows by their values, as a detector's last stage does."""
    selected: set[str] = set()
    for node in graph.node:
        # A scatter puts the picked rows back, and has the shape of its first operand.
        operands = node.input[:1] if node.op_type in ("ScatterND", "ScatterElements") else node.input
        if node.op_type in _SELECTING or not selected.isdisjoint(operands):
            selected.update(node.output)
    return selected

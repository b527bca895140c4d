"""Whether an ONNX graph treats its first axis as independent rows, judged by its shapes at trial sizes."""

import math
from collections.abc import Collection, Mapping

from repotool.formats.onnx_graph import SELECTING, GraphNode, WeightlessGraph
from repotool.formats.onnx_session import open_session
from repotool.formats.signature import Signature
from repotool.tensors.spec import VARIABLE, Shape

_ROWS = 1009  # A prime that no layer has for a width, so it marks the first axis wherever that goes.
_OTHER_SIZE = 64
_MIXING = frozenset({"LSTM", "GRU", "RNN", "Softmax", "LogSoftmax", "Gather", "MatMul", "ReduceMean", "CumSum"})


class RowTrial:
    """For a signature whose inputs all have a known rank and a variable first axis."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._graph = WeightlessGraph(signature.path)

    def objection(self) -> str:
        """Why rows of several requests can't share a run. Empty if the graph shows no reason."""
        mixing = [node for node in self._graph.nodes if node.op_type in _MIXING and node.inputs]
        shapes = self._shapes(self._input_shapes(_ROWS), [node.inputs[0] for node in mixing])
        for node in mixing:
            if self._mixes_rows(node, (shapes or {}).get(node.inputs[0], ())):
                return f"its {node.op_type} node works along the first axis, so requests would affect each other"
        if fault := self._row_count_fault(shapes or {}, [tensor.name for tensor in self._signature.outputs]):
            return fault
        if shapes is None and self._first_axis_is_at_fault():
            return "the graph has one size of the first axis built into it"
        return ""

    def row_count_fault(self, outputs: Collection[str]) -> str:
        """The part of `objection` that leaves no doubt: one of these outputs can't be cut into the input's rows."""
        shapes = self._shapes(self._input_shapes(_ROWS)) or {}
        return self._row_count_fault({name: shape[:1] for name, shape in shapes.items()}, outputs)

    def keeps_rows(self, output: str) -> bool:
        """Whether the graph gives it a row for each of the input's, whatever shapes the file declares."""
        return (self._shapes(self._input_shapes(_ROWS)) or {}).get(output, ())[:1] == (_ROWS,)

    def ties_first_axes(self) -> bool:
        """Whether the graph fails when the inputs' first axes differ, which shows them to be one axis."""
        equal = self._input_shapes(_ROWS)
        unequal = {name: (_ROWS + index, *shape[1:]) for index, (name, shape) in enumerate(equal.items())}
        return self._shapes(equal) is not None and self._shapes(unequal) is None

    def squeezed_outputs(self) -> list[str]:
        """Those that lose an axis when there is one row, as after `squeeze()` with no axis named."""
        if not self._graph.has_bare_squeeze():
            return []
        many, one = (self._shapes(self._input_shapes(rows)) or {} for rows in (_ROWS, 1))
        names = (tensor.name for tensor in self._signature.outputs)
        return [name for name in names if name in one and len(one[name]) < len(many.get(name, ()))]

    def _row_count_fault(self, shapes: Mapping[str, Shape], outputs: Collection[str]) -> str:
        selected = _selected_tensors(self._graph.nodes)
        input_axes = {tensor.axis_name(0) for tensor in self._signature.required_inputs} - {""}
        for output in (tensor for tensor in self._signature.outputs if tensor.name in outputs):
            rows, *others = shapes.get(output.name) or (VARIABLE,)
            if rows not in (VARIABLE, _ROWS) or _ROWS in others:
                return f"output {output.name!r} does not have one row for each row of the input"
            if rows == VARIABLE and output.name in selected and output.axis_name(0) not in input_axes:
                return f"the number of rows in output {output.name!r} depends on the data"
        return ""

    def _first_axis_is_at_fault(self) -> bool:
        """A trial may also fail on the size that was made up for another axis, or on a node that no size suits."""
        if any(VARIABLE in (tensor.shape or ())[1:] for tensor in self._signature.required_inputs):
            return self._shapes(self._input_shapes(1)) is not None
        return self._shapes(None) is not None

    def _shapes(self, inputs: Mapping[str, Shape] | None, inner: Collection[str] = ()) -> dict[str, Shape] | None:
        """Of the outputs, and of the `inner` tensors. None if some node can't take the shapes that reach it."""
        reshapes = [node for node in self._graph.nodes if node.op_type == "Reshape" and node.inputs and node.outputs]
        ends = [(node.inputs[0], node.outputs[0]) for node in reshapes]
        wanted = {*inner, *(name for pair in ends for name in pair)} - {"", *self._graph.stored_shapes, *(inputs or ())}
        report = open_session(self._graph.encode(inputs, sorted(wanted)))
        if report.fault and (report.fault.kind == "invalid" or "ShapeInferenceError" in report.fault.reason):
            return None
        shapes = {name: tensor.shape or () for name, tensor in report.outputs.items()} | dict(inputs or {})
        for pair in ends:  # Inference doesn't count the elements.
            before, after = (shapes.get(name) for name in pair)
            if before and after and VARIABLE not in before + after and math.prod(before) != math.prod(after):
                return None
        return shapes

    def _input_shapes(self, rows: int) -> dict[str, Shape]:
        return {
            tensor.name: (rows, *(_OTHER_SIZE if size == VARIABLE else size for size in (tensor.shape or ())[1:]))
            for tensor in self._signature.required_inputs
        }

    def _mixes_rows(self, node: GraphNode, shape: Shape) -> bool:
        match node.op_type:
            case "LSTM" | "GRU" | "RNN":
                axes = [node.attribute("layout", 0)]  # The time axis.
            case "Softmax" | "LogSoftmax":
                axes = [node.attribute("axis", -1)]
            case "Gather":
                axes = [node.attribute("axis", 0)]
            case "MatMul":
                axes = [-1]
            case _:
                axes = node.attributes.get("axes") or self._graph.integer_values(node.inputs[-1]) or []
        return any(-len(shape) <= axis < len(shape) and shape[axis] == _ROWS for axis in axes)


def _selected_tensors(nodes: list[GraphNode]) -> set[str]:
    """The tensors downstream of an operator that picks rows by their values, as a detector's last stage does."""
    selected: set[str] = set()
    for node in nodes:
        # A scatter puts the picked rows back, and has the shape of its first operand.
        operands = node.inputs[:1] if node.op_type in ("ScatterND", "ScatterElements") else node.inputs
        if node.op_type in SELECTING or not selected.isdisjoint(operands):
            selected.update(node.outputs)
    return selected

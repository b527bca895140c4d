"""What ONNX Runtime's session reports for a graph, which is what Triton holds a config to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from repotool.formats.errors import SignatureUnavailableError
from repotool.formats.onnx_graph import SELECTING, WeightlessGraph
from repotool.formats.onnx_session_process import SESSION_PROCESS, TIME_LIMIT_SECONDS
from repotool.formats.onnx_wire import RUNTIME_TYPES
from repotool.formats.signature import ModelTensor, SessionFault, Signature
from repotool.tensors.spec import VARIABLE

_SMALL_GRAPH = 40
# What ONNX Runtime's errors say about its own source code.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Failed to load model with error: |/\S+\.(?:cc|h):\d+ .*?\) ")


@dataclass(frozen=True)
class SessionReport:
    """A tensor of unknown rank has the shape (), as it has for Triton."""

    outputs: Mapping[str, ModelTensor] = field(default_factory=dict)
    unoptimized: Mapping[str, ModelTensor] = field(default_factory=dict)  # Before constants were folded.
    fault: SessionFault | None = None


def open_session(model: bytes, *, optimize: bool = True) -> SessionReport:
    """`model` is from `WeightlessGraph.encode`."""
    # The higher levels fuse nodes, which changes no output's shape.
    answer = SESSION_PROCESS.request(model, "ORT_ENABLE_BASIC" if optimize else "ORT_DISABLE_ALL")
    if answer is None:
        return SessionReport(fault=SessionFault("unchecked", f"it crashed, or took over {TIME_LIMIT_SECONDS} s"))
    sides = (answer.get("outputs", {}), answer.get("unoptimized", {}))
    outputs, unoptimized = ({name: _tensor(name, *entry) for name, entry in side.items()} for side in sides)
    return SessionReport(outputs, unoptimized, _fault(answer) if "error" in answer else None)


def _tensor(name: str, type_name: str, sizes: list[int | str | None]) -> ModelTensor:
    shape = tuple(max(size, VARIABLE) if isinstance(size, int) else VARIABLE for size in sizes)
    names = tuple(size if isinstance(size, str) else "" for size in sizes)
    return ModelTensor(name, RUNTIME_TYPES.get(type_name), shape, names)


def _fault(answer: Mapping[str, Any]) -> SessionFault:
    error, version = answer["error"], ".".join(answer["version"].split(".")[:2])
    reason = " ".join(_NOISE.sub("", error).split())[:300].rstrip(".")
    if "outputs" in answer:
        return SessionFault("no kernel" if "NOT_IMPLEMENTED" in error else "unchecked", reason, version)
    if re.search("Unsupported model IR version|under development|bad_alloc|[Ee]xternal", error):
        return SessionFault("unchecked", reason, version)
    is_unknown = re.search("is not a registered function/op|No Op registered", error)
    return SessionFault("unknown operator" if is_unknown else "invalid", reason, version)


def with_session_outputs(signature: Signature, *, optimize: bool = True, lost_at: tuple[str, ...] = ()) -> Signature:
    """The outputs as ONNX Runtime reports them. Those that Triton's may report otherwise are listed as unsure.

    `lost_at` are the operators at which Triton's ONNX Runtime, being older, loses a size that folding has settled.
    """
    losing, masked = [], set()
    try:
        graph = WeightlessGraph(signature.path)
    except SignatureUnavailableError:
        report = SessionReport(fault=SessionFault("unchecked", "the graph is over 256 MiB"))
    else:
        report = open_session(graph.encode(), optimize=optimize)
        losing = [op_type for op_type in lost_at if graph.find_nodes(op_type)]
        masked = graph.selected_by_constants()
        signature = replace(signature, may_change_rows=bool(report.outputs) and _may_change_rows(graph, signature))
    outputs, unsure = [], {}
    for declared in {tensor.name: tensor for tensor in signature.outputs}.values():
        found = report.outputs.get(declared.name)
        if found is None or (report.fault and report.fault.kind == "unchecked"):
            unsure[declared.name] = "ONNX Runtime could not work it out here"
        elif declared.name in masked and VARIABLE in (report.unoptimized[declared.name].shape or ())[1:]:
            unsure[declared.name] = "they follow from a constant mask, which only some ONNX Runtimes work out"
        elif losing and found.shape != report.unoptimized[declared.name].shape:
            unsure[declared.name] = f"that release's ONNX Runtime may lose a computed size at {losing[0]}"
            found = report.unoptimized[declared.name]
        outputs.append(_as_reported(declared, found) if found and not declared.unsupported else declared)
    return replace(signature, outputs=tuple(outputs), unsure_outputs=unsure, session_fault=report.fault)


def _may_change_rows(graph: WeightlessGraph, signature: Signature) -> bool:
    """A small graph is always tried. A large one is, where an operator or the name of an axis gives a reason."""
    if graph.node_count <= _SMALL_GRAPH or graph.has_bare_squeeze() or any(map(graph.find_nodes, SELECTING)):
        return True
    rows = {tensor.axis_name(0) for tensor in signature.required_inputs if tensor.shape} - {""}
    names = (tensor.axis_name(0) for tensor in signature.outputs if tensor.shape)
    return any(name not in rows and not name.endswith("_dim_0") for name in names)  # PyTorch's, for an unnamed axis.


def _as_reported(declared: ModelTensor, found: ModelTensor) -> ModelTensor:
    has_rank = bool(found.shape) or declared.shape == ()
    return replace(found, datatype=declared.datatype or found.datatype, shape=found.shape if has_rank else None)

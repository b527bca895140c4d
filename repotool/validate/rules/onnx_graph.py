"""An ONNX file on its own: whether the ONNX Runtime in Triton opens it, and can carry its tensors."""

from repotool.backends.onnxruntime import BF16_SINCE
from repotool.backends.releases import find_release, version_key
from repotool.repository.diagnostics import Diagnostic
from repotool.tensors.datatypes import DataType
from repotool.validate.rule import ERROR, Diagnostics, Rule, quoted
from repotool.validate.rules.backend import NOT_IN_RELEASE
from repotool.validate.rules.files import UNREAD_SIGNATURE
from repotool.validate.rules.signatures import UNSUPPORTED_TENSOR, FileComparison

INVALID_GRAPH = Rule(
    "invalid-graph",
    ERROR,
    "ONNX Runtime refuses the graph: a node reads a tensor that nothing provides, types or shapes clash, or an "
    "operator is unknown, or has no kernel for the CPU that the config asks for.",
    "Export the model again. For an operator of your own, name its library in `model_operations`.",
)
_NO_TENSORS = ("sequence", "map", "optional", "sparse tensor", "opaque")


def check_graph(comparison: FileComparison) -> Diagnostics:
    """At most one diagnostic, the first that Triton would meet."""
    if found := _check_release(comparison) or _check_types(comparison) or _check_session(comparison):
        yield found


def _check_release(comparison: FileComparison) -> Diagnostic | None:
    model, signature = comparison.model, comparison.signature
    if not model.options.triton_release:
        return None
    release = find_release(model.options.triton_release)
    found = {
        "IR version": signature.ir_version or 0,
        "opset": signature.opsets.get("ai.onnx", 0),
        "ai.onnx.ml opset": signature.opsets.get("ai.onnx.ml", 0),
    }
    limits = dict(zip(found, (*release.onnx_limits, release.onnx_ml_opset), strict=True))
    if not (over := [what for what in found if found[what] > limits[what]]):
        return None
    has, reads = (" and ".join(f"{what} {values[what]}" for what in over) for values in (found, limits))
    if release.onnx_runtime is None:
        message = f"Whether Triton {release.name} reads {has} is not known to this repotool."
        return UNREAD_SIGNATURE.at(model, signature.path, message, "")
    runtime = f"Triton {release.name} has ONNX Runtime {release.onnx_runtime}"
    message = f"{comparison.file} has {has}. {runtime}, which reads up to {reads}."
    return NOT_IN_RELEASE.at(model, signature.path, message, f"Export it with {reads} or lower, or use a newer Triton.")


def _check_types(comparison: FileComparison) -> Diagnostic | None:
    model, signature = comparison.model, comparison.signature
    completes = model.options.auto_complete and not model.written.output
    listed = {tensor.name for _, tensor in model.tensors()} | {tensor.name for tensor in signature.required_inputs}
    tensors = (*signature.inputs, *signature.outputs)
    used = [tensor for tensor in tensors if tensor.name in listed or (completes and tensor in signature.outputs)]
    # The backend lists every tensor before it looks at the config, and gives up on one that is no tensor.
    for tensor in tensors:
        if tensor.unsupported in _NO_TENSORS or (tensor.unsupported and tensor in used):
            message = f"'{tensor.name}' in {comparison.file} is of type {tensor.unsupported}, which Triton can't carry."
            help = "Export it with a cast to or from an ordinary type."
            if tensor.unsupported in _NO_TENSORS:
                help = "Export it with plain tensors; with skl2onnx, pass options={'zipmap': False}."
            elif tensor in signature.outputs:
                help += " Or list only the other outputs in the config."
            return UNSUPPORTED_TENSOR.at(model, signature.path, message, help)
    release = model.options.triton_release
    if release and release < BF16_SINCE and (names := [each.name for each in used if each.datatype is DataType.BF16]):
        message = f"{comparison.file} has {quoted(names)} in BF16, which the backend carries only from {BF16_SINCE} on."
        help = "Export it with FP32 or FP16 inputs and outputs, or use a newer Triton."
        return NOT_IN_RELEASE.at(model, signature.path, message, help)
    return None


def _check_session(comparison: FileComparison) -> Diagnostic | None:
    model, config, path = comparison.model, comparison.model.config, comparison.signature.path
    if (fault := comparison.signature.session_fault) is None:
        return None
    runtime = f"ONNX Runtime {fault.runtime_version}".rstrip()
    theirs = find_release(model.options.triton_release).least_onnx_runtime if model.options.triton_release else None
    is_older = bool(theirs and fault.runtime_version and version_key(fault.runtime_version) < version_key(theirs))
    accelerators = config.optimization.execution_accelerators
    has_more_operators = bool(
        config.model_operations.op_library_filename
        or accelerators.gpu_execution_accelerator
        or accelerators.cpu_execution_accelerator
    )
    on_cpu = any(group.kind == group.KIND_CPU for group in config.instance_group)
    help = "Load the model in Triton to check it."
    if fault.kind == "no kernel" and not on_cpu:
        message = f"{comparison.file} loads only on a GPU, if at all. On the CPU, {runtime} says: {fault.reason}."
        return UNREAD_SIGNATURE.at(model, path, message, help)
    if fault.kind == "unchecked" or is_older or (fault.kind != "invalid" and has_more_operators):
        message = f"The graph and the outputs' sizes were not checked. Here, {runtime} can't open {comparison.file}"
        return UNREAD_SIGNATURE.at(model, path, f"{message}: {fault.reason}.", help)
    help = {
        "unknown operator": "Export it with standard operators. For one of your own, name its library: "
        'model_operations { op_library_filename: "..." }.',
        "no kernel": "Export it with that operator in FP32, or run it as KIND_GPU if CUDA has the kernel.",
    }.get(fault.kind, "Export the model again, with its weights, and check that onnxruntime.InferenceSession opens it.")
    return INVALID_GRAPH.at(model, path, f"{runtime} refuses {comparison.file}: {fault.reason}.", help)

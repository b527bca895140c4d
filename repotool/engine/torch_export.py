"""Exporting TorchScript and `.pt2` programs to ONNX, and checking that the export computes the same."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from repotool.data import synthetic
from repotool.engine.profiles import ShapeOptions
from repotool.errors import RepotoolError
from repotool.extras import require
from repotool.formats.signature import ModelFormat, ModelTensor, Profile, Signature
from repotool.output.silence import without_warnings
from repotool.runtimes.base import ModelRunError
from repotool.runtimes.onnx import OnnxRuntime
from repotool.tensors.compare import largest_error
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, TensorSpec
from repotool.tensors.wire import Array

_OPSET = 18
_TRACED_ROWS, _CHECKED_ROWS = 2, 3
_TOLERANCE = 0.01  # Of the largest value.
_EXPORT_YOURSELF = "Export it with torch.onnx.export from the Python model, and give that file."


def export_to_onnx(signature: Signature, shapes: ShapeOptions, target: Path) -> Profile:
    """Returns the bounds that the program sets on its inputs, by their names in the ONNX file."""
    if signature.format not in (ModelFormat.TORCHSCRIPT, ModelFormat.TORCH_EXPORT):
        raise RepotoolError(
            f"{signature.path} is in the format {signature.format.label}, from which no engine can be built.",
            "Give an ONNX file, a TorchScript file, or a .pt2 saved by torch.export.save.",
        )
    torch = require("torch", "torch", "Exporting a PyTorch model")
    try:
        with without_warnings():
            if signature.format is ModelFormat.TORCH_EXPORT:
                return _export_program(torch, signature, target)
            _export_script(torch, signature, shapes, target)
            return {}
    except RepotoolError:
        raise
    except Exception as error:  # The exporters raise every kind.
        lines = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        raise RepotoolError(
            f"PyTorch could not export {signature.path} to ONNX: {lines[-1][:400]}",
            f"Check the inputs' types and shapes (--input). Or: {_EXPORT_YOURSELF}",
        ) from error


def _export_program(torch: Any, signature: Signature, target: Path) -> Profile:
    require("onnxscript", "torch", "Exporting a .pt2 program")
    program = torch.export.load(signature.path)
    names = [output.name for output in signature.outputs]
    torch.onnx.export(program, f=target, output_names=names, dynamo=True, verbose=False)
    bounds = signature.profiles[0].values()
    return dict(zip(program.graph_signature.user_inputs, bounds, strict=True))


def _export_script(torch: Any, signature: Signature, shapes: ShapeOptions, target: Path) -> None:
    if not signature.inputs_known or any(tensor.unsupported for tensor in signature.required_inputs):
        raise RepotoolError(f"{signature.path} takes arguments that are not plain tensors.", _EXPORT_YOURSELF)
    module = torch.jit.load(signature.path, map_location="cpu").eval()
    examples = {tensor.name: _example_of(tensor, shapes, signature.path) for tensor in signature.required_inputs}
    specs = [spec for spec, _ in examples.values()]

    def inputs(rows: int) -> dict[str, Array]:
        sizes = {
            name: (rows, *shape[1:]) if spec.shape[:1] == (VARIABLE,) else shape
            for name, (spec, shape) in examples.items()
        }
        ranges = {name: synthetic.SampleShapeRange(shape, shape) for name, shape in sizes.items()}
        return next(synthetic.synthetic_samples(specs, ranges))

    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, inputs(_TRACED_ROWS).values())),
        target,
        input_names=list(examples),
        output_names=[output.name for output in signature.outputs],
        dynamic_axes={spec.name: _variable_axes(spec, specs) for spec in specs},
        opset_version=_OPSET,
        dynamo=False,
    )
    other = inputs(_CHECKED_ROWS)
    with torch.no_grad():
        results = torch.utils._pytree.tree_leaves(module(*map(torch.from_numpy, other.values())))
    _check_export(signature.path, target, other, [result.detach().double().numpy() for result in results])


def _example_of(tensor: ModelTensor, shapes: ShapeOptions, path: Path) -> tuple[TensorSpec, Shape]:
    """The input with its variable axes, and a shape to trace it with. TorchScript records neither."""
    given = [shape for shape in shapes.shapes_of(tensor.name) if shape]
    declared = tensor.shape if tensor.shape and set(tensor.shape) != {VARIABLE} else None
    example = (given[-1] if given else None) or declared or tensor.traced_shape
    if example is None or VARIABLE in example[1:]:
        raise RepotoolError(
            f"{path} doesn't record the shape of input {tensor.name!r}.",
            f"Give it, as in --max-shapes {tensor.name}:32x3x224x224. If it is not FP32, add --input "
            f"{tensor.name}:TYPE:DIMS.",
        )
    datatype = tensor.datatype or DataType.FP32
    is_tokens = datatype.is_integer and len(example) == 2 and bool(given)
    varies = [len({shape[axis] for shape in given}) > 1 or is_tokens or not axis for axis in range(len(example))]
    pattern = declared or tuple(VARIABLE if varied else size for size, varied in zip(example, varies, strict=True))
    return TensorSpec(tensor.name, datatype, pattern), example


def _variable_axes(spec: TensorSpec, specs: Sequence[TensorSpec]) -> dict[int, str]:
    """Inputs of one form, such as ids and their mask, share their axes."""
    first_alike = next(each.name for each in specs if each.shape == spec.shape)
    axes = (axis for axis, size in enumerate(spec.shape) if size == VARIABLE)
    return {axis: f"{first_alike}_axis_{axis}" if axis else "batch" for axis in axes}


def _check_export(path: Path, exported: Path, inputs: Mapping[str, Array], expected: Sequence[Array]) -> None:
    """On another batch size than was traced, since tracing may build sizes and branches into the graph."""
    cause = f"The ONNX export of {path} doesn't compute what PyTorch does"
    with OnnxRuntime(exported) as runtime:
        try:
            outputs = runtime.run({name: inputs[name] for name in runtime.input_names})
        except ModelRunError as error:
            raise RepotoolError(f"{cause}: {error.cause}", _EXPORT_YOURSELF) from error
    for (name, actual), wanted in zip(outputs.items(), expected, strict=True):
        allowed = _TOLERANCE * np.abs(wanted).max(initial=1e-6)
        if actual.shape != wanted.shape or largest_error(wanted, actual).size > allowed:
            raise RepotoolError(f"{cause}: output {name!r} differs.", _EXPORT_YOURSELF)

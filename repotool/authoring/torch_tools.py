"""The jobs that need PyTorch itself. They run code from the model file, so each is done only when asked for."""

import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from repotool.authoring.hints import require_complete
from repotool.errors import RepotoolError
from repotool.extras import require
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.formats.torch_types import typed_tensor
from repotool.output.silence import without_warnings
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape

# The size of a variable first axis, and of the other variable axes. What differs between the runs is variable.
_TRIAL_SIZES = ((2, 64), (3, 96))
_STARRED = re.compile(r"(args|inputs|tensors)_\d+")


def compile_export(source: Path, package: Path) -> None:
    """Compile a `torch.export` program, for the device that it was exported on, into an AOTInductor package."""
    torch = require("torch", "torch", "Compiling a torch.export program")
    try:
        with warnings.catch_warnings(action="ignore"), source.open("rb") as file:
            program = _taking_keywords(torch, torch.export.load(file))
            torch._inductor.aoti_compile_and_package(program, package_path=str(package))
    except Exception as error:  # The compiler raises anything, down to AssertionError.
        raise RepotoolError(
            f"PyTorch {torch.__version__} could not compile {source}: {_gist(error)}",
            "It needs a C++ compiler on PATH, and the PyTorch version and the kind of device that made the export.",
        ) from error


def _taking_keywords(torch: Any, program: Any) -> Any:
    """A package keeps the names of keyword arguments alone. The tensors' order, and so INPUT__0, stays as it is."""
    call = program.module_call_graph[0].signature
    positional, keywords = program.example_inputs or ((), {})
    names = (call.forward_arg_names or [])[: len(positional)]
    if positional and len(names) == len(positional) and not any(map(_STARRED.fullmatch, names)):
        example = (), {**dict(zip(names, positional, strict=True)), **keywords}
        call.in_spec = torch.utils._pytree.tree_structure(example)
        program.example_inputs = example
    return program


def export_with_filled_batches(source: Path, size: int, target: Path) -> None:
    """Export again a program of this fixed batch size, so that it repeats the rows of a smaller batch."""
    torch = require("torch", "torch", "--pad-batch")
    trees = torch.utils._pytree

    def forward(module: Any, **tensors: Any) -> Any:
        rows = trees.tree_leaves(tensors)[0].shape[0]
        filled = trees.tree_map(lambda each: each[torch.arange(size, device=each.device) % rows], tensors)
        return trees.tree_map(lambda each: each[torch.arange(rows, device=each.device)], module.inner(**filled))

    try:
        with without_warnings(), source.open("rb") as file:
            program = _taking_keywords(torch, torch.export.load(file))
            module = type("Filled", (torch.nn.Module,), {"forward": forward})()
            module.inner, example = program.module(), program.example_inputs[1]
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD  # The exporter reads the names from the signature.
            vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in ("self", *example)])
            batch = torch.export.Dim("batch", min=1, max=size)
            axes = trees.tree_map(lambda each: (batch, *[torch.export.Dim.AUTO] * (each.ndim - 1)), example)
            torch.export.save(torch.export.export(module, (), example, dynamic_shapes=axes), target)
    except Exception as error:  # The exporter raises anything.
        raise RepotoolError(
            f"PyTorch could not add padding to {source}: {_gist(error)}", "Export it again with a variable first axis."
        ) from error


def with_observed_outputs(signature: Signature) -> Signature:
    """Fill in the outputs that the file doesn't describe, by running the model on zeros at two sizes."""
    if signature.format not in (ModelFormat.TORCHSCRIPT, ModelFormat.TORCH_AOTI):
        return signature
    require_complete(replace(signature, outputs=(), outputs_known=True))
    torch = require("torch", "torch", "--trial-run")
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode():
            run = _load(torch, signature)
            results = [run(_zeros(torch, signature, *sizes)) for sizes in _TRIAL_SIZES]
    except Exception as error:  # The model's own code raises.
        raise RepotoolError(
            f"{signature.path} failed in the trial run: {_gist(error)}",
            "Check the inputs' types and dims, and give --max-batch-size 0 if the model has no batch axis. "
            "Or describe the outputs with --output.",
        ) from error
    declared = signature.outputs or [ModelTensor(f"OUTPUT__{index}") for index in range(len(results[0]))]
    outputs = (
        tensor if tensor.datatype and tensor.shape is not None else _observed(tensor, first, second)
        for tensor, first, second in zip(declared, *results, strict=True)
    )
    return replace(signature, outputs=tuple(outputs))


def _load(torch: Any, signature: Signature) -> Callable[[list[Any]], Sequence[Any]]:
    if signature.format is ModelFormat.TORCH_AOTI:
        loader = torch._inductor.aoti_load_package(str(signature.path)).loader
        return lambda arguments: loader.run(arguments)
    module = torch.jit.load(signature.path, map_location="cpu").eval()

    def run(arguments: list[Any]) -> Sequence[Any]:
        names = [tensor.name for tensor in signature.inputs]
        result = module(*arguments) if signature.inputs_known else module(dict(zip(names, arguments, strict=True)))
        return result if isinstance(result, tuple) else [result]

    return run


def _zeros(torch: Any, signature: Signature, rows: int, length: int) -> list[Any]:
    arguments = []
    for tensor in signature.inputs:
        assert tensor.datatype is not None
        shape = _trial_shape(signature, tensor, rows, length)
        if tensor.datatype is DataType.BYTES:
            arguments.append(["text"] * shape[0])
        else:
            dtype = getattr(torch, tensor.datatype.dtype.name)
            arguments.append(torch.zeros(shape, dtype=dtype, device=signature.details.get("device", "cpu")))
    return arguments


def _trial_shape(signature: Signature, tensor: ModelTensor, rows: int, length: int) -> Shape:
    """A compiled package doesn't check its bounds, so the sizes are kept inside them here."""
    bounds = signature.profiles[0].get(tensor.name) if signature.profiles else None
    shape = []
    for axis, size in enumerate(tensor.shape or ()):
        wanted = length if axis else rows
        if bounds:
            least, most = bounds.minimum[axis], bounds.maximum[axis]
            step = rows - _TRIAL_SIZES[0][0]  # Keeps the two runs apart where a bound would make them equal.
            wanted = max(least + step, wanted if most == VARIABLE else min(wanted, most - 1 + step))
        shape.append(wanted if size == VARIABLE else size)
    return tuple(shape)


def _observed(tensor: ModelTensor, first: Any, second: Any) -> ModelTensor:
    shape = tuple(size if size == other else VARIABLE for size, other in zip(first.shape, second.shape, strict=False))
    return replace(typed_tensor(str(first.dtype).removeprefix("torch.")), name=tensor.name, shape=shape)


def _gist(error: Exception) -> str:
    """TorchScript puts the cause last, under a trace of its own; the compiler puts it first."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1] if "TorchScript" in lines[0] else lines[0]

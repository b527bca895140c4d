"""TorchScript files and `.pt2` archives, as functions from named inputs to named outputs, by Triton's rules."""

import importlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from repotool.formats.reading import read_signature
from repotool.formats.signature import ModelFormat, ModelTensor, ShapeRange, Signature
from repotool.runtimes.base import ModelLoadError, ModelRunError
from repotool.tensors.spec import VARIABLE, format_shape, shape_fits

Values = Mapping[str, Any]  # Tensors, and lists of strings.
TorchProgram = Callable[[Values], dict[str, Any]]
_INDEXED = re.compile(r".*__(\d+)")


def load_torchscript(torch: Any, path: Path, device: Any) -> Any:
    """With no device, the weights go where they were when the file was saved."""
    # TorchScript is deprecated, and is still what most repositories hold.
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.load(str(path), map_location=device).eval()


def torchscript_program(module: Any, inputs: Sequence[str], outputs: Sequence[str]) -> TorchProgram:
    arguments = module.forward.schema.arguments[1:]
    positions = _positions(outputs)

    def name_outputs(result: Any) -> dict[str, Any]:
        if isinstance(result, dict) and all(name in result for name in outputs):
            return result
        return _pick(list(_leaves(result)), positions)

    if len(arguments) == 1 and arguments[0].type.kind() == "DictType":
        return lambda values: name_outputs(module.forward(dict(values)))
    keywords = _keywords([argument.name for argument in arguments], inputs)
    return lambda values: name_outputs(module.forward(**{keywords[name]: values[name] for name in values}))


def _keywords(arguments: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    if set(inputs) <= set(arguments):
        return {name: name for name in inputs}
    positions = _positions(inputs)
    if beyond := [name for name, position in positions.items() if position >= len(arguments)]:
        raise ModelLoadError(f"The input '{beyond[0]}' matches no argument of forward({', '.join(arguments)}).")
    return {name: arguments[position] for name, position in positions.items()}


def _positions(names: Sequence[str]) -> dict[str, int]:
    """The `__N` of each name if all have one, or else their order."""
    indexed = {name: int(match[1]) for name in names if (match := _INDEXED.fullmatch(name))}
    return indexed if len(indexed) == len(names) else {name: position for position, name in enumerate(names)}


def _leaves(result: Any) -> Iterator[Any]:
    is_strings = isinstance(result, list) and all(isinstance(each, str) for each in result)
    if isinstance(result, tuple | list | dict) and not is_strings:
        for each in result.values() if isinstance(result, dict) else result:
            yield from _leaves(each)
    else:
        yield result


def _pick(results: Sequence[Any], positions: Mapping[str, int]) -> dict[str, Any]:
    for name, position in positions.items():
        if position >= len(results):
            raise ModelRunError(f"The output '{name}' is number {position}, but the model returned {len(results)}.")
    return {name: results[position] for name, position in positions.items()}


def archive_program(
    torch: Any, path: Path, device: Any, inputs: Sequence[str], outputs: Sequence[str], capturable: bool
) -> TorchProgram:
    signature = read_signature(path)
    if signature.format not in (ModelFormat.TORCH_EXPORT, ModelFormat.TORCH_AOTI):
        raise ModelLoadError(f"{path} is not a `.pt2` archive: its format is {signature.format.label}.")
    sources = _flat_positions(signature.inputs, inputs, "INPUT", signature.inputs_known)
    if sorted(sources.values()) != list(range(len(signature.inputs) if signature.inputs_known else len(inputs))):
        raise ModelLoadError(f"{path} takes {_names(signature.inputs)}, and each must be given once.")
    order = sorted(sources, key=sources.__getitem__)
    positions = _flat_positions(signature.outputs, outputs, "OUTPUT", signature.outputs_known)
    if signature.format is ModelFormat.TORCH_AOTI:
        run = _compiled(signature, device, capturable)
    else:
        run = _exported(torch, path, device)
    return lambda values: _pick(run([values[name] for name in order]), positions)


def _flat_positions(tensors: Sequence[ModelTensor], names: Sequence[str], prefix: str, known: bool) -> dict[str, int]:
    positions = {name: position for position, each in enumerate(tensors) for name in (each.name, *each.aliases)}
    if not known:
        positions |= {name: int(match[1]) for name in names if (match := re.fullmatch(prefix + r"__(\d+)", name))}
    if unknown := [name for name in names if name not in positions]:
        raise ModelLoadError(f"The model has no {prefix.lower()} '{unknown[0]}'.", f"It has {_names(tensors)}.")
    return {name: positions[name] for name in names}


def _names(tensors: Sequence[ModelTensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)


def _compiled(signature: Signature, device: Any, capturable: bool) -> Callable[[list[Any]], Any]:
    built_for = signature.details.get("device", device.type)
    if built_for != device.type:
        raise ModelLoadError(
            f"{signature.path} was compiled for {built_for}, and can't run on {device.type}.",
            "Change the instance group's kind, or compile it again.",
        )
    # The usual runner waits on CUDA events, which a graph can't capture.
    package = importlib.import_module("torch._inductor").aoti_load_package(
        str(signature.path), run_single_threaded=capturable, device_index=-1 if device.index is None else device.index
    )
    bounds = signature.profiles[0] if signature.profiles else {}

    def run(tensors: list[Any]) -> Any:
        for expected, tensor in zip(signature.inputs, tensors, strict=False):
            _check_input(expected, bounds.get(expected.name), tensor)
        return package.loader.run(tensors)  # Calling the package itself parses its call spec every time.

    return run


def _check_input(expected: ModelTensor, bounds: ShapeRange | None, tensor: Any) -> None:
    """Compiled code checks nothing, and would read past the end of a tensor of another shape or type."""
    shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    if expected.datatype is not None and dtype != expected.datatype.dtype.name:
        raise ModelRunError(f"'{expected.name}' is {dtype}, and the model was compiled for {expected.datatype}.")
    if expected.shape is not None and not shape_fits(shape, expected.shape):
        limit = format_shape(expected.shape)
    elif bounds and any(VARIABLE < most < size for size, most in zip(shape, bounds.maximum, strict=False)):
        limit = f"at most {format_shape(bounds.maximum)}"
    else:
        return
    raise ModelRunError(f"'{expected.name}' has shape {format_shape(shape)}, and the model was compiled for {limit}.")


def _exported(torch: Any, path: Path, device: Any) -> Callable[[list[Any]], Any]:
    pytree = importlib.import_module("torch.utils._pytree")
    with warnings.catch_warnings(action="ignore"):
        program = importlib.import_module("torch.export.passes").move_to_device_pass(torch.export.load(path), device)
        module, in_spec = program.module(), program.call_spec.in_spec

    def run(tensors: list[Any]) -> Any:
        arguments, keywords = pytree.tree_unflatten(tensors, in_spec)
        return pytree.tree_leaves(module(*arguments, **keywords))

    return run

"""What the user says about a model's tensors where its file is silent: flags, and an example `.npz`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repotool.errors import RepotoolError
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.spelling import did_you_mean
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, TensorSpec, format_shape, shape_fits

_TYPE_SPELLINGS = {"STRING": "BYTES", "STR": "BYTES", "FLOAT": "FP32", "HALF": "FP16", "DOUBLE": "FP64"}
_INDEXED_NAME = re.compile(r".*__(\d{1,6})")
_ANY_TYPE = "TYPE"


@dataclass(frozen=True)
class Hints:
    max_batch_size: int | None = None  # None: whatever suits the model.
    inputs: tuple[TensorSpec, ...] = ()  # Their shapes are a config's `dims`: no batch axis.
    outputs: tuple[TensorSpec, ...] = ()
    example: Path | None = None
    trial_run: bool = False


def parse_tensors(options: Sequence[str], flag: str) -> tuple[TensorSpec, ...]:
    """Read `NAME:TYPE:D1,D2` options. A name may hold colons."""
    specs = tuple(_parse_tensor(option, flag) for option in options)
    names = [spec.name for spec in specs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise RepotoolError(f"{flag} names {repeated!r} twice.", "Give each tensor once.")
    return specs


def _parse_tensor(option: str, flag: str) -> TensorSpec:
    match = re.fullmatch(r"(.+):(\w+):\[?\s*((?:-1|[1-9]\d{0,17})(?:\s*[,x]\s*(?:-1|[1-9]\d{0,17}))*)?\s*\]?", option)
    if not match:
        raise RepotoolError(
            f"{flag} {option!r} is not understood.",
            "Write NAME:TYPE:DIMS without the batch axis, such as image:FP32:3,224,224. A variable size is -1.",
        )
    spelling = match[2].upper().removeprefix("TYPE_")
    type_name = _TYPE_SPELLINGS.get(spelling, spelling.replace("BFLOAT", "BF").replace("FLOAT", "FP"))
    if type_name not in DataType.__members__:
        raise RepotoolError(f"{flag} {option!r} has an unknown type.", did_you_mean(type_name, DataType.__members__))
    return TensorSpec(match[1], DataType(type_name), tuple(map(int, re.findall(r"-?\d+", match[3] or ""))))


def apply_hints(signature: Signature, hints: Hints) -> Signature:
    """The signature with the hints filled in. A tensor that no hint describes stays as it was."""
    if hints.example:
        signature = _with_examples(signature, hints.example)
    inputs = _match(signature, hints.inputs, "input")
    outputs = _match(signature, hints.outputs, "output")
    batched = hints.max_batch_size != 0 and _may_batch([*inputs, *outputs])
    return replace(
        signature,
        inputs=tuple(_described(signature, tensor, spec, batched, "input") for tensor, spec in inputs),
        outputs=tuple(_described(signature, tensor, spec, batched, "output") for tensor, spec in outputs),
    )


def require_complete(signature: Signature) -> None:
    """Refuse a signature that a config can't be written from, naming the flags that would complete it."""
    flags = []
    for flag, tensors in (("--input", signature.required_inputs), ("--output", signature.outputs)):
        lacking = [tensor for tensor in tensors if tensor.datatype is None or tensor.shape is None]
        flags += [f"{flag} {shlex.quote(f'{tensor.name}:{tensor.datatype or _ANY_TYPE}:DIMS')}" for tensor in lacking]
    flags += ["--input NAME:TYPE:DIMS"] if not signature.inputs_known and not signature.inputs else []
    flags += ["--output NAME:TYPE:DIMS"] if not signature.outputs_known and not signature.outputs else []
    if not flags:
        return
    help = (
        f"Add {' '.join(flags)}, where TYPE is FP32, INT64... and DIMS leaves out the batch axis, as in 3,224,224. "
        "Or give --example FILE.npz, which holds a batch of each under its name."
    )
    if signature.format in (ModelFormat.TORCHSCRIPT, ModelFormat.TORCH_AOTI):
        help += " Once the inputs are known, --trial-run finds the outputs by running the model."
    raise RepotoolError(f"{signature.path} does not hold the type and shape of every tensor.", help)


_Pair = tuple[ModelTensor, TensorSpec | None]


def _find(tensors: Sequence[ModelTensor], name: str, signature: Signature) -> int | None:
    for index, tensor in enumerate(tensors):
        if name == tensor.name or name in tensor.aliases:
            return index
    indexed = _INDEXED_NAME.fullmatch(name) if signature.format is ModelFormat.TORCHSCRIPT else None
    return int(indexed[1]) if indexed and int(indexed[1]) < len(tensors) else None


def _match(signature: Signature, specs: Sequence[TensorSpec], side: str) -> list[_Pair]:
    """Each tensor of one side of the model, with the flag that describes it."""
    tensors = signature.inputs if side == "input" else signature.outputs
    is_closed = signature.inputs_known if side == "input" else signature.outputs_known
    places = [_find(tensors, spec.name, signature) for spec in specs]
    is_unnamed = signature.format is ModelFormat.TORCHSCRIPT and side == "output"
    if is_unnamed and len(specs) == len(tensors) and set(places) == {None}:
        places = list(range(len(specs)))
    pairs: list[_Pair] = [(tensor, None) for tensor in tensors]
    for spec, place in zip(specs, places, strict=True):
        if place is not None and is_unnamed:  # The user may name it, and Triton binds it by the index.
            name = spec.name if _INDEXED_NAME.fullmatch(spec.name) else f"{spec.name}__{place}"
            pairs[place] = replace(tensors[place], name=name), spec
        elif place is not None:
            pairs[place] = tensors[place], spec
        elif is_closed:
            help = did_you_mean(spec.name, [tensor.name for tensor in tensors])
            raise RepotoolError(f"{signature.path} has no {side} named {spec.name!r}.", help)
        else:
            pairs.append((ModelTensor(spec.name), spec))
    return pairs


def _may_batch(pairs: Sequence[_Pair]) -> bool:
    tensors = [tensor for tensor, _ in pairs if not tensor.optional]
    rows = {tensor.traced_shape[:1] for tensor, spec in pairs if tensor.traced_shape is not None and spec is None}
    return len(rows) <= 1 and all(tensor.shape is None or tensor.shape[:1] == (VARIABLE,) for tensor in tensors)


def _described(
    signature: Signature, tensor: ModelTensor, spec: TensorSpec | None, batched: bool, side: str
) -> ModelTensor:
    batch_axis: Shape = (VARIABLE,) if batched else ()
    if spec is None:
        if tensor.traced_shape is None:
            return tensor
        return replace(tensor, shape=batch_axis + tensor.traced_shape[batched:])
    shape = batch_axis + spec.shape
    # A variable size may be fixed on an input. Triton refuses that on an output, and the reverse anywhere.
    fits = tensor.shape in (None, shape) or (
        (side == "input" or tensor.traced_shape is not None) and shape_fits(shape, tensor.shape or ())
    )
    if not fits or tensor.datatype not in (None, spec.datatype):
        held = f"{tensor.datatype or 'the shape'} {format_shape(tensor.shape or ())}"
        raise RepotoolError(
            f"--{side} makes {tensor.name!r} {spec.datatype} {format_shape(shape)}; {signature.path} has {held}.",
            "DIMS leave out the batch axis, unless the model has none or --max-batch-size is 0.",
        )
    axis_names = tensor.axis_names if tensor.shape is not None else ()
    return replace(tensor, datatype=spec.datatype, shape=shape, axis_names=axis_names, traced_shape=None)


def _with_examples(signature: Signature, path: Path) -> Signature:
    """Treat each array as if the model had been traced with it, where the file says no more than that."""
    from repotool.authoring.examples import read_examples

    sides = {"input": list(signature.inputs), "output": list(signature.outputs)}
    for position, example in enumerate(read_examples(path)):
        side = "output" if example.name.lower().startswith(("output", "result")) else "input"
        if any(example.name in (tensor.name, *tensor.aliases) for tensor in signature.inputs):
            side = "input"
        elif any(example.name in (tensor.name, *tensor.aliases) for tensor in signature.outputs):
            side = "output"
        tensors = sides[side]
        place = _find(tensors, example.name, signature)
        if place is None and example.name == f"arr_{position}" and position < len(signature.inputs):
            place = position  # np.savez(file, a, b) names its arrays so.
        if place is not None:
            tensors[place] = _with_example(tensors[place], example, path)
        elif signature.inputs_known if side == "input" else signature.outputs_known:
            help = did_you_mean(example.name, [tensor.name for tensor in (*signature.inputs, *signature.outputs)])
            raise RepotoolError(f"{path} holds {example.name!r}, but {signature.path} has no such tensor.", help)
        else:
            tensors.append(example)
    return replace(signature, inputs=tuple(sides["input"]), outputs=tuple(sides["output"]))


def _with_example(tensor: ModelTensor, example: ModelTensor, path: Path) -> ModelTensor:
    sizes = example.traced_shape or ()
    if tensor.datatype not in (None, example.datatype) or not (tensor.shape is None or shape_fits(sizes, tensor.shape)):
        raise RepotoolError(
            f"{path} holds {example.name!r} as {example.datatype} {format_shape(sizes)}, "
            f"but the model has {tensor.datatype} {format_shape(tensor.shape or ())}.",
            "Save the arrays as the model takes them, with the batch axis first.",
        )
    if tensor.shape is not None and tensor.traced_shape is None:
        return replace(tensor, datatype=example.datatype)
    return replace(tensor, datatype=example.datatype, shape=example.shape, traced_shape=sizes)

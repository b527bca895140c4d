"""The signature of a program saved by `torch.export.save`, from the JSON that describes its graph."""

import json
import re
from dataclasses import replace
from typing import Any

from repotool.formats.archive import Archive
from repotool.formats.signature import ModelFormat, ModelTensor, ShapeRange, Signature
from repotool.formats.torch_types import name_inputs, name_outputs, typed_tensor
from repotool.tensors.spec import VARIABLE

# ScalarType of torch/_export/serde/schema.py.
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 34: "uint32",
    35: "uint64",
}  # fmt: skip
_ATOM = re.compile(r"(?:Symbol|Integer)\('?(-?\w+)[^()]*\)")  # Of a size, which is written as sympy's repr.
_PROGRAM = re.compile(r"models/[^/]+\.json|serialized_exported_program\.json")  # The second: before torch 2.8.


def find_program(archive: Archive) -> str | None:
    return next(filter(_PROGRAM.fullmatch, archive.sizes), None)


def read(archive: Archive) -> Signature:
    program = json.loads(archive.read(find_program(archive) or ""))
    module = program["graph_module"]
    values = module["graph"]["tensor_values"]
    call = module["module_call_graph"][0]["signature"]
    inputs = name_inputs(_tensors(module["signature"]["input_specs"], "user_input", values), call["in_spec"])
    outputs = name_outputs(_tensors(module["signature"]["output_specs"], "user_output", values), call["out_spec"])
    devices = {str(value["device"]["type"]) for value in values.values()}
    return Signature(
        archive.path,
        ModelFormat.TORCH_EXPORT,
        inputs,
        outputs,
        weight_bytes=archive.size_under("data/weights/", "data/constants/", "serialized_state_dict"),
        profiles=({tensor.name: _bounds(tensor, program["range_constraints"]) for tensor in inputs},),
        details={
            "producer": f"torch {program.get('torch_version', '')}".strip(),
            "device": "cuda" if "cuda" in devices else "cpu",
        },
    )


def _tensors(specs: Any, kind: str, values: Any) -> list[ModelTensor]:
    return [_tensor(spec[kind]["arg"], values) for spec in specs if kind in spec]


def _tensor(argument: Any, values: Any) -> ModelTensor:
    if "as_tensor" not in argument:
        return ModelTensor("", unsupported=next(iter(argument), "").removeprefix("as_").removeprefix("sym_"))
    value = values[argument["as_tensor"]["name"]]
    return replace(
        typed_tensor(_DTYPES.get(value["dtype"], f"scalar type {value['dtype']}")),
        shape=tuple(int(size.get("as_int", VARIABLE)) for size in value["sizes"]),
        axis_names=tuple(
            _ATOM.sub(r"\1", size["as_expr"]["expr_str"]) if "as_expr" in size else "" for size in value["sizes"]
        ),
    )


def _bounds(tensor: ModelTensor, constraints: Any) -> ShapeRange:
    least, most = [], []
    for size, name in zip(tensor.shape or (), tensor.axis_names, strict=True):
        bounds = constraints.get(name, {})
        least.append(lower_bound(int(bounds.get("min_val") or 1)) if size == VARIABLE else size)
        most.append(int(bounds.get("max_val") or size))
    return ShapeRange(tuple(least), tuple(least), tuple(most))


def lower_bound(stated: int) -> int:
    """PyTorch reasons as if every dynamic size were at least 2, and says so, but runs sizes of 1 all the same."""
    return stated if stated > 2 else 1

"""What PyTorch's formats share: element types, and the names by which Triton binds a `.pt2` model's tensors."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.tensors.datatypes import DataType

_KEY = re.compile(r"\[[^\d\]]")


def typed_tensor(dtype: str) -> ModelTensor:
    """A tensor, so far unnamed, of the type that torch calls `dtype`: "float32", "int64"..."""
    datatype = DataType.__members__.get(dtype.replace("bfloat", "bf").replace("float", "fp").upper())
    return ModelTensor("", datatype, unsupported="" if datatype else dtype)


def name_inputs(tensors: Sequence[ModelTensor], call_spec: str) -> tuple[ModelTensor, ...]:
    positional, keywords = json.loads(call_spec)[1]["children_spec"]
    return _name(tensors, "INPUT", [*_leaf_paths(positional, "ARGS"), *_leaf_paths(keywords, "KWARGS")])


def name_outputs(tensors: Sequence[ModelTensor], call_spec: str) -> tuple[ModelTensor, ...]:
    return _name(tensors, "OUTPUT", list(_leaf_paths(json.loads(call_spec)[1], "RESULT")))


def with_call_names(signature: Signature) -> Signature:
    """A tensor that has a keyword or a key goes by the name that holds it, such as `KWARGS[mask]`."""

    def named(tensor: ModelTensor) -> ModelTensor:
        path = next((each for each in tensor.aliases if _KEY.search(each)), None)
        return replace(tensor, name=path, aliases=(tensor.name,)) if path else tensor

    if signature.format not in (ModelFormat.TORCH_EXPORT, ModelFormat.TORCH_AOTI):
        return signature
    return replace(signature, inputs=tuple(map(named, signature.inputs)), outputs=tuple(map(named, signature.outputs)))


def _name(tensors: Sequence[ModelTensor], prefix: str, paths: Sequence[str]) -> tuple[ModelTensor, ...]:
    # Where the counts differ, some leaves are constants rather than tensors, and the paths can't be matched up.
    return tuple(
        replace(tensor, name=f"{prefix}__{index}", aliases=(paths[index],) if len(paths) == len(tensors) else ())
        for index, tensor in enumerate(tensors)
    )


def _leaf_paths(spec: Any, path: str) -> Iterator[str]:
    """The call paths, such as `RESULT[logits]`, of the leaves of a serialized pytree."""
    if spec["type"] is None:
        yield path
        return
    children = spec["children_spec"]
    keys = json.loads(spec["context"]) if spec["type"] in ("builtins.dict", "collections.OrderedDict") else None
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from _leaf_paths(child, f"{path}[{key}]")

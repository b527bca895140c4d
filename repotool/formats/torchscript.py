"""A TorchScript file's signature: the header of `forward` from its source, and a trace's example inputs.

Pickles are only disassembled, with `pickletools`: nothing that they name is imported or called.
"""

import ast
import pickletools
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from repotool.formats.archive import Archive
from repotool.formats.errors import WrongFormatError
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.formats.torch_types import typed_tensor
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE

_STORAGE_DTYPES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
    "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
}  # fmt: skip
_LONGEST_HEADER = 1 << 16
_LONGEST_EXAMPLE = 1 << 20


def read(archive: Archive) -> Signature:
    forward = _find_forward(archive)
    arguments = forward.args.args[1:]
    first_default = len(arguments) - len(forward.args.defaults)
    inputs = [
        replace(_annotated(argument.arg, argument.annotation), optional=index >= first_default)
        for index, argument in enumerate(arguments)
    ]
    takes_dictionary = [tensor.unsupported for tensor in inputs] == ["Dict[str, Tensor]"]
    examples = list(_traced_inputs(archive))
    if len(examples) == len(inputs) and not any(tensor.unsupported for tensor in inputs):
        inputs = [replace(example, name=tensor.name) for tensor, example in zip(inputs, examples, strict=True)]
    results = _results(archive, forward.returns)
    return Signature(
        archive.path,
        ModelFormat.TORCHSCRIPT,
        inputs=() if takes_dictionary else tuple(inputs),
        outputs=tuple(_annotated(f"OUTPUT__{index}", result) for index, result in enumerate(results)),
        inputs_known=not takes_dictionary,
        weight_bytes=archive.size_under("data/", "constants/"),
        details={"made by": "tracing" if examples else "scripting"},
    )


def _find_forward(archive: Archive) -> ast.FunctionDef:
    opcodes = islice(pickletools.genops(archive.read("data.pkl")), 8)  # The module's class comes first.
    module, _, name = next((str(value) for opcode, value, _ in opcodes if opcode.name == "GLOBAL"), "").partition(" ")
    body = _class_body(archive, module, name)
    start = body.find("\n  def forward(")
    if start < 0:
        raise WrongFormatError(
            archive.path,
            "is a TorchScript module with no `forward` method, which is the only one that Triton calls.",
            "Wrap the method that you want to serve in a module's forward, and export that.",
        )
    # Only the header is parsed: the body is TorchScript, which need not be valid Python.
    header = body[start : start + _LONGEST_HEADER].partition(":\n")[0].strip()
    function = ast.parse(f"{header}: ...").body[0]
    if not isinstance(function, ast.FunctionDef):
        raise ValueError("forward has no header")
    return function


def _class_body(archive: Archive, module: str, name: str) -> str:
    source = "\n" + archive.read(f"code/{module.replace('.', '/')}.py").decode(errors="replace")
    return source.partition(f"\nclass {name}(")[2].partition("\nclass ")[0]


def _results(archive: Archive, annotation: ast.expr | None) -> list[ast.expr | None]:
    match annotation:
        case ast.Subscript(value=ast.Name(id="Tuple"), slice=ast.Tuple(elts=elements)):
            return list(elements)
        case ast.Subscript(value=ast.Name(id="Tuple"), slice=element):
            return [element]
        case ast.Attribute(value=module, attr=name):
            body = _class_body(archive, ast.unparse(module), name)
            if body.startswith("NamedTuple"):
                fields = re.findall(r"^  \w+ : ([^=\n]+)", body[:_LONGEST_HEADER], re.MULTILINE)
                return [ast.parse(field.strip(), mode="eval").body for field in fields]
    return [annotation]


def _annotated(name: str, annotation: ast.expr | None) -> ModelTensor:
    kind = ast.unparse(annotation) if annotation else "Tensor"
    if kind == "List[str]":
        return ModelTensor(name, DataType.BYTES, (VARIABLE,))
    return ModelTensor(name, unsupported="" if kind == "Tensor" else kind)


def _traced_inputs(archive: Archive) -> Iterator[ModelTensor]:
    """Each tensor is pickled as its storage's type, a persistent id, an offset, and then the tuple of its sizes."""
    if not 0 < archive.sizes.get("traced_inputs.pkl", 0) <= _LONGEST_EXAMPLE:
        return
    memo: dict[object, object] = {}
    previous: object = None
    storage = ""
    numbers: list[int] | None = None
    for opcode, value, _ in pickletools.genops(archive.read("traced_inputs.pkl")):
        if opcode.name.endswith("PUT"):
            memo[value] = previous
            continue
        previous = memo.get(value) if opcode.name.endswith("GET") else value
        if isinstance(previous, str) and (match := re.fullmatch(r"torch (\w+)Storage", previous)):
            storage = match[1]
        elif opcode.name == "BINPERSID":
            numbers = []
        elif numbers is not None and isinstance(previous, int):
            numbers.append(previous)
        elif numbers is not None and "TUPLE" in opcode.name:
            sizes, numbers = tuple(numbers[1:]), None
            tensor = typed_tensor(_STORAGE_DTYPES.get(storage, storage))
            yield replace(tensor, shape=(VARIABLE,) * len(sizes), traced_shape=sizes)

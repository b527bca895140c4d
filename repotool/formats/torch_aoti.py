"""The signature of an AOTInductor package. Only the C++ source of its wrapper describes the tensors.

Inputs are read from the checks that PyTorch generates for them. An output is traced back to where the wrapper
allocates, checks or casts its buffer; the type of one that comes straight from a library call may stay unknown.
"""

import json
import re
from dataclasses import replace

from repotool.formats.archive import Archive
from repotool.formats.errors import SignatureUnavailableError
from repotool.formats.signature import ModelFormat, ModelTensor, ShapeRange, Signature
from repotool.formats.torch_export import lower_bound
from repotool.formats.torch_types import name_inputs, name_outputs, typed_tensor
from repotool.tensors.spec import VARIABLE

FOLDER = "data/aotinductor/"
_DETAILS = {
    "AOTI_DEVICE_KEY": "device",
    "AOTI_PLATFORM": "platform",
    "AOTI_MACHINE": "machine",
    "AOTI_CPU_ISA": "instruction set",
    "AOTI_COMPUTE_CAPABILITY": "compute capability",
}
_INPUT_CHECK = "static void check_input_"
_DTYPE_CHECK = re.compile(r"_expected_dtype = aoti_torch_dtype_(\w+)\(")
_FIXED_SIZE = re.compile(r"if \((\d+)L* != \w+_size\[(\d+)\]\)")
_SIZE_BOUND = re.compile(r"if \(\w+_size\[(\d+)\] ([<>]) (\d+)L*\)")
_SIZES = re.compile(r"(?:static constexpr|const) int64_t \*?(int_array_\d+)(?:\[\] ?= ?\{(.*)\}| ?= ?nullptr);")
_SIZE_CHECK = re.compile(r"assert_size_stride\((buf\d+), \{([^}]*)\}")
_POINTER = re.compile(r"\((?:const )?([\w:]+)\*\)\((buf\d+)\.data_ptr\(\)\)")
_C_TYPES = {"float": "float32", "double": "float64", "at::Half": "float16", "at::BFloat16": "bfloat16"}
_ALLOCATION = re.compile(r"aoti_torch_empty_strided\(\d+, (\w+), \w+, cached_torch_dtype_(\w+),.*&(\w+)_handle\)")
_ASSIGNMENT = re.compile(r"(?:auto&? |RAIIAtenTensorHandle )?(\w+|output_handles\[\d+\]) = (.*)")
_VIEW = re.compile(r"reinterpret_tensor_wrapper\((\w+), \d+, (\w+),")
_SAME_TENSOR = re.compile(r"(?:std::move\()?(\w+(?:\[\d+\])?)(?:\)|\.release\(\))?;")


def read(archive: Archive) -> Signature:
    wrapper = next((name for name in archive.sizes if name.startswith(FOLDER) and name.endswith("wrapper.cpp")), None)
    signature = Signature(archive.path, ModelFormat.TORCH_AOTI, details=_details(archive))
    if wrapper is None:
        return replace(signature, inputs_known=False, outputs_known=False)
    source = archive.read(wrapper).decode(errors="replace")
    specs = dict(re.findall(r'\b(in|out)_spec_ = R"\((.*)\)";', source))
    if len(specs) < 2:
        raise SignatureUnavailableError(
            archive.path,
            "is an AOTInductor package whose wrapper is laid out in an unknown way.",
            "Compile it again with torch 2.11 or later.",
        )
    checks = {int(part.partition("(")[0]): part.partition("\n}")[0] for part in source.split(_INPUT_CHECK)[1:]}
    found = [_read_input(checks.get(index, "")) for index in range(_count("inputs", source))]
    inputs = name_inputs([tensor for tensor, _ in found], specs["in"])
    tensors = _follow_buffers(source.rpartition("AOTInductorModel::run_impl(")[2], inputs)
    outputs = [tensors.get(f"output_handles[{index}]", ModelTensor("")) for index in range(_count("outputs", source))]
    return replace(
        signature,
        inputs=inputs,
        outputs=name_outputs(outputs, specs["out"]),
        profiles=({tensor.name: bounds for tensor, (_, bounds) in zip(inputs, found, strict=True) if tensor.shape},),
        weight_bytes=sum(map(int, re.findall(r"\.data_size = (\d+)", source))),
    )


def _details(archive: Archive) -> dict[str, str]:
    name = next((name for name in archive.sizes if name.startswith(FOLDER) and name.endswith("metadata.json")), None)
    metadata = json.loads(archive.read(name)) if name else {}
    return {label: str(metadata[key]) for key, label in _DETAILS.items() if metadata.get(key)}


def _count(side: str, source: str) -> int:
    return len(set(re.findall(rf"\b{side}_info_\[(\d+)\]\.name", source)))


def _read_input(check: str) -> tuple[ModelTensor, ShapeRange]:
    dtype = _DTYPE_CHECK.search(check)
    if dtype is None:
        return ModelTensor(""), ShapeRange((), (), ())
    fixed = {int(axis): int(size) for size, axis in _FIXED_SIZE.findall(check)}
    bounds = {(int(axis), sign): int(size) for axis, sign, size in _SIZE_BOUND.findall(check)}
    axes = range(len({*fixed, *(axis for axis, _ in bounds)}))
    least = tuple(fixed.get(axis, lower_bound(bounds.get((axis, "<"), 1))) for axis in axes)
    most = tuple(fixed.get(axis, bounds.get((axis, ">"), VARIABLE)) for axis in axes)
    shape = tuple(fixed.get(axis, VARIABLE) for axis in axes)
    return replace(typed_tensor(dtype[1]), shape=shape), ShapeRange(least, least, most)


def _follow_buffers(body: str, inputs: tuple[ModelTensor, ...]) -> dict[str, ModelTensor]:
    """What each variable of the wrapper's `run_impl` holds, as far as its straight-line code shows."""
    tensors = {f"inputs[{index}]": tensor for index, tensor in enumerate(inputs)}
    sizes: dict[str, list[str]] = {}
    for line in (statement.strip() for text in body.splitlines() for statement in re.split(r"(?<=;) ", text)):
        if match := _SIZES.match(line):
            sizes[match[1]] = _split_sizes(match[2] or "")
        elif match := _SIZE_CHECK.search(line):
            tensors[match[1]] = _with_sizes(tensors.get(match[1], ModelTensor("")), _split_sizes(match[2]))
        elif pointers := _POINTER.findall(line):
            for c_type, name in pointers:
                if name in tensors and tensors[name].datatype is None:
                    datatype = typed_tensor(_C_TYPES.get(c_type, c_type.removesuffix("_t"))).datatype
                    tensors[name] = replace(tensors[name], datatype=datatype)
        elif "aoti_torch_empty_strided(" in line and (match := _ALLOCATION.search(line)):
            tensors[match[3]] = _with_sizes(typed_tensor(match[2]), sizes.get(match[1]))
        elif match := _ASSIGNMENT.match(line):
            if (view := _VIEW.search(match[2])) and "view_dtype" not in match[2]:
                tensors[match[1]] = _with_sizes(tensors.get(view[1], ModelTensor("")), sizes.get(view[2]))
            elif (same := _SAME_TENSOR.fullmatch(match[2])) and same[1] in tensors:
                tensors[match[1]] = tensors[same[1]]
    return tensors


def _split_sizes(text: str) -> list[str]:
    """Split at the commas that are outside any parentheses."""
    sizes, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            sizes.append("")
        else:
            sizes[-1] += character
    return [size.strip() for size in sizes if size.strip()]


def _with_sizes(tensor: ModelTensor, sizes: list[str] | None) -> ModelTensor:
    if sizes is None:
        return replace(tensor, shape=None, axis_names=())
    fixed = [size.rstrip("L").isdecimal() for size in sizes]
    return replace(
        tensor,
        shape=tuple(int(size.rstrip("L")) if known else VARIABLE for size, known in zip(sizes, fixed, strict=True)),
        axis_names=tuple("" if known else size for size, known in zip(sizes, fixed, strict=True)),
    )

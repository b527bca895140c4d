"""A config against TorchScript or an AOTInductor package. The backend compares neither shapes nor types on loading."""

import re

from repotool.backends.pytorch import NOT_IN_TORCHSCRIPT, PACKAGE
from repotool.config.schema import datatype_of, enum_name, model_dims
from repotool.formats.signature import ModelFormat, ModelTensor
from repotool.repository.model import Model
from repotool.spelling import did_you_mean, near_miss
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE
from repotool.validate.rule import WARNING, Diagnostics, Rule, quoted
from repotool.validate.rules.files import WRONG_FORMAT
from repotool.validate.rules.sequences import INVALID_CONTROL
from repotool.validate.rules.signatures import (
    MISSING_TENSOR,
    RUNTIME_MISMATCH,
    UNKNOWN_TENSOR,
    UNSUPPORTED_TENSOR,
    FileComparison,
    Pair,
    accepts,
    overlaps,
)
from repotool.validate.rules.tensors import is_well_formed

BOUND_BY_ORDER = Rule(
    "bound-by-order",
    WARNING,
    "TorchScript inputs are bound by name only if all the names are arguments of `forward`, or all end in `__INDEX`. "
    "Otherwise Triton goes by their order in the config, so one typo can swap tensors without any error.",
    "Name every input after its argument.",
)
_INDEXED = re.compile(r"(?:(?!__).)*__([0-9]{1,9})", re.DOTALL)


def check_pytorch_config(model: Model) -> Diagnostics:
    """What the backend asks of any config."""
    config = model.config
    if config.runtime == "model.py" or model.config_path is None:
        return
    for side in ("input", "output"):
        if not getattr(config, side):
            message = f"The config lists no {side}, and the pytorch backend completes nothing."
            yield MISSING_TENSOR.at(model, (side,), message, "`repotool init` writes the tensors.")
    if config.platform == PACKAGE.platform:
        return
    for path, tensor in model.tensors():
        if datatype_of(tensor) in NOT_IN_TORCHSCRIPT:
            message = f"The pytorch backend has no {enum_name(tensor, 'data_type')}."
            yield UNSUPPORTED_TENSOR.at(
                model, (*path, "data_type"), message, "Use another type, and cast in the model."
            )
        elif datatype_of(tensor) is DataType.BYTES and len(model_dims(tensor)) + (config.max_batch_size > 0) > 1:
            message = f"'{tensor.name}' is a list of strings, so it may have only one axis, the batch axis included."
            help = "Write dims: [ 1 ] reshape { shape: [ ] }, or max_batch_size: 0 with dims: [ -1 ]."
            yield UNSUPPORTED_TENSOR.at(model, (*path, "dims"), message, help)
    for index, control in enumerate(config.sequence_batching.control_input):
        if control.name and not _INDEXED.fullmatch(control.name):
            message = f"The pytorch backend can't tell which argument '{control.name}' is."
            where = ("sequence_batching", "control_input", index, "name")
            yield INVALID_CONTROL.at(model, where, message, f"End the name in its index, as in {control.name}__1.")


def check_pytorch(comparison: FileComparison) -> Diagnostics:
    if comparison.signature.format is ModelFormat.TORCH_EXPORT:
        message = f"{comparison.file} is a plain torch.export program, and Triton loads only AOTInductor packages."
        help = "Compile it: `repotool init FILE --compile`, or torch._inductor.aoti_compile_and_package."
        yield WRONG_FORMAT.at(comparison.model, comparison.signature.path, message, help)
    elif comparison.signature.format is ModelFormat.TORCH_AOTI:
        yield from _check_package(comparison)
    else:
        yield from _check_arguments(comparison) if comparison.signature.inputs_known else ()
        yield from _check_results(comparison)


def _check_package(comparison: FileComparison) -> Diagnostics:
    model, signature = comparison.model, comparison.signature
    if signature.inputs_known and model.config.input:
        yield from comparison.check_names("input", comparison.fed_names(), need_all=True)
    if signature.outputs_known:
        yield from comparison.check_names("output", comparison.fetched_names(with_state=True), need_all=False)
    for pair in comparison.pairs():
        yield from comparison.check_type(pair, RUNTIME_MISMATCH)
        if pair.actual.shape:
            yield from comparison.check_shape(pair, accepts if pair.is_input else overlaps, RUNTIME_MISMATCH)
    limits = [sizes.maximum[0] for profile in signature.profiles for sizes in profile.values() if sizes.maximum]
    largest = min((limit for limit in limits if limit != VARIABLE), default=None)
    if largest is not None and model.config.max_batch_size > largest:
        message = (
            f"max_batch_size is {model.config.max_batch_size}, and {comparison.file} takes at most {largest} rows."
        )
        yield RUNTIME_MISMATCH.at(model, ("max_batch_size",), message, "Lower it, or export with a wider batch axis.")
    refused = {"cpu": "KIND_GPU", "cuda": "KIND_CPU"}.get(signature.details.get("device", ""))
    for index, group in enumerate(model.config.instance_group):
        if enum_name(group, "kind") == refused:
            message = f"{comparison.file} was compiled for {signature.details['device']}, and can't run as {refused}."
            yield RUNTIME_MISMATCH.at(model, ("instance_group", index, "kind"), message, "Compile it for that device.")


def _check_arguments(comparison: FileComparison) -> Diagnostics:
    model, arguments = comparison.model, comparison.signature.inputs
    if strange := [each for each in arguments if each.unsupported and not each.unsupported.startswith("List[")]:
        message = f"forward in {comparison.file} takes '{strange[0].name}' as {strange[0].unsupported}."
        help = "Wrap the model in a module whose forward takes only tensors."
        yield UNSUPPORTED_TENSOR.at(model, comparison.signature.path, message, help)
        return
    names, fed = [argument.name for argument in arguments], comparison.fed_names()
    if model.config.input and len(fed) != len(arguments):
        message = (
            f"forward in {comparison.file} takes {len(names)} arguments, {quoted(names)}, and the config "
            f"feeds {len(fed)}."
        )
        rule = MISSING_TENSOR if len(fed) < len(names) else UNKNOWN_TENSOR
        yield rule.at(model, ("input",), message, "List one input for each argument, those with defaults included.")
        return
    given = [tensor.name for tensor in model.config.input]
    if set(given) <= set(names):
        positions = [names.index(name) for name in given]
    elif (indices := _indices(given)) is not None:
        positions = indices
    else:
        positions = list(range(len(given)))
        yield from _check_order(comparison, given, names)
    yield from _check_positions(comparison, "input", positions, arguments)


def _check_order(comparison: FileComparison, given: list[str], names: list[str]) -> Diagnostics:
    """Names that have nothing to do with the arguments are taken to be in order on purpose."""
    meant = [near_miss(name, names, least=0.8) for name in given]
    if len(given) > 1 and any(meant):
        index = next(index for index, name in enumerate(given) if name not in names)
        swapped = [f"'{name}' to {names[at]}" for at, name in enumerate(given) if meant[at] not in (None, names[at])]
        message = f"'{given[index]}' is no argument of forward, so all inputs are bound by their order"
        message += f": {', '.join(swapped)}." if swapped else "."
        yield BOUND_BY_ORDER.at(comparison.model, ("input", index, "name"), message, did_you_mean(given[index], names))


def _check_results(comparison: FileComparison) -> Diagnostics:
    results, given = comparison.signature.outputs, [tensor.name for tensor in comparison.model.config.output]
    if any(result.unsupported.startswith("Dict") for result in results) and given:
        message = (
            f"forward in {comparison.file} returns a dictionary, and Triton takes only tensors and tuples of them."
        )
        yield RUNTIME_MISMATCH.at(
            comparison.model, ("output",), message, "Wrap the model in a module that returns a tuple."
        )
    elif not any(result.unsupported for result in results):
        yield from _check_positions(comparison, "output", _indices(given) or list(range(len(given))), results)


def _indices(names: list[str]) -> list[int] | None:
    matches = [_INDEXED.fullmatch(name) for name in names]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def _check_positions(
    comparison: FileComparison, side: str, positions: list[int], actual: tuple[ModelTensor, ...]
) -> Diagnostics:
    for index, (position, tensor) in enumerate(zip(positions, getattr(comparison.model.config, side), strict=True)):
        if position >= len(actual) or (side == "input" and position in positions[:index]):
            fault = f"it has {len(actual)}, counted from 0" if position >= len(actual) else "that one is taken"
            message = f"'{tensor.name}' is bound to {side} {position} of {comparison.file}, but {fault}."
            yield RUNTIME_MISMATCH.at(
                comparison.model, (side, index, "name"), message, "Correct the index, or remove it."
            )
        elif is_well_formed(tensor) and actual[position].shape is not None:
            # A traced module's example shows the rank that it was made for, though it may take others.
            pair = Pair((side, index), tensor, actual[position])
            if (
                len(model_dims(tensor)) == len(pair.actual.shape or ()) > 0
                and pair.actual.datatype is not DataType.BYTES
            ):
                yield from comparison.check_shape(pair, overlaps, RUNTIME_MISMATCH)

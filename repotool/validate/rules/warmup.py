"""Warm-up samples, which Triton sends through the same checks as a client's request."""

import math

from repotool.config import FieldPath
from repotool.config.schema import datatype_of, enum_name, model_config_pb2
from repotool.repository.folders import exists
from repotool.repository.model import Model
from repotool.spelling import did_you_mean
from repotool.tensors.spec import format_shape, shape_fits
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule, quoted
from repotool.validate.rules.tensors import element_count, is_well_formed

INVALID_WARMUP = Rule(
    "invalid-warmup",
    ERROR,
    "A warm-up sample is not a valid request: an input is missing, differs from the config, has a size that varies or "
    "has no data, or the batch is too large. An ONNX model with implicit state can have no warm-up at all.",
    "Give every required input, with fixed `dims`, and `zero_data`, `random_data` or an `input_data_file` in warmup/.",
)
IDLE_WARMUP = Rule(
    "idle-warmup",
    WARNING,
    "A warm-up sample has no `batch_size`, so Triton skips it; or it has an input that the config lacks.",
    "Write `batch_size: 1`, also for a model that takes no batches, and name only the config's inputs.",
)
RISKY_WARMUP = Rule(
    "risky-warmup",
    WARNING,
    "A warm-up sample has `random_data` for an input that indexes a table, such as token ids. The indices are almost "
    "surely outside it, which fails the load or crashes Triton.",
    "Write `zero_data: true` instead.",
)


def data_file_fault(
    model: Model,
    folder: str,
    name: str,
    tensor: model_config_pb2.ModelWarmup.Input | model_config_pb2.ModelSequenceBatching.InitialState,
) -> str | None:
    """Why the file in one of the model's folders can't fill `tensor`."""
    path = model.folder / folder / name.lstrip("/")
    if not exists(path) or not path.is_file():
        return f"There is no file {folder}/{name} in the model's folder."
    datatype = datatype_of(tensor)
    needed = element_count(tensor.dims) * (datatype.element_size or 0 if datatype else 0)
    size = path.stat().st_size
    return f"{folder}/{name} has {size} bytes, and the tensor needs {needed}." if size < needed else None


def check_warmup(model: Model) -> Diagnostics:
    config = model.config
    runs = any(sample.batch_size for sample in config.model_warmup)
    if runs and config.sequence_batching.state and model.spec.needs_exact_inputs:
        message = "A model with implicit state can't be warmed up: only the sequence batcher gives a request a state."
        yield INVALID_WARMUP.at(model, ("model_warmup",), message, "Remove model_warmup.")
        return
    for index, sample in enumerate(config.model_warmup):
        path = ("model_warmup", index)
        if not sample.batch_size:
            message = "Triton skips this sample, since it has no batch_size."
            yield IDLE_WARMUP.at(model, (*path, "batch_size"), message, "Write batch_size: 1.")
            continue
        # Without a batch axis the Python backend counts no rows, so it takes any number of requests at once.
        limit = config.max_batch_size or (math.inf if model.spec.runs_script else 1)
        if 0 <= limit < sample.batch_size and not model.open_ended:
            message = f"The sample's batch_size, {sample.batch_size}, is above max_batch_size, {config.max_batch_size}."
            yield INVALID_WARMUP.at(model, (*path, "batch_size"), message, f"Write at most {limit}.")
        yield from _check_names(model, path, sample)
        for name in sorted(sample.inputs):
            yield from _check_input(model, (*path, "inputs", name, "value"), name, sample.inputs[name])


def _check_names(model: Model, path: FieldPath, sample: model_config_pb2.ModelWarmup) -> Diagnostics:
    config, sequences = model.config, model.config.sequence_batching
    known = {tensor.name for tensor in config.input} | {control.name for control in sequences.control_input}
    known |= {state.input_name for state in sequences.state}
    signatures = (
        version.signature for version in model.versions if version.signature and model.spec.needs_exact_inputs
    )
    known |= {tensor.name for signature in signatures for tensor in signature.inputs if tensor.optional}
    missing = [tensor.name for tensor in config.input if not tensor.optional and tensor.name not in sample.inputs]
    runs_graph = model.spec.needs_exact_inputs
    if runs_graph:  # No scheduler adds the controls to a warm-up request.
        missing += [control.name for control in sequences.control_input if control.name not in sample.inputs]
    unknown = [] if model.open_ended else sorted(set(sample.inputs) - known)
    for name in unknown:
        where, message = (*path, "inputs", name, "key"), f"The config has no input '{name}'."
        # Triton hands on an extra input unchecked, and only a Python model is indifferent to it.
        rule = INVALID_WARMUP if runs_graph or missing else IDLE_WARMUP
        yield rule.at(model, where, message, did_you_mean(name, missing) or "Remove it.")
    if len(missing) > len(unknown) and all(missing):
        yield INVALID_WARMUP.at(
            model, (*path, "inputs"), f"The sample lacks {quoted(missing)}.", "Give every required input."
        )


def _check_input(model: Model, path: FieldPath, name: str, given: model_config_pb2.ModelWarmup.Input) -> Diagnostics:
    wanted = next((tensor for tensor in model.config.input if tensor.name == name and is_well_formed(tensor)), None)
    if any(size < 0 for size in given.dims):
        message = f"The sample gives '{name}' the dims {format_shape(given.dims)}."
        yield INVALID_WARMUP.at(model, (*path, "dims"), message, "Write a real size in place of each -1.")
    elif wanted and not shape_fits(tuple(given.dims), tuple(wanted.dims)):
        message = f"The sample gives '{name}' the dims {format_shape(given.dims)}, not {format_shape(wanted.dims)}."
        yield INVALID_WARMUP.at(model, (*path, "dims"), message, "Give the input's dims, without the batch axis.")
    if wanted and given.data_type != wanted.data_type:
        message = f"The sample gives '{name}' as {enum_name(given, 'data_type')}."
        yield INVALID_WARMUP.at(model, (*path, "data_type"), message, f"Write {enum_name(wanted, 'data_type')}.")
    if not given.WhichOneof("input_data_type"):
        help = "Add zero_data: true, random_data: true, or an input_data_file."
        yield INVALID_WARMUP.at(model, path, f"The sample has no data for '{name}'.", help)
    elif given.HasField("input_data_file") and (
        fault := data_file_fault(model, "warmup", given.input_data_file, given)
    ):
        yield INVALID_WARMUP.at(model, (*path, "input_data_file"), fault, "Put one row's raw bytes there.")

"""The sequence batcher: its control inputs and its implicit state."""

from repotool.config import FieldPath
from repotool.config.schema import datatype_of, enum_name, model_config_pb2
from repotool.repository.model import Model
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, format_shape, shape_fits
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule
from repotool.validate.rules.batching import check_preferred_sizes
from repotool.validate.rules.signatures import RUNTIME_MISMATCH
from repotool.validate.rules.warmup import data_file_fault

INVALID_CONTROL = Rule(
    "invalid-control",
    ERROR,
    "A sequence control is unnamed or repeated, or has the wrong values. START, END and READY take exactly one "
    "`*_false_true` list of two values. CORRID takes a `data_type` instead: a 32- or 64-bit integer, or a string.",
    'Write, for example, `control_input { name: "START" control { kind: CONTROL_SEQUENCE_START '
    "int32_false_true: [ 0, 1 ] } }`.",
)
INVALID_STATE = Rule(
    "invalid-state",
    ERROR,
    "A state's `initial_state` is repeated or unnamed, has no data, or differs from the state in type or shape.",
    "Give one, with a `name`, the state's `data_type`, fixed `dims`, and `zero_data` or a "
    "`data_file` in initial_state/.",
)
INCOMPLETE_STATE = Rule(
    "incomplete-state",
    WARNING,
    "A `state` lacks a name, its type or its dims. Triton loads the model, and its sequences then fail.",
    "Give `input_name`, `output_name`, `data_type` and `dims`.",
)
SLOT_UTILIZATION = Rule(
    "slot-utilization",
    ERROR,
    "`minimum_slot_utilization` is outside 0 to 1.",
    "Write it as a fraction, such as 0.5.",
)
CORRID = "CONTROL_SEQUENCE_CORRID"
FLAG_TYPES = {"int32_false_true": DataType.INT32, "fp32_false_true": DataType.FP32, "bool_false_true": DataType.BOOL}
CORRID_TYPES = (DataType.UINT64, DataType.INT64, DataType.UINT32, DataType.INT32, DataType.BYTES)


def check_sequences(model: Model) -> Diagnostics:
    if not model.config.HasField("sequence_batching"):
        return
    yield from check_preferred_sizes(model, ("sequence_batching", "oldest"), model.written.sequence_batching.oldest)
    share = model.config.sequence_batching.direct.minimum_slot_utilization
    if share < 0 or share > 1:
        where = ("sequence_batching", "direct", "minimum_slot_utilization")
        yield SLOT_UTILIZATION.at(model, where, f"minimum_slot_utilization is {share:g}.")
    yield from _check_controls(model)
    yield from _check_states(model)


def _check_controls(model: Model) -> Diagnostics:
    names, kinds = set(), set()
    for index, tensor in enumerate(model.config.sequence_batching.control_input):
        path = ("sequence_batching", "control_input", index)
        if not tensor.name or tensor.name in names:
            message = (
                f"Two control inputs are named '{tensor.name}'." if tensor.name else "A control input has no name."
            )
            help = "Give each a name of its own."
            yield INVALID_CONTROL.at(model, (*path, "name"), message, help, explains=(path,))
        names.add(tensor.name)
        for number, control in enumerate(tensor.control):
            kind = enum_name(control, "kind")
            if not kind.startswith("CONTROL"):
                continue
            if kind in kinds:
                yield INVALID_CONTROL.at(
                    model, (*path, "control", number, "kind"), f"{kind} is given twice.", "Keep one."
                )
            else:
                yield from _check_control(model, (*path, "control", number), control)
            kinds.add(kind)


def _check_control(
    model: Model, path: FieldPath, control: model_config_pb2.ModelSequenceBatching.Control
) -> Diagnostics:
    kind = enum_name(control, "kind")
    lists = [name for name in FLAG_TYPES if getattr(control, name)]
    if kind == CORRID:
        help = "Give it only a data_type: TYPE_UINT64, TYPE_INT64, TYPE_UINT32, TYPE_INT32 or TYPE_STRING."
        if lists:
            yield INVALID_CONTROL.at(model, (*path, lists[0]), f"{kind} takes no {lists[0]}.", help)
        elif datatype_of(control) not in CORRID_TYPES:
            yield INVALID_CONTROL.at(
                model, (*path, "data_type"), f"{kind} can't be {enum_name(control, 'data_type')}.", help
            )
    elif len(lists) != 1:
        message = f"{kind} takes one list of values for false and true, and has {len(lists)}."
        yield INVALID_CONTROL.at(model, (*path, "kind"), message, f"Give one of {', '.join(FLAG_TYPES)}.")
    elif (count := len(getattr(control, lists[0]))) != 2:
        message = f"{lists[0]} takes two values, and has {count}."
        yield INVALID_CONTROL.at(model, (*path, lists[0]), message, "Give the value for false, then the one for true.")


def _check_states(model: Model) -> Diagnostics:
    initialized = set()
    for index, state in enumerate(model.config.sequence_batching.state):
        path = ("sequence_batching", "state", index)
        if lacking := [name for name in ("input_name", "output_name", "data_type", "dims") if not getattr(state, name)]:
            yield INCOMPLETE_STATE.at(model, (*path, lacking[0]), f"This state has no {' or '.join(lacking)}.")
        if len(state.initial_state) > 1:
            yield INVALID_STATE.at(model, (*path, "initial_state", 1), "A state takes one initial_state.", "Keep one.")
        elif state.initial_state and state.input_name in initialized:
            message = f"Two states have the input '{state.input_name}'."
            yield INVALID_STATE.at(model, (*path, "input_name"), message, "Give each a name of its own.")
        elif state.initial_state:
            initialized.add(state.input_name)
            yield from _check_initial_state(model, (*path, "initial_state", 0), state)


def _check_initial_state(
    model: Model, path: FieldPath, state: model_config_pb2.ModelSequenceBatching.State
) -> Diagnostics:
    initial = state.initial_state[0]
    if not initial.name:
        yield INVALID_STATE.at(model, (*path, "name"), "The initial state has no name.", "Give it any name.")
    if initial.data_type != state.data_type:
        message = (
            f"The initial state is {enum_name(initial, 'data_type')}, and its state {enum_name(state, 'data_type')}."
        )
        yield INVALID_STATE.at(model, (*path, "data_type"), message, "Give both the same type.")
    if VARIABLE in initial.dims or not shape_fits(tuple(initial.dims), tuple(state.dims)):
        message = f"The initial state has dims {format_shape(initial.dims)}, for a state of {format_shape(state.dims)}."
        yield INVALID_STATE.at(model, (*path, "dims"), message, "Give the state's dims, with 1 in place of each -1.")
    elif tuple(initial.dims) != (first := tuple(map(abs, state.dims))):
        outcome = "every request fails" if 0 in initial.dims else "the model gets only its first values"
        message = (
            f"Triton gives the first state the dims {format_shape(first)}, each -1 becoming 1, whatever the initial "
            f"state has. With {format_shape(initial.dims)}, {outcome}."
        )
        help = f"Write dims: {format_shape(first)}, and have the model build its first state when START is set."
        yield RUNTIME_MISMATCH.at(model, (*path, "dims"), message, help)
    if not initial.WhichOneof("state_data"):
        yield INVALID_STATE.at(model, path, "The initial state has no data.", "Add zero_data: true, or a data_file.")
    elif initial.HasField("data_file") and (
        fault := data_file_fault(model, "initial_state", initial.data_file, initial)
    ):
        yield INVALID_STATE.at(model, (*path, "data_file"), fault, "Put the tensor's raw bytes there.")

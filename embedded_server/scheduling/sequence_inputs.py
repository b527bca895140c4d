"""The tensors that the sequence batcher adds to a request: its controls, and its sequence's implicit state."""

from pathlib import Path

import numpy as np

from embedded_server.backends.layout import read_datatype
from embedded_server.errors import invalid
from embedded_server.messages import Request, discard
from embedded_server.scheduling.constants import read_tensor_file, zeros
from repotool.config import ModelConfig, model_config_pb2
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

State = dict[str, Array]  # By the name of the input that it is fed to.


class SequenceInputs:
    def __init__(self, config: ModelConfig, folder: Path) -> None:
        self._model = config.name
        self._batch = (1,) if config.max_batch_size else ()
        self._flags: dict[str, tuple[str, tuple[Array, Array]]] = {}  # START, END or READY, and its false and true.
        self._id_input: tuple[str, DataType] | None = None
        for control_input in config.sequence_batching.control_input:
            for control in control_input.control:
                kind = control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
                if kind == "CORRID":
                    self._id_input = control_input.name, read_datatype(control.data_type)
                else:
                    self._flags[control_input.name] = kind, self._flag_values(control)
        states = config.sequence_batching.state
        self._initial = {state.input_name: self._initial_state(state, folder) for state in states}
        self._state_inputs = {state.output_name: state.input_name for state in states}

    def as_id(self, number: int) -> int | str:
        return str(number) if self._id_input and self._id_input[1] is DataType.BYTES else number

    def check_id(self, sequence_id: int | str) -> None:
        if self._id_input and (self._id_input[1] is DataType.BYTES) != isinstance(sequence_id, str):
            given = "a string" if isinstance(sequence_id, str) else "an integer"
            raise invalid(
                f"sequence batching control '{self._id_input[0]}' data-type is '{self._id_input[1]}', "
                f"but the request to model '{self._model}' has {given} for its correlation ID"
            )

    def attach(self, request: Request, state: State) -> None:
        """Make the request ready to run. Its `outputs` grow by the states, so keep the client's beforehand."""
        state = {**self._initial, **state}
        truth = {"START": request.sequence_start, "END": request.sequence_end, "READY": True}
        request.inputs = {**request.inputs, **state, **self._controls(truth, request.sequence_id)}
        request.outputs = tuple(dict.fromkeys([*request.outputs, *self._state_inputs]))
        request.shape_key = (request.shape_key, *(array.shape for array in state.values()))

    def next_state(self, outputs: dict[str, Array]) -> State:
        # Copies, since each output is a view that would keep its whole batch alive.
        return {name: outputs[output].copy() for output, name in self._state_inputs.items() if output in outputs}

    def padding(self, like: Request) -> Request:
        """What runs in a slot that has no request, so that the others keep their rows. READY tells the model."""
        inputs = {name: zeros(array.shape, DataType.from_dtype(array.dtype)) for name, array in like.inputs.items()}
        inputs.update(self._controls({}, 0))
        return Request(like.model_name, inputs, discard, like.model_version)

    def _controls(self, truth: dict[str, bool], sequence_id: int | str) -> dict[str, Array]:
        controls = {name: values[truth.get(kind, False)] for name, (kind, values) in self._flags.items()}
        if self._id_input:
            name, datatype = self._id_input
            if datatype is DataType.BYTES:
                value = np.array([str(sequence_id or "").encode()], object)
            else:
                value = np.array([sequence_id], np.uint64).astype(datatype.dtype)
            controls[name] = value.reshape(*self._batch, 1)
        return controls

    def _flag_values(self, control: model_config_pb2.ModelSequenceBatching.Control) -> tuple[Array, Array]:
        false, true = control.int32_false_true or control.fp32_false_true or control.bool_false_true
        dtype = np.int32 if control.int32_false_true else np.float32 if control.fp32_false_true else np.bool_
        return np.full((*self._batch, 1), false, dtype), np.full((*self._batch, 1), true, dtype)

    def _initial_state(self, state: model_config_pb2.ModelSequenceBatching.State, folder: Path) -> Array:
        if not state.initial_state:
            return zeros((*self._batch, *(abs(dim) for dim in state.dims)), read_datatype(state.data_type))
        initial = state.initial_state[0]
        shape, datatype = (*self._batch, *initial.dims), read_datatype(initial.data_type)
        if initial.data_file:
            return read_tensor_file(folder / "initial_state" / initial.data_file, datatype, shape)
        return zeros(shape, datatype)

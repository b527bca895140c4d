"""Ensembles: each step is sent to its member's own scheduler as soon as its inputs exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

from embedded_server.backends.reshape import input_reshapes, output_reshapes
from embedded_server.errors import ErrorStatus, ServerError, invalid
from embedded_server.messages import Parameters, Request, Response, discard
from embedded_server.scheduling.model import ServedModel
from embedded_server.scheduling.statistics import Statistics
from repotool.config import ModelConfig
from repotool.config.schema import model_dims
from repotool.tensors.spec import Shape, shape_fits
from repotool.tensors.wire import Array

FindModel = Callable[[str, str], ServedModel]


@dataclass(frozen=True, eq=False)
class _EnsembleStep:
    model: str
    version: str
    inputs: dict[str, str]  # The member's name for a tensor, then the ensemble's.
    outputs: dict[str, str]


@dataclass(slots=True)
class _Frame:
    """The tensors known so far. Each response of a decoupled member goes on in a copy of its own."""

    tensors: dict[str, Array | None]  # None is an optional input that the client left out.
    rows: dict[str, int]  # Of the request that made each tensor; 0 where its model takes no batches.
    waiting: list[_EnsembleStep]
    answered: bool = False


class EnsembleScheduler:
    """Members are looked up at each step, so a request under way follows a member's version swap."""

    pending = 0

    def __init__(self, config: ModelConfig, find_model: FindModel, statistics: Statistics, decoupled: bool) -> None:
        self.name: str = config.name
        self._batched = config.max_batch_size > 0
        self._input_names = [tensor.name for tensor in config.input]
        self._input_reshapes = input_reshapes(config)
        self._output_reshapes = output_reshapes(config)
        self._output_dims = {tensor.name: model_dims(tensor) for tensor in config.output}
        self.find_model = find_model
        self.statistics = statistics
        self.decoupled = decoupled
        self._steps = [
            _EnsembleStep(
                step.model_name,
                "" if step.model_version < 0 else str(step.model_version),
                dict(step.input_map),
                dict(step.output_map),
            )
            for step in config.ensemble_scheduling.step
        ]
        self._steps_for = lru_cache(maxsize=64)(self._prune)

    def enqueue(self, request: Request) -> None:
        tensors: dict[str, Array | None] = dict.fromkeys(self._input_names)
        for name, array in request.inputs.items():
            tensors[name] = self._input_reshapes[name](array) if name in self._input_reshapes else array
        rows = dict.fromkeys(tensors, request.rows if self._batched else 0)
        _Run(self, request).start(_Frame(tensors, rows, list(self._steps_for(frozenset(request.outputs)))))

    def stop_waiting(self) -> None:
        """An ensemble waits only for its members."""

    def close(self) -> None:
        """An ensemble has no workers."""

    def shape_output(self, name: str, array: Array, rows: int) -> Array:
        array = _adapt(array, rows, self._output_dims[name], self._batched)
        return self._output_reshapes[name](array) if name in self._output_reshapes else array

    def _prune(self, outputs: frozenset[str]) -> list[_EnsembleStep]:
        """The steps that these outputs depend on, each asking its member only for what is used."""
        needed, known = set(outputs), 0
        while known < len(needed):
            known = len(needed)
            used = [step for step in self._steps if not needed.isdisjoint(step.outputs.values())]
            needed.update(name for step in used for name in step.inputs.values())
        return [
            _EnsembleStep(step.model, step.version, step.inputs, {k: v for k, v in step.outputs.items() if v in needed})
            for step in self._steps
            if not needed.isdisjoint(step.outputs.values())
        ]


def _adapt(array: Array, rows: int, dims: Shape, batched: bool) -> Array:
    """Add or drop a batch axis of one row, but only between a model that batches and one that doesn't."""
    if batched and not rows and shape_fits(array.shape, dims):
        return array[None]
    if not batched and rows == 1 and array.shape[:1] == (1,) and not shape_fits(array.shape, dims):
        return array.reshape(array.shape[1:])
    return array


class _Run:
    """One request's way through an ensemble."""

    def __init__(self, ensemble: EnsembleScheduler, request: Request) -> None:
        self._ensemble = ensemble
        self._request = request
        self._children: set[Request] = set()
        self._advancing = 0  # A cached member answers inside `submit`, while other steps have yet to be sent.
        self._compute_ns = (0, 0, 0)
        self._response: Response | None = None
        self._error: ServerError | None = None
        self._parameters: Parameters = {
            "sequence_id": request.sequence_id,
            "sequence_start": request.sequence_start,
            "sequence_end": request.sequence_end,
        }

    def start(self, frame: _Frame) -> None:
        self._request.on_cancel = partial(self._abandon, ServerError(ErrorStatus.CANCELLED, "Cancelled"))
        self._advance(frame)

    def _advance(self, frame: _Frame) -> None:
        self._advancing += 1
        try:
            ready = [step for step in frame.waiting if all(name in frame.tensors for name in step.inputs.values())]
            frame.waiting = [step for step in frame.waiting if step not in ready]
            for step in ready:
                if self._error is None:
                    self._send(step, frame)
            if not frame.answered and self._error is None and all(n in frame.tensors for n in self._request.outputs):
                frame.answered = True
                self._emit(frame)
        except ServerError as error:
            self._abandon(error)
        self._advancing -= 1
        self._finish_if_done()

    def _send(self, step: _EnsembleStep, frame: _Frame) -> None:
        member, parent = self._ensemble.find_model(step.model, step.version), self._request
        inputs = {}
        for name, source in step.inputs.items():
            if (array := frame.tensors[source]) is not None:
                spec = member.admission.inputs.get(name)  # A swap may have taken it away, which admission reports.
                dims = spec.shape[member.batched :] if spec else ()
                inputs[name] = _adapt(array, frame.rows[source], dims, member.batched)
        child = Request(
            member.name,
            inputs,
            discard,
            id=parent.id,
            outputs=tuple(step.outputs),
            parameters=parent.parameters,
            priority=parent.priority,
            timeout_us=parent.timeout_us,
            sequence_id=parent.sequence_id,
            sequence_start=parent.sequence_start,
            sequence_end=parent.sequence_end,
        )
        child.respond = partial(self._receive, child, step, frame, member)
        self._children.add(child)
        try:
            member.submit(child)
        except ServerError:
            self._children.remove(child)
            raise

    def _receive(
        self, child: Request, step: _EnsembleStep, frame: _Frame, member: ServedModel, response: Response
    ) -> None:
        if response.final:
            self._children.remove(child)
            mine, its = self._compute_ns, child.compute_ns
            self._compute_ns = (mine[0] + its[0], mine[1] + its[1], mine[2] + its[2])
        if response.error is not None:
            self._abandon(response.error)
        elif response.outputs:
            frame.rows.update(dict.fromkeys(step.outputs.values(), child.rows if member.batched else 0))
            if member.decoupled:
                frame = _Frame(dict(frame.tensors), dict(frame.rows), list(frame.waiting))
            frame.tensors.update({step.outputs[name]: array for name, array in response.outputs.items()})
            self._advance(frame)
        else:
            self._finish_if_done()

    def _emit(self, frame: _Frame) -> None:
        outputs = {
            name: self._ensemble.shape_output(name, array, frame.rows[name])
            for name in self._request.outputs
            if (array := frame.tensors[name]) is not None
        }
        if self._ensemble.decoupled:
            self._request.respond(Response(outputs, final=False, parameters=self._parameters))
        else:
            self._response = Response(outputs, parameters=self._parameters)

    def _abandon(self, error: ServerError) -> None:
        if self._error is None:
            self._error = error
            self._advancing += 1
            for child in list(self._children):
                # A cancelled request would end its whole sequence, which a sibling's failure must not do.
                if self._request.cancelled or not child.sequence_id:
                    child.cancel()
            self._advancing -= 1
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._children or self._advancing:
            return
        request, ensemble, error = self._request, self._ensemble, self._error
        if error is None and self._response is None and not ensemble.decoupled:
            error = invalid(
                "unexpected deadlock, at least one output is not set while no more ensemble steps can be made"
            )
        if error is not None:
            ensemble.statistics.record_failure(
                request, "CANCELED" if error.status is ErrorStatus.CANCELLED else "OTHER"
            )
            request.fail(ServerError(error.status, f"in ensemble '{ensemble.name}', {error}"))
            return
        request.compute_ns = self._compute_ns
        ensemble.statistics.record_execution(request.rows, self._compute_ns)
        ensemble.statistics.record_successes([request], request.queued_ns, self._compute_ns)
        request.respond(self._response or Response())

"""The one test of every answer, recorded or checked: it keeps to the config, and is the answer on file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from analyzer.golden.cases import Case, CaseStep
from analyzer.golden.comparing import Mismatch, compare_case
from analyzer.golden.prompts import is_language_model
from analyzer.golden.rules import OutputRule
from perf.clients.base import Answer
from perf.workload import ModelInterface, Tensors
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec, format_shape, shape_fits
from repotool.tensors.wire import Array


@dataclass(frozen=True)
class AnswerChecker:
    model: ModelInterface
    rules: Mapping[str, OutputRule]

    def mismatches(self, case: Case, answers: Sequence[Answer]) -> list[Mismatch]:
        return (
            self.contradictions(case, answers)
            or compare_case(case, answers, self.rules, self.model.decoupled)
            or [replace(each, case=case.name) for pair in _steps(case, answers) for each in self._stray_nans(*pair)]
        )

    def contradictions(self, case: Case, answers: Sequence[Answer]) -> list[Mismatch]:
        """Of the config's names, types and shapes. Triton holds few backends to them."""
        if self.model.max_batch_size is None:  # Not Triton, so it has no config, and its metadata is only a guide.
            return []
        found = (each for step, response in _steps(case, answers) for each in self._against_config(step, response))
        return [replace(each, case=case.name) for each in found]

    def _against_config(self, step: CaseStep, response: Tensors) -> Iterator[Mismatch]:
        # A stream's responses each hold some of the outputs, and a language model gives most only on request.
        is_partial = self.model.decoupled or is_language_model(self.model)
        for name in response.keys() - {spec.name for spec in self.model.outputs}:
            yield Mismatch(name, "config", f"the answer holds {name}, which the config does not list")
        for spec in self.model.outputs:
            name = spec.name
            if name in response:
                yield from (Mismatch(name, "config", text) for text in self._faults(spec, response[name], step.inputs))
            elif not is_partial and not self.rules.get(name, OutputRule()).optional:
                help = f"{name}:optional"
                yield Mismatch(name, "config", f"{name} is in the config and not in the answer", would_pass=help)

    def _faults(self, spec: TensorSpec, array: Array, inputs: Tensors) -> Iterator[str]:
        if (datatype := DataType.from_dtype(array.dtype)) is not spec.datatype:
            yield f"{spec.name} came as {datatype}, and the config says {spec.datatype}"
        # Over HTTP a stream has no shapes, and the backends of language models don't keep to theirs.
        if (self.model.decoupled and array.ndim == 1) or is_language_model(self.model):
            return
        rows = {each.shape[:1] for each in inputs.values()}
        has_rows = self.model.batched and not self.model.decoupled and len(rows) == 1
        shape = (*rows.pop(), *spec.shape[1:]) if has_rows else spec.shape
        if not shape_fits(array.shape, shape):
            yield f"{spec.name} has shape {format_shape(array.shape)}, and the config asks for {format_shape(shape)}"

    def _stray_nans(self, step: CaseStep, response: Tensors) -> Iterator[Mismatch]:
        """In outputs that are not compared, too."""
        for name, array in response.items():
            recorded = (each[name] for each in step.responses or () if name in each)
            if has_nan(array) and not self.rules.get(name, OutputRule()).allow_nan and not any(map(has_nan, recorded)):
                yield Mismatch(name, "nan", f"{name} holds NaN", would_pass=f"{name}:allow_nan")


def has_nan(array: Array) -> bool:
    return array.dtype != object and bool(np.isnan(array).any())


def _steps(case: Case, answers: Sequence[Answer]) -> Iterator[tuple[CaseStep, Tensors]]:
    for step, answer in zip(case.steps, answers, strict=True):
        yield from ((step, response) for response in answer.responses)

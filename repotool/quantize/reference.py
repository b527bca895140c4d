"""Running a candidate and the original on the same samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from repotool.errors import RepotoolError
from repotool.graphs.spool import Spool, SpooledTensors, load_tensors
from repotool.output.progress import Progress
from repotool.quantize.accuracy import Accuracy
from repotool.quantize.output_errors import OutputErrors
from repotool.quantize.samples import SampleBatch, real_tokens
from repotool.quantize.task_accuracy import TaskOutputs
from repotool.runtimes.base import Runtime
from repotool.tensors.wire import Array


class Reference:
    """The original model, which runs only once on each batch, however many candidates are compared with it."""

    def __init__(
        self,
        original: Runtime,
        classifiers: Collection[str],
        held_out: list[SampleBatch],
        scratch: Path,
        progress: Progress,
    ) -> None:
        self.held_out = held_out  # The samples of the gate, for a graph and for the engine that is built from it.
        self.original, self.classifiers = original, classifiers
        self._spool, self._progress = Spool(scratch / "outputs.bin"), progress
        self._expected: dict[SampleBatch, SpooledTensors] = {}

    def compare(self, candidate: Runtime, batches: Sequence[SampleBatch], step: str = "") -> Accuracy:
        tracked = self._progress.track(batches, step) if step else batches
        return self.compare_answers((batch, candidate.run(batch.load())) for batch in tracked)

    def compare_answers(self, answers: Iterable[tuple[SampleBatch, Mapping[str, Array]]]) -> Accuracy:
        errors: dict[str, OutputErrors] = {}
        tasks: dict[str, TaskOutputs] = {}
        count = 0
        for batch, actual in answers:
            inputs, count = batch.load(), count + len(batch.samples)
            for name, expected in self._expected_outputs(batch, inputs).items():
                if name not in actual:  # A config need not list every output.
                    continue
                is_classifier, is_real = name in self.classifiers, real_tokens(inputs, expected.shape)
                errors.setdefault(name, OutputErrors(name, is_classifier)).add(
                    expected, actual[name], len(batch.samples), is_real
                )
                tasks.setdefault(name, TaskOutputs(name, is_classifier)).add(
                    expected, actual[name], batch.samples, is_real
                )
        return Accuracy(count, tuple(output.result() for output in errors.values()), tuple(tasks.values()))

    def _expected_outputs(self, batch: SampleBatch, inputs: dict[str, Array]) -> dict[str, Array]:
        if batch in self._expected:
            return load_tensors(self._expected[batch])
        outputs = self.original.run(inputs)
        for name, array in outputs.items():
            if array.dtype.kind not in "biu" and np.isnan(array).any():
                raise RepotoolError(
                    f"The original model gives NaN in output {name!r} on these samples, so nothing can be compared.",
                    "Check the samples' preprocessing, and that no mask is all zeros.",
                )
        self._expected[batch] = self._spool.store(outputs)
        return outputs

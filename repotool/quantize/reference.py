"""Running a candidate and the original on the same samples."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from repotool.errors import RepotoolError
from repotool.graphs.spool import Spool, SpooledTensors, load_tensors
from repotool.output.progress import Progress
from repotool.quantize.accuracy import Accuracy
from repotool.quantize.output_errors import OutputErrors
from repotool.quantize.samples import SampleBatch, count_samples, real_tokens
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
        self.original, self._classifiers = original, classifiers
        self._spool, self._progress = Spool(scratch / "outputs.bin"), progress
        self._expected: dict[SampleBatch, SpooledTensors] = {}

    def compare(self, candidate: Runtime, batches: Sequence[SampleBatch], step: str = "") -> Accuracy:
        errors: dict[str, OutputErrors] = {}
        for batch in self._progress.track(batches, step) if step else batches:
            inputs = batch.load()
            actual = candidate.run(inputs)
            for name, expected in self._expected_outputs(batch, inputs).items():
                output = errors.setdefault(name, OutputErrors(name, name in self._classifiers))
                output.add(expected, actual[name], len(batch.samples), real_tokens(inputs, expected.shape))
        return Accuracy(count_samples(batches), tuple(output.result() for output in errors.values()))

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

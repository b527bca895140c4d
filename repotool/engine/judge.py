"""Running a candidate and the original on the same samples."""

from collections.abc import Collection, Sequence

import numpy as np

from repotool.engine.accuracy import Accuracy
from repotool.engine.samples import Batch, count_samples, real_tokens
from repotool.engine.spool import Spool, SpooledTensors, load_tensors
from repotool.engine.tally import Tally
from repotool.errors import RepotoolError
from repotool.output.progress import Progress
from repotool.runtimes.base import Runtime
from repotool.tensors.wire import Array


class Judge:
    """Compares candidates with the original, which it runs only once on each batch."""

    def __init__(self, original: Runtime, classifiers: Collection[str], spool: Spool, progress: Progress) -> None:
        self._original, self._classifiers = original, classifiers
        self._spool, self._progress = spool, progress
        self._expected: dict[Batch, SpooledTensors] = {}

    def measure(self, candidate: Runtime, batches: Sequence[Batch], stage: str = "") -> Accuracy:
        tallies: dict[str, Tally] = {}
        for batch in self._progress.track(batches, stage) if stage else batches:
            inputs = batch.load()
            actual = candidate.run(inputs)
            for name, expected in self._expected_outputs(batch, inputs).items():
                tally = tallies.setdefault(name, Tally(name, name in self._classifiers))
                tally.add(expected, actual[name], len(batch.samples), real_tokens(inputs, expected.shape))
        return Accuracy(count_samples(batches), tuple(tally.result() for tally in tallies.values()))

    def _expected_outputs(self, batch: Batch, inputs: dict[str, Array]) -> dict[str, Array]:
        if batch in self._expected:
            return load_tensors(self._expected[batch])
        outputs = self._original.run(inputs)
        for name, array in outputs.items():
            if array.dtype.kind not in "biu" and np.isnan(array).any():
                raise RepotoolError(
                    f"The original model gives NaN in output {name!r} on these samples, so nothing can be compared.",
                    "Check the samples' preprocessing, and that no mask is all zeros.",
                )
        self._expected[batch] = self._spool.store(outputs)
        return outputs

"""The user's samples, dealt into three sets that share none: to calibrate, to choose layers, and for the gate."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from repotool.data import synthetic
from repotool.data.fitting import Example, Sample
from repotool.data.samples import Preprocess, read_examples
from repotool.errors import RepotoolError
from repotool.formats.onnx_indices import index_limits
from repotool.formats.signature import ShapeRange
from repotool.graphs.spool import Spool, SpooledTensors, load_tensors
from repotool.output.progress import Progress
from repotool.quantize.options import LEAST_SAMPLES, QuantizeOptions
from repotool.quantize.source import Source
from repotool.tensors.spec import VARIABLE, Shape
from repotool.tensors.wire import Array

_SYNTHETIC_SAMPLES = 128
_MOST_FOR_CALIBRATION = 128
_ENOUGH_FOR_A_COSINE = 16
_MOST_ROWS = 64
_BATCH_COST = 640_000  # Four ImageNet images.
_TOKEN_COST = 600  # An id becomes a vector of about this length.


@dataclass(frozen=True)
class StoredSample:
    tensors: SpooledTensors
    label: str | None = None
    query: bytes | None = None


@dataclass(frozen=True, eq=False)
class SampleBatch:
    samples: tuple[StoredSample, ...]
    stacked: bool  # False: the model has no batch axis, and this is one sample.

    def load(self) -> Sample:
        samples = [load_tensors(sample.tensors) for sample in self.samples]
        return {name: np.stack([each[name] for each in samples]) for name in samples[0]} if self.stacked else samples[0]


@dataclass(frozen=True)
class SampleSets:
    calibration: list[SampleBatch]
    tuning: list[SampleBatch]
    held_out: list[SampleBatch]


@dataclass(frozen=True)
class Samples:
    """Distinct samples, in the order of their hashes: as good as shuffled, and the same on every run."""

    chosen: list[StoredSample]
    stacked: bool
    shapes: dict[str, ShapeRange]  # The least, median and greatest of the whole file, without the batch axis.
    is_synthetic: bool
    is_preprocessed: bool = False  # By the pipeline around the model.

    def deal(self, *, counts_answers: bool) -> SampleSets:
        """A mean cosine settles on few samples, while a rate of changed answers needs many."""
        share = round(len(self.chosen) * 0.3)
        first = min(share, _MOST_FOR_CALIBRATION)
        second = first + (share if counts_answers else min(share, _ENOUGH_FOR_A_COSINE))
        parts = self.chosen[:first], self.chosen[first:second], self.chosen[second:]
        return SampleSets(*(self._batches(part) for part in parts))

    def largest(self) -> SampleBatch:
        return SampleBatch((max(self.chosen, key=_cost),), self.stacked)

    def _batches(self, samples: Sequence[StoredSample]) -> list[SampleBatch]:
        alike = defaultdict(list)
        for sample in samples:
            alike[tuple(array.shape for array in sample.tensors.values())].append(sample)
        batches = []
        for group in alike.values():
            size = max(1, min(_MOST_ROWS, _BATCH_COST // _cost(group[0]))) if self.stacked else 1
            batches += [
                SampleBatch(tuple(group[start : start + size]), self.stacked) for start in range(0, len(group), size)
            ]
        return batches


def real_tokens(inputs: Sample, shape: Shape) -> Array | None:
    """Which rows of a [batch, tokens, width] tensor are not padding, if the inputs have one mask that says so."""
    masks = [array for name, array in inputs.items() if name.endswith("attention_mask") and array.ndim == 2]
    if len(masks) != 1 or shape[:-1] not in (masks[0].shape, (masks[0].size,)) or shape[:-1] == masks[0].shape[:1]:
        return None
    is_real: Array = masks[0].reshape(shape[:-1]) == 1
    return is_real if is_real.any() else None


def count_samples(batches: Sequence[SampleBatch]) -> int:
    return sum(len(batch.samples) for batch in batches)


def first_batch_worth(batches: Sequence[SampleBatch]) -> list[SampleBatch]:
    """About as much work as one full batch, even where lengths vary and so batches are small."""
    chosen: list[SampleBatch] = []
    cost = 0
    for batch in batches:
        if cost < _BATCH_COST // 2 and count_samples(chosen) < _MOST_ROWS:
            chosen.append(batch)
            cost += sum(map(_cost, batch.samples))
    return chosen


def collect_samples(
    source: Source, options: QuantizeOptions, scratch: Path, progress: Progress, preprocess: Preprocess | None = None
) -> Samples:
    """Reads the whole file, so that any fault in it is reported before the long work."""
    asked: list[Path] = []

    def noting(path: Path) -> Iterator[Example] | None:
        asked.append(path)
        return preprocess(path) if preprocess else None

    samples = keep_samples(_read(source, options, progress, noting), source, options, scratch)
    return replace(samples, is_preprocessed=bool(asked))


def keep_samples(examples: Iterable[Example], source: Source, options: QuantizeOptions, scratch: Path) -> Samples:
    spool = Spool(scratch / "samples.bin")
    kept: dict[int, StoredSample] = {}
    ranks: list[int] = []  # A heap: the lowest is dropped first.
    shapes: dict[str, list[Shape]] = defaultdict(list)
    total = 0
    for sample, label, query in (
        (row, label, each.query) for each in examples for row, label in zip(each.rows, each.labels, strict=True)
    ):
        total += 1
        sample = {spec.name: sample[spec.name] for spec in source.inputs}
        for name, array in sample.items():
            shapes[name].append(array.shape)
        rank = _rank(sample)
        if rank not in kept and (len(kept) < options.max_samples or rank > ranks[0]):
            kept[rank] = StoredSample(spool.store(sample), label, query)
            heapq.heappush(ranks, rank)
            if len(kept) > options.max_samples:
                del kept[heapq.heappop(ranks)]
    if len(kept) < LEAST_SAMPLES and options.calibration:
        repeats = f" ({total} with repeats)" if total > len(kept) else ""
        raise RepotoolError(
            f"{options.calibration} has too few samples: {len(kept)}{repeats}. At least {LEAST_SAMPLES} different "
            "ones are needed, since some are held out to check the result.",
            "Give a few hundred from real traffic, along the first axis of each array.",
        )
    chosen = [kept[rank] for rank in sorted(kept)]
    ranges = {name: _shape_range(seen) for name, seen in shapes.items()}
    # Made-up masks and flags are all alike, and a model may have no other input.
    return Samples(chosen * -(-LEAST_SAMPLES // len(chosen)), source.batched, ranges, options.calibration is None)


def _read(source: Source, options: QuantizeOptions, progress: Progress, preprocess: Preprocess) -> Iterator[Example]:
    limits = index_limits(source.path)
    if options.calibration is None:
        shapes = synthetic.resolve_shapes(source.inputs, source.batched, _synthetic_shapes(source, options))
        made_up = islice(synthetic.synthetic_samples(source.inputs, shapes, limits), _SYNTHETIC_SAMPLES)
        yield from (Example([sample], [None]) for sample in made_up)
        return
    path = options.calibration
    examples = read_examples(
        path, source.inputs, batched=source.batched, shapes=options.shapes, strict=True, preprocess=preprocess
    )
    with progress.step("Reading the samples"):
        for number, example in enumerate(examples):
            for name, limit in limits.items():
                if (largest := max(row[name].max(initial=0) if name in row else 0 for row in example.rows)) >= limit:
                    raise RepotoolError(
                        f"{path}, sample {number}: input {name!r} holds {largest}, "
                        f"but indexes a table of {limit} rows.",
                        "Use the tokenizer that belongs to this model.",
                    )
            yield example


def _synthetic_shapes(source: Source, options: QuantizeOptions) -> dict[str, synthetic.SampleShapeRange]:
    shapes = options.shapes
    if not shapes and not options.precision.is_quantized:
        # No scale is fitted to these samples, so any size that the graph accepts will do.
        patterns = {spec.name: spec.shape[source.batched :] for spec in source.inputs}
        shapes = {name: _plausible_shape(pattern) for name, pattern in patterns.items()}
    return {name: synthetic.SampleShapeRange(shape, shape) for name, shape in shapes.items()}


def _plausible_shape(pattern: Shape) -> Shape:
    guesses = (3, 224, 224) if len(pattern) == 3 else (32,) * len(pattern)
    return tuple(guess if size == VARIABLE else size for size, guess in zip(pattern, guesses, strict=True))


def _rank(sample: Sample) -> int:
    digest = hashlib.sha256()
    for array in sample.values():
        digest.update(repr(array.shape).encode() + array.tobytes())
    return int.from_bytes(digest.digest()[:8])


def _cost(sample: StoredSample) -> int:
    """A guess at the size of the activations that a sample gives rise to."""
    is_ids = [array.dtype.kind == "i" and array.dtype.itemsize > 2 for array in sample.tensors.values()]
    sizes = [int(np.prod(array.shape)) for array in sample.tensors.values()]
    return max(1, *(size * _TOKEN_COST if ids else size for size, ids in zip(sizes, is_ids, strict=True)))


def _shape_range(shapes: list[Shape]) -> ShapeRange:
    sizes = np.sort(np.array(shapes, int), axis=0)
    return ShapeRange(*(tuple(sizes[index].tolist()) for index in (0, len(sizes) // 2, -1)))

"""On a GPU: putting the built engine through the accuracy gate, and timing it beside its source."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from repotool.data.fitting import Sample
from repotool.errors import RepotoolError
from repotool.formats.signature import Profile
from repotool.quantize.options import Thresholds
from repotool.quantize.reference import Reference
from repotool.quantize.result import verdict_json
from repotool.quantize.samples import SampleBatch, Samples
from repotool.runtimes.base import ModelLoadError, ModelRunError, Runtime
from repotool.runtimes.onnx import OnnxOptions, OnnxRuntime
from repotool.tensors.wire import Array

_WARM_UP_RUNS = 3
_MOST_RUNS = 200
_SECONDS = 3.0


def batches_within(profile: Profile, batches: Sequence[SampleBatch]) -> list[SampleBatch]:
    """The held-out samples that the engine can take, in batches that are not too large for it."""
    fitting = [part for batch in batches for part in _split(batch, profile) if _fits(part, profile)]
    if not fitting:
        raise RepotoolError(
            "No held-out sample has a shape within the engine's profile, so the engine could not be checked.",
            "Give samples of the shapes that it will serve, or widen --min-shapes and --max-shapes.",
        )
    return fitting


class _Filled(Runtime):
    """An engine that takes batches below its least: rows are repeated, and their answers dropped."""

    def __init__(self, engine: Runtime, least: int) -> None:
        self._engine, self._least = engine, least

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        rows = len(next(iter(inputs.values())))
        if rows >= self._least:
            return self._engine.run(inputs, outputs)
        return {name: each[:rows] for name, each in self._engine.run(_with_rows(inputs, self._least), outputs).items()}

    def close(self) -> None:
        self._engine.close()


def check_engine(
    engine: Runtime,
    profile: Profile,
    source: Path,
    reference: Reference,
    batches: Sequence[SampleBatch],
    thresholds: Thresholds,
    samples: Samples,
) -> dict[str, Any]:
    """The timing is of the batch size that the engine is tuned for."""
    batch, bounds = max(batches, key=lambda each: len(each.samples)), next(iter(profile.values()))
    accuracy = reference.compare(
        _Filled(engine, bounds.minimum[0]) if batch.stacked else engine, batches, "Checking the engine"
    )
    inputs = _with_rows(batch.load(), bounds.optimum[0]) if batch.stacked else batch.load()
    try:
        with OnnxRuntime(source, OnnxOptions(gpu=0)) as original:
            (engine_seconds, source_seconds), device = _time_in_turns([engine, original], inputs), "cuda"
    except (ModelLoadError, ModelRunError):
        # The reference, unlike the file, runs on a CPU whatever its types.
        (engine_seconds, source_seconds), device = _time_in_turns([engine, reference.original], inputs), "cpu"
    return {
        **verdict_json(accuracy, thresholds, samples),
        "samples": accuracy.samples,
        "synthetic_data": samples.is_synthetic,
        "timed_batch_size": bounds.optimum[0] if batch.stacked else 1,
        "engine_ms": engine_seconds * 1e3,
        "source_ms": source_seconds * 1e3,
        "source_device": device,
    }


def _with_rows(inputs: Mapping[str, Array], rows: int) -> Sample:
    return {name: np.resize(array, (rows, *array.shape[1:])) for name, array in inputs.items()}


def _split(batch: SampleBatch, profile: Profile) -> Iterator[SampleBatch]:
    size = min(shapes.maximum[0] for shapes in profile.values()) if batch.stacked else 1
    return (replace(batch, samples=batch.samples[at : at + size]) for at in range(0, len(batch.samples), size))


def _fits(batch: SampleBatch, profile: Profile) -> bool:
    return all(
        profile[name].minimum[axis] <= size <= profile[name].maximum[axis]
        for name, array in batch.samples[0].tensors.items()
        for axis, size in enumerate(array.shape, start=batch.stacked)
    )


def _time_in_turns(runtimes: Sequence[Runtime], inputs: Sample) -> list[float]:
    """The median seconds of a run, copies to and from the GPU included."""
    for runtime in list(runtimes) * _WARM_UP_RUNS:
        runtime.run(inputs)
    times: list[list[float]] = [[] for _ in runtimes]
    deadline = time.perf_counter() + _SECONDS
    while len(times[0]) < _WARM_UP_RUNS or (len(times[0]) < _MOST_RUNS and time.perf_counter() < deadline):
        for runtime, seconds in zip(runtimes, times, strict=True):
            start = time.perf_counter()
            runtime.run(inputs)
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times]

"""On a GPU: putting the built engine through the accuracy gate, and timing it beside its source."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from repotool.data.fitting import Sample
from repotool.errors import RepotoolError
from repotool.formats.signature import Profile
from repotool.quantize.options import Thresholds
from repotool.quantize.reference import Reference
from repotool.quantize.result import verdict_json
from repotool.quantize.samples import SampleBatch
from repotool.runtimes.base import ModelLoadError, Runtime
from repotool.runtimes.onnx import OnnxOptions, OnnxRuntime

_WARM_UP_RUNS = 3
_MOST_RUNS = 200
_SECONDS = 3.0


def batches_within(profile: Profile, batches: Sequence[SampleBatch]) -> list[SampleBatch]:
    """The held-out samples that the engine can take, in batches that it can take."""
    fitting = [part for batch in batches for part in _split(batch, profile) if _fits(part, profile)]
    if not fitting:
        raise RepotoolError(
            "No held-out sample has a shape within the engine's profile, so the engine could not be checked.",
            "Give samples of the shapes that it will serve, or widen --min-shapes and --max-shapes.",
        )
    return fitting


def check_engine(
    engine: Runtime, source: Path, reference: Reference, batches: Sequence[SampleBatch], thresholds: Thresholds
) -> dict[str, Any]:
    accuracy = reference.compare(engine, batches, "Checking the engine")
    batch = max(batches, key=lambda each: len(each.samples))
    try:
        original, device = OnnxRuntime(source, OnnxOptions(gpu=0)), "cuda"
    except ModelLoadError:
        original, device = OnnxRuntime(source), "cpu"
    with original:
        engine_seconds, source_seconds = _time_in_turns([engine, original], batch.load())
    return {
        **verdict_json(accuracy, thresholds),
        "samples": accuracy.samples,
        "timed_batch_size": len(batch.samples),
        "engine_ms": engine_seconds * 1e3,
        "source_ms": source_seconds * 1e3,
        "source_device": device,
    }


def _split(batch: SampleBatch, profile: Profile) -> Iterator[SampleBatch]:
    size = min(shapes.maximum[0] for shapes in profile.values()) if batch.stacked else 1
    return (replace(batch, samples=batch.samples[at : at + size]) for at in range(0, len(batch.samples), size))


def _fits(batch: SampleBatch, profile: Profile) -> bool:
    rows = (len(batch.samples),) if batch.stacked else ()
    return all(
        least <= size <= most
        for name, array in batch.samples[0].items()
        for least, size, most in zip(profile[name].minimum, (*rows, *array.shape), profile[name].maximum, strict=True)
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

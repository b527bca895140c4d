"""The ONNX model that the builds are made from, with the user's data as it reaches that model."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from analyzer.preprocessing import examples_for, examples_through, running_steps
from analyzer.subject import Subject, table_sizes
from analyzer.targets.choice import TargetChoice
from embedded_server.backends.reshape import input_reshapes
from perf.workload import InputChoice, ModelInterface, Tensors, build_workload, joined
from repotool.config import tensor_spec
from repotool.data.fitting import Example
from repotool.data.samples import read_examples
from repotool.errors import RepotoolError
from repotool.formats.signature import ModelFormat
from repotool.graphs.files import load_graph, upgrade_opset
from repotool.graphs.graph import Graph
from repotool.graphs.ragged import LEAST_OPSET, Padding, find_padding, require_same_answers, with_ragged_inputs
from repotool.output.progress import Progress
from repotool.precision import Precision
from repotool.quantize.options import DEFAULT_THRESHOLDS, QuantizeOptions
from repotool.quantize.quantizer import coarsest_precision, open_reference
from repotool.quantize.reference import Reference
from repotool.quantize.samples import SampleBatch, Samples, SampleSets, count_samples, keep_samples
from repotool.quantize.source import Source, open_source, without_padding
from repotool.repository import Model
from repotool.tensors.wire import Array

_TIMED_REQUESTS = 64


@dataclass(frozen=True)
class Original:
    subject: Subject
    model: Model
    precision: Precision
    source: Source  # Without any padding inside it.
    graph: Graph  # The same.
    padding: Padding | None  # How it is padded, or could be. None for any but a text encoder.
    tokenizer: Model | None  # The step before it, if that can pad to buckets.
    samples: Samples
    sets: SampleSets
    singles: list[SampleBatch]  # The held-out samples, each alone, and in no order of length.
    reference: Reference
    requests: list[Tensors]  # The first of the load, as they reach it.


def model_to_rebuild(subject: Subject) -> Model:
    """In a pipeline, the largest."""
    sizes = {
        model.name: signature.weight_bytes or 0
        for model in subject.models
        if model.versions and (signature := model.versions[-1].signature) and signature.format is ModelFormat.ONNX
        if not model.config.HasField("sequence_batching")
    }
    if subject.entries[1:] or not sizes:
        raise RepotoolError(
            "--variant auto is for one ONNX model that keeps no state, or for one pipeline that has such a model.",
            "Name it with --model; or make another build yourself, and give that to --variant.",
        )
    return next(model for model in subject.models if model.name == max(sizes, key=sizes.__getitem__))


def open_original(
    subject: Subject, inputs: InputChoice, target: TargetChoice, scratch: Path, progress: Progress
) -> Original:
    model = model_to_rebuild(subject)
    signature = model.versions[-1].signature
    assert signature is not None
    size = model.config.max_batch_size
    source, padding = without_padding(open_source(signature.path, size), scratch, size)
    options = QuantizeOptions(Precision.FP32, DEFAULT_THRESHOLDS[Precision.FP32])
    with progress.step("Reading the samples"):
        examples = (_reshaped(each, model) for each in _examples(subject, model, inputs, target))
        first = list(itertools.islice(examples, _TIMED_REQUESTS * inputs.rows))
        samples = keep_samples(itertools.chain(first, examples), source, options, scratch)
    samples = replace(samples, is_synthetic=not inputs.paths)
    with progress.step("Loading the original"):
        reference = open_reference(source, samples, replace(options, calibration=inputs.path), scratch, progress)
        (scratch / "graph").mkdir()
        graph = load_graph(source.path, scratch / "graph")
        padding = padding or _safe_padding(graph, source, model)
    tokenizers = (each for each in subject.models if {"max_length", "pad_id"} <= set(each.config.parameters))
    sets = samples.deal(counts_answers=bool(reference.classifiers))
    held_out = samples.chosen[-count_samples(sets.held_out) :]
    singles = [SampleBatch((each,), samples.stacked) for each in held_out]
    requests = _requests(first, inputs.rows, source.batched)
    precision, tokenizer = coarsest_precision(source.path), next(tokenizers, None) if padding else None
    return Original(
        subject, model, precision, source, graph, padding, tokenizer, samples, sets, singles, reference, requests
    )


def _safe_padding(graph: Graph, source: Source, model: Model) -> Padding | None:
    """None unless a mask hides the padding, and clients send the graph's own tensors."""
    if not source.batched or any(tensor.HasField("reshape") for tensor in model.config.input):
        return None
    with suppress(RepotoolError):
        padding = find_padding(graph)
        require_same_answers(graph, with_ragged_inputs(upgrade_opset(graph, LEAST_OPSET, source.path), padding))
        return padding
    return None


def _reshaped(example: Example, model: Model) -> Example:
    """From the config's shapes to the graph's."""
    reshapes, batched = input_reshapes(model.config), model.config.max_batch_size > 0

    def reshape(name: str, array: Array) -> Array:
        if name not in reshapes:
            return array
        return reshapes[name](array[None])[0, ...] if batched else reshapes[name](array)

    return replace(example, rows=[{name: reshape(name, each) for name, each in row.items()} for row in example.rows])


def _examples(subject: Subject, member: Model, inputs: InputChoice, target: TargetChoice) -> Iterator[Example]:
    entry, models = subject.entries[0], {model.name: model for model in subject.models}
    if entry is not member and not entry.is_ensemble:
        raise RepotoolError(
            f"{entry.name!r} calls {member.name!r} from its code, so the data can't be followed to that model.",
            f"Give --model {member.name}, with data of its own inputs.",
        )
    specs, size = [tensor_spec(entry.config, each) for each in entry.config.input], entry.config.max_batch_size
    shapes = {name: each.largest for name, each in inputs.shapes.items()}
    for path in inputs.paths:
        if entry is member:
            preprocess = partial(examples_for, member.folder)
            yield from read_examples(path, specs, batched=size > 0, shapes=shapes, preprocess=preprocess)
        else:
            yield from examples_through(entry.name, member.name, models, target, path, shapes)
    if inputs.paths:
        return
    interface = ModelInterface(entry.name, "", specs, (), size > 0, size, stateful=False)
    requests = build_workload(interface, replace(inputs, rows=1), table_sizes(entry, subject.models)).sequences[0]
    requests = requests[:_TIMED_REQUESTS]
    if entry is not member:
        with running_steps(models, target) as steps:
            requests = [each for request in requests for each in steps.follow(entry.name, member.name, request)]
    yield from (Example.of(each, member.config.max_batch_size > 0) for each in requests)


def _requests(examples: list[Example], rows: int, batched: bool) -> list[Tensors]:
    """As the file groups the samples, unless --batch-size does."""
    if not batched:
        return [row for example in examples for row in example.rows]
    groups = [[{name: array[None] for name, array in row.items()} for row in each.rows] for each in examples]
    if rows > 1:
        flat = itertools.cycle(itertools.chain(*groups))
        groups = [list(itertools.islice(flat, rows)) for _ in range(_TIMED_REQUESTS)]
    return list(map(joined, groups))

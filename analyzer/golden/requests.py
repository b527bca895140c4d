"""The requests to record: from the user's data, or made up so as to stir as much of a model as a few can."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from analyzer.golden.cases import Case, CaseStep
from analyzer.golden.prompts import greedy_cases, is_language_model
from analyzer.golden.seeded import Seeded
from perf.workload import ModelInterface, Tensors, shape_key
from repotool.data.samples import Preprocess, read_examples, read_sequences
from repotool.data.synthetic import SampleShapeRange, resolve_shapes, synthetic_samples, takes_image_files
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, TensorSpec
from repotool.tensors.wire import Array

DEFAULT_COUNT = 16
_SEQUENCE_STEPS = 4
_LENGTHS = (8, 24)
_LONG = 160
_LONG_TEXT_REPEATS = 8  # Past the 512 tokens at which most tokenizers truncate.
_ROWS = 3
_IMAGE_SIDE = 224
# Tokenizers differ in case, accents, digits, punctuation, scripts and spaces, where plain words would hide it.
_TEXTS = (
    "The film was a quiet, moving surprise.",
    "WORST service I've EVER had; don't go!!!",
    "Order #48213 ships on 2031-07-09 for $1,249.50.",
    "Crème brûlée in a naïve café, São Paulo",
    "What is the capital of Australia?",
    "東京は晴れです。 Завтра дождь.",
    "see https://example.com/a_b?x=1 or mail help@example.com",
    "not bad \N{THUMBS UP SIGN} but not   great\teither",
    "Uncharacteristically, the electroencephalogram was unremarkable.",
    "def add(a, b):\n    return a + b",
    "ok",
    "She said: \"it's fine\" (it wasn't), and left for New York before the rain, the traffic and the long night began.",
)


@dataclass(frozen=True)
class RequestOptions:
    path: Path | None = None
    shapes: Mapping[str, SampleShapeRange] = field(default_factory=dict)
    count: int | None = None
    seed: int | None = None


def cases_from_file(
    model: ModelInterface, choice: RequestOptions, preprocess: Preprocess | None = None
) -> Iterator[Case]:
    assert choice.path is not None
    if is_language_model(model):
        yield from greedy_cases(model, choice.path, choice.count)
        return
    shapes = {name: shape.largest for name, shape in choice.shapes.items()}
    if model.stateful:
        groups = read_sequences(choice.path, model.inputs, batched=model.batched, shapes=shapes)
    else:
        examples = read_examples(choice.path, model.inputs, batched=model.batched, shapes=shapes, preprocess=preprocess)
        groups = ([row] for example in examples for row in example.rows)
    for number, samples in enumerate(groups, 1):
        yield Case(f"{choice.path.stem} {number}", [CaseStep(_as_request(sample, model)) for sample in samples])


def synthetic_cases(
    model: ModelInterface,
    choice: RequestOptions,
    index_limits: Mapping[str, int],
    *,
    signed: bool,
    lengths: Sequence[int] = _LENGTHS,
    texts: Sequence[str] = _TEXTS,
) -> Iterator[Case]:
    """Endless. With `signed`, every other case has negative floats too, which wake units that the rest leave off."""
    if is_language_model(model):  # The exception: its generations are slow, so it gets only a few.
        yield from greedy_cases(model, None, choice.count)
        return
    seed = choice.seed or 0
    sources = [
        synthetic_samples(model.inputs, _shapes(model, choice.shapes, length), index_limits, 100 * seed + length)
        for length in lengths
    ]
    next_texts, seeds = itertools.cycle(texts), itertools.count(seed * 1_000_000 + 1)
    images = {spec.name for spec in model.inputs if takes_image_files(spec)}
    for number in itertools.count():
        low, high = (-2.0, 2.0) if signed and number % 2 else (0.0, 1.0)
        steps = []
        for sample in itertools.islice(sources[number // 2 % 2], _SEQUENCE_STEPS if model.stateful else 1):
            inputs, seeded = dict(_as_request(sample, model)), {}
            for name, array in inputs.items():
                datatype = DataType.from_dtype(array.dtype)
                if datatype is DataType.BYTES and name not in images:
                    strings = [_text(next(next_texts), number) for _ in range(array.size)]
                    inputs[name] = np.array(strings, object).reshape(array.shape)
                elif "mask" not in name.lower() and (datatype.is_float or _is_pixels(array)):
                    seeded[name] = Seeded(array.shape, next(seeds), *((low, high) if datatype.is_float else (0, 256)))
                    inputs[name] = seeded[name].values(datatype)
            steps.append(CaseStep(inputs, seeded=seeded))
        yield Case(f"synthetic {number + 1}", steps)


def extreme_cases(model: ModelInterface, choice: RequestOptions, index_limits: Mapping[str, int]) -> Iterator[Case]:
    """Far longer and shorter inputs than the usual synthetic ones. The model may well refuse them."""
    if is_language_model(model):
        return
    usual = next(synthetic_cases(model, choice, index_limits, signed=False))
    for name, length, text in (("long", _LONG, " ".join(_TEXTS * _LONG_TEXT_REPEATS)), ("short", 1, "a")):
        case = next(synthetic_cases(model, choice, index_limits, signed=False, lengths=(length, length), texts=[text]))
        inputs = case.steps[0].inputs
        if any(a.dtype == object for a in inputs.values()) or shape_key(inputs) != shape_key(usual.steps[0].inputs):
            yield replace(case, name=f"synthetic {name}", in_load=False)


def case_of_many_rows(model: ModelInterface, cases: Sequence[Case]) -> Iterator[Case]:
    """For a model whose config has no batch axis, while its inputs' first axis may be one.

    Only the model knows whether those rows are independent, so its answer to several is recorded.
    """
    if model.batched or model.stateful or model.decoupled or is_language_model(model):
        return
    first = cases[0].steps[0]
    specs = [spec for spec in model.inputs if spec.name in first.inputs]
    if not all(spec.shape[:1] == (VARIABLE,) and len(first.inputs[spec.name]) == 1 for spec in specs):
        return
    steps = [case.steps[0] for case in cases if shape_key(case.steps[0].inputs) == shape_key(first.inputs)]
    steps = list(itertools.islice(itertools.cycle(steps), _ROWS))
    inputs = {name: np.concatenate([step.inputs[name] for step in steps]) for name in first.inputs}
    seeded = {name: replace(each, shape=inputs[name].shape) for name, each in first.seeded.items()}
    inputs |= {name: each.values(DataType.from_dtype(inputs[name].dtype)) for name, each in seeded.items()}
    yield Case(f"{_ROWS} rows", [CaseStep(inputs, seeded=seeded)], in_load=False)


def _is_pixels(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim > 2


def _text(text: str, number: int) -> bytes:
    return (text if number < len(_TEXTS) else f"{text} ({number + 1})").encode()


def _shapes(model: ModelInterface, given: Mapping[str, SampleShapeRange], length: int) -> dict[str, SampleShapeRange]:
    """A size is needed for each variable axis, and here, unlike in a benchmark, any will do."""
    patterns = {spec.name: spec.shape[model.batched :] for spec in model.inputs}
    covered = {patterns[name] for name in given if name in patterns}
    guessed = {
        spec.name: SampleShapeRange(shape, shape)
        for spec in model.inputs
        if not spec.optional and patterns[spec.name] not in covered
        for shape in [_guess(spec, patterns[spec.name], length, model.batched)]
    }
    return resolve_shapes(model.inputs, model.batched, {**guessed, **given})


def _guess(spec: TensorSpec, pattern: Sequence[int], length: int, batched: bool) -> tuple[int, ...]:
    if spec.datatype is DataType.BYTES:
        return tuple(map(abs, pattern))
    own_batch_axis = [1] if not batched and len(pattern) > 1 and pattern[0] == VARIABLE else []
    rest = pattern[len(own_batch_axis) :]
    guesses = [3, _IMAGE_SIDE, _IMAGE_SIDE] if len(rest) == 3 else [length] * len(rest)
    if len(rest) == 3 and rest[-1] in (1, 3, 4):  # The channels come last.
        guesses[0] = _IMAGE_SIDE
    return (*own_batch_axis, *(guess if size == VARIABLE else size for size, guess in zip(rest, guesses, strict=True)))


def _as_request(sample: Tensors, model: ModelInterface) -> Tensors:
    return {name: array[np.newaxis] for name, array in sample.items()} if model.batched else sample

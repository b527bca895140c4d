"""Reading a file of samples, each checked against a model's inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from repotool.data import image_samples as images
from repotool.data.fitting import Example, Expectation, Record, Sample
from repotool.data.folder_samples import read_folder
from repotool.data.input_file import InputFile
from repotool.data.json_samples import read_json
from repotool.data.numpy_samples import read_npy, read_npz
from repotool.data.table_samples import read_lines, read_table
from repotool.errors import RepotoolError
from repotool.tensors.spec import Shape, TensorSpec

_READERS: dict[str, Callable[[InputFile, Expectation], Iterator[Record]]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_lines,
    **dict.fromkeys(images.ENDINGS, images.read_images),
}
# Reads a file of a pipeline's inputs as those of a model inside it. None where there is no such pipeline.
Preprocess = Callable[[Path], Iterator[Example] | None]


def read_examples(
    path: Path,
    specs: Sequence[TensorSpec],
    *,
    batched: bool,
    shapes: Mapping[str, Shape] | None = None,
    strict: bool = False,
    preprocess: Preprocess | None = None,
) -> Iterator[Example]:
    """Yield the samples of a file as it groups them, with their labels.

    `specs` include the batch axis where `batched`. `shapes` (from `--shape`) says how to fold a flat list whose input
    has several variable axes. `strict` refuses NaN, and integer arrays for float inputs or the reverse.
    `preprocess` is asked where the file does not hold this model's inputs.
    """
    expectation = Expectation.of(specs, batched=batched, shapes=shapes or {}, strict=strict)
    examples = map(expectation.example, _read_records(path, expectation))
    return _or_preprocessed(examples, path, preprocess) if preprocess else examples


def _or_preprocessed(examples: Iterator[Example], path: Path, preprocess: Preprocess) -> Iterator[Example]:
    try:
        first = next(examples)
    except RepotoolError as own:
        if (preprocessed := preprocess(path)) is None:
            raise
        try:
            first, examples = next(preprocessed), preprocessed
        except RepotoolError as error:
            both = error.cause if error.cause == own.cause else f"{own.cause}\nFor its pipeline, {error.cause}"
            raise RepotoolError(both, error.help) from error
    yield first
    yield from examples


def read_sequences(
    path: Path, specs: Sequence[TensorSpec], *, batched: bool, shapes: Mapping[str, Shape] | None = None
) -> Iterator[list[Sample]]:
    """Yield the steps of each sequence. As in perf_analyzer, a file that nests no lists is a single sequence."""
    expectation = Expectation.of(specs, batched=batched, shapes=shapes or {}, strict=False)
    for _, records in groupby(_read_records(path, expectation), key=lambda record: record.sequence):
        yield [expectation.conform(record) for record in records]


def _read_records(path: Path, expectation: Expectation) -> Iterator[Record]:
    file = InputFile(path)
    if path.is_dir():
        is_by_input = any(expectation.find_input(entry.name) for entry in path.iterdir() if entry.is_file())
        has_images = not is_by_input and any(
            each.suffix.lower() in images.ENDINGS for each in images.visible_files(path)
        )
        return file.counting((images.read_images if has_images else read_folder)(file, expectation), "sample")
    file.check(_READERS)
    return file.counting(_READERS[file.ending](file, expectation), "sample")

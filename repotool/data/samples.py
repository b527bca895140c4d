"""Reading a file of samples, each checked against a model's inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from repotool.data.fitting import Expectation, Record, Sample
from repotool.data.folder_samples import read_folder
from repotool.data.input_file import InputFile
from repotool.data.json_samples import read_json
from repotool.data.numpy_samples import read_npy, read_npz
from repotool.data.table_samples import read_lines, read_table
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
}


def read_samples(
    path: Path,
    specs: Sequence[TensorSpec],
    *,
    batched: bool,
    shapes: Mapping[str, Shape] | None = None,
    strict: bool = False,
) -> Iterator[Sample]:
    """Yield each sample of a file: an array for every input, of its type, without the batch axis.

    `specs` include the batch axis where `batched`. `shapes` (from `--shape`) says how to fold a flat list whose input
    has several variable axes. `strict` refuses NaN, and integer arrays for float inputs or the reverse.
    """
    expectation = Expectation.of(specs, batched=batched, shapes=shapes or {}, strict=strict)
    return (expectation.conform(record) for record in _read_records(path, expectation))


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
        return file.counting(read_folder(file, expectation), "sample")
    file.check(_READERS)
    return file.counting(_READERS[file.ending](file, expectation), "sample")

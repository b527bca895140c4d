"""Reading a file of samples, each checked against a model's inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from repotool.data.json_files import read_json
from repotool.data.numpy_files import read_npy, read_npz
from repotool.data.records import Expectation, Record, Sample
from repotool.data.tables import read_csv, read_lines
from repotool.errors import RepotoolError
from repotool.tensors.spec import Shape, TensorSpec

_READERS: dict[str, Callable[[Path, Expectation], Iterator[Record]]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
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
    formats = f"Give a file that ends in one of {', '.join(_READERS)}; docs/input-data.md describes them."
    if not path.exists():
        raise RepotoolError(f"{path} does not exist.", formats)
    reader = _READERS.get(path.suffix.lower())
    if reader is None or path.is_dir():
        raise RepotoolError(f"{path} is not a kind of input data that can be read.", formats)
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise RepotoolError(f"{path} is a Git LFS pointer, not the data.", "Run `git lfs pull`.")
    is_empty = True
    for record in reader(path, expectation):
        is_empty = False
        yield record
    if is_empty:
        raise RepotoolError(f"{path} holds no samples.", "Give a file with at least one.")

"""`.npz` and `.npy` files, read a row at a time, and never unpickled."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from repotool.data.fitting import Expectation, Record
from repotool.data.input_file import InputFile
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec, format_shape
from repotool.tensors.wire import Array
from repotool.units import counted

_SAVE_BY_NAME = "Save one array for each input, by name: `np.savez(path, input_ids=ids, ...)`."


def read_npz(file: InputFile, expectation: Expectation) -> Iterator[Record]:
    path = file.path
    with _naming_damage(path), zipfile.ZipFile(path) as archive, ExitStack() as stack:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if list(members) == ["arr_0"]:
            names = {expectation.require_sole_input(str(path), _SAVE_BY_NAME).name: "arr_0"}
        else:
            names = expectation.under_titles(members).match_names(members, str(path))
        streams = {name: stack.enter_context(archive.open(members[key])) for name, key in names.items()}
        title = expectation.label_among(members)
        labels = _labels(stack.enter_context(archive.open(members[title]))) if title else []
        for record, label in zip(_read_records(file, streams, expectation), chain(labels, repeat(None)), strict=False):
            yield replace(record, label=label)


def _labels(stream: IO[bytes]) -> list[Any]:
    """None of them where they are pickled, since no input needs them."""
    try:
        array = npy.read_array(stream, allow_pickle=False)
    except ValueError:
        return []
    return list(array.tolist()) if array.shape[1:] in ((), (1,)) and array.ndim else []


def read_npy(file: InputFile, expectation: Expectation) -> Iterator[Record]:
    spec = expectation.require_sole_input(str(file.path), _SAVE_BY_NAME)
    with _naming_damage(file.path), file.path.open("rb") as stream:
        yield from _read_records(file, {spec.name: stream}, expectation)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise RepotoolError(
            f"{path} is cut short, damaged, or not a {path.suffix} file ({error}).",
            "Save it again, with `np.savez` for .npz or `np.save` for .npy.",
        ) from error


def _read_records(file: InputFile, streams: dict[str, IO[bytes]], expectation: Expectation) -> Iterator[Record]:
    path = file.path
    arrays = {
        name: _StoredArray(path, stream, expectation.specs[name], expectation.batched)
        for name, stream in streams.items()
    }
    counts = {array.count for array in arrays.values()}
    if len(counts) > 1:
        found = ", ".join(f"{name!r} has shape {format_shape(array.shape)}" for name, array in arrays.items())
        raise RepotoolError(
            f"{path}: the arrays hold different numbers of samples: {found}.",
            "Give every array the same samples, along its first axis.",
        )
    if spare := max((array.spare_rows for array in arrays.values()), default=0):
        file.notes.append(f"left out {counted(spare, 'row')} at the end, too few for the model's fixed batch")
    for index, values in enumerate(zip(*(array.samples() for array in arrays.values()), strict=True)):
        yield Record(f"{path}, sample {index}", dict(zip(arrays, values, strict=True)))


class _StoredArray:
    """An array whose header has been read, and whose data is still in its stream."""

    def __init__(self, path: Path, stream: IO[bytes], spec: TensorSpec, batched: bool) -> None:
        self._stream = stream
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._is_column_major, self._dtype = read_header(stream)
        if self._dtype.hasobject:
            raise RepotoolError(
                f"{path}: the array for {spec.name!r} holds Python objects, which are never loaded: that can run code.",
                "Save strings with `dtype=str`. Pad samples of different lengths, or write them as JSON Lines.",
            )
        if not self.shape:
            raise RepotoolError(
                f"{path}: the array for {spec.name!r} is a single value.", "Repeat it for every sample, along an axis."
            )
        if self._dtype == np.dtype("V2") and spec.datatype is DataType.BF16:
            self._dtype = spec.datatype.dtype  # numpy saves bfloat16 as two raw bytes.
        self._sample_shape = self.shape[1:]
        self._rows = 1
        # A model exported with a fixed batch takes that many rows at a time.
        if not batched and len(self.shape) == len(spec.shape) and 1 < spec.shape[0] <= self.shape[0]:
            self._rows = spec.shape[0]
            self._sample_shape = (self._rows, *self._sample_shape)
        self.count, self.spare_rows = divmod(self.shape[0], self._rows)

    def samples(self) -> Iterator[Array]:
        if self._is_column_major:
            yield from self._column_major_samples()
            return
        size = math.prod(self._sample_shape) * self._dtype.itemsize
        for _ in range(self.count):
            data = self._stream.read(size)
            if len(data) < size:
                raise EOFError("the data ends early")
            yield np.frombuffer(data, self._dtype).reshape(self._sample_shape)

    def _column_major_samples(self) -> Iterator[Array]:
        """What pandas often hands to numpy. Its rows are scattered, so it is mapped from a scratch file."""
        with tempfile.TemporaryFile() as scratch:
            shutil.copyfileobj(self._stream, scratch)
            scratch.flush()
            whole = np.memmap(scratch, self._dtype, "r", shape=self.shape, order="F")
            for start in range(0, self.count * self._rows, self._rows):
                yield np.array(whole[start : start + self._rows], order="C").reshape(self._sample_shape)

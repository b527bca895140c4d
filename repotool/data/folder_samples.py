"""One sample from perf_analyzer's folder, which has a file for each input: raw bytes, or a string on each line."""

from collections.abc import Iterator

import numpy as np

from repotool.data.fitting import Expectation, Record
from repotool.data.input_file import InputFile
from repotool.errors import RepotoolError
from repotool.tensors.wire import decode_tensor


def read_folder(folder: InputFile, expectation: Expectation) -> Iterator[Record]:
    values, names = {}, sorted(path.name for path in folder.path.iterdir() if path.is_file())
    for name, file in expectation.match_names(names, str(folder.path)).items():
        spec, data = expectation.specs[name], (folder.path / file).read_bytes()
        if not (size := spec.datatype.element_size):
            flat = np.array(data.splitlines(), dtype=object)
        elif len(data) % size:
            raise RepotoolError(
                f"{folder.path / file} has {len(data):,} bytes, which are no whole number of {spec.datatype} values.",
                "Write the tensor's raw bytes, as numpy's `tofile` does.",
            )
        else:
            flat = decode_tensor(data, spec.datatype, [len(data) // size])
        values[name] = expectation.fold(flat, spec)
    yield Record(str(folder.path), values)

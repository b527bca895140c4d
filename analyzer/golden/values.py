"""A tensor in a golden file: written out if small, a seed if synthetic, and otherwise an entry in the archive."""

import hashlib
import math
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from analyzer.golden.seeded import Seeded
from repotool.data.fitting import cast
from repotool.errors import RepotoolError
from repotool.settings import check_keys
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, TensorSpec, shape_fits
from repotool.tensors.wire import Array, decode_tensor, encode_tensor

MAX_BYTES = 64 << 20
_MOST_INLINE_ELEMENTS = 512
_MOST_INLINE_BYTES = 8 << 10
_KEYS = {"shape": list[int], "datatype": str, "seed": int, "range": list[float], "stored": str}
# JSON has no words for these.
_NON_FINITE = {"nan": math.nan, "infinity": math.inf, "-infinity": -math.inf, "inf": math.inf, "-inf": -math.inf}


def to_json(array: Array, spec: TensorSpec, archive: dict[str, bytes]) -> Any:
    """Large tensors are added to `archive`, under a digest, so that a diff of the JSON shows which have changed."""
    data, datatype = encode_tensor(array), DataType.from_dtype(array.dtype)
    described: dict[str, Any] = {"shape": list(array.shape)}
    if datatype is not spec.datatype:  # A Python model may answer with another type than its config's.
        described["datatype"] = datatype.value
    if array.size <= _MOST_INLINE_ELEMENTS and len(data) <= _MOST_INLINE_BYTES:
        with suppress(UnicodeDecodeError):
            flat = [_element(item, datatype) for item in array.flat]
            if len(described) == 1 and array.size and shape_fits(array.shape, spec.shape):
                return np.array(flat, object).reshape(array.shape).tolist()
            return {**described, "data": flat}
    archive[_digest(data)] = data
    return {**described, "stored": _digest(data)}


def seeded_to_json(seeded: Seeded) -> dict[str, Any]:
    return {"shape": list(seeded.shape), "seed": seeded.seed, "range": [seeded.low, seeded.high]}


def from_json(value: Any, spec: TensorSpec, archive: Path, where: str) -> tuple[Array, Seeded | None]:
    """Plain values may leave out axes of size one, such as the batch axis."""
    if not isinstance(value, dict):
        return _fit(_cast(value, spec.datatype, where), spec.shape), None
    shape, datatype = _describe(value, spec, where)
    if "seed" in value:
        bounds = value.get("range", [0.0, 1.0])
        if len(bounds) != 2 or datatype is DataType.BYTES:
            raise RepotoolError(f"{where} can't be made from a seed.", 'A seed gives numbers, in "range": [LOW, HIGH].')
        seeded = Seeded(shape, value["seed"], *bounds)
        return seeded.values(datatype), seeded
    try:
        if "stored" in value:
            return decode_tensor(_stored(archive, value["stored"], where), datatype, shape), None
        return _cast(value["data"], datatype, where).reshape(shape), None
    except ValueError:
        raise RepotoolError(f"{where} does not hold {math.prod(shape)} values, as its shape says.") from None


def write_archive(path: Path, archive: Mapping[str, bytes]) -> None:
    """An .npz of raw bytes, without dates, so that equal tensors give an equal file."""
    with zipfile.ZipFile(path, "w") as zipped:
        for key, data in sorted(archive.items()):
            entry = zipfile.ZipInfo(f"{key}.npy")
            entry.compress_type = zipfile.ZIP_DEFLATED
            with zipped.open(entry, "w") as file:
                np.lib.format.write_array(file, np.frombuffer(data, np.uint8))


def read_own_archive(path: Path) -> dict[str, bytes] | None:
    """What `write_archive` wrote; None for any other file."""
    try:
        with zipfile.ZipFile(path) as zipped:
            keys = [name.removesuffix(".npy") for name in zipped.namelist()]
        return {key: _stored(path, key, "") for key in keys} or None
    except (RepotoolError, zipfile.BadZipFile):
        return None


def _describe(value: dict[str, Any], spec: TensorSpec, where: str) -> tuple[Shape, DataType]:
    check_keys({key: item for key, item in value.items() if key != "data"}, {**_KEYS, "data": str}, where)
    if "shape" not in value or len(value.keys() & {"data", "seed", "stored"}) != 1:
        raise RepotoolError(f"{where} is not a tensor.", 'Write a list, or {"shape": [2, 1], "data": [5, 6]}.')
    shape, name = tuple(value["shape"]), value.get("datatype", spec.datatype).upper()
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_BYTES:
        raise RepotoolError(
            f"{where} has the shape {list(shape)}.", f"Give real sizes, for at most {MAX_BYTES:,} values."
        )
    if name not in DataType.__members__:
        raise RepotoolError(f"{where} has the type {name!r}.", f"Choose from: {', '.join(DataType)}.")
    return shape, DataType(name)


def _stored(archive: Path, key: str, where: str) -> bytes:
    help = "Commit it with the JSON file (with Git LFS, run `git lfs pull`), or record again."
    try:
        with zipfile.ZipFile(archive) as zipped:
            if zipped.getinfo(f"{key}.npy").file_size > 2 * MAX_BYTES:
                raise ValueError("the entry is too large")
            with zipped.open(f"{key}.npy") as file:
                data = bytes(np.lib.format.read_array(file, allow_pickle=False).tobytes())
    except FileNotFoundError:
        raise RepotoolError(f"{where} is stored in {archive}, which is missing.", help) from None
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise RepotoolError(f"{where} can't be read from {archive}: {error}.", help) from error
    if _digest(data) != key:
        raise RepotoolError(f"{where} has been changed in {archive}.", help)
    return data


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _element(item: Any, datatype: DataType) -> Any:
    if datatype is DataType.BYTES:
        return item.decode()
    if not datatype.is_float:
        return item.item()
    if not math.isfinite(item):
        return "NaN" if math.isnan(item) else "Infinity" if item > 0 else "-Infinity"
    return float(str(item))  # The fewest digits that give the same value in its own type.


def _cast(value: Any, datatype: DataType, where: str) -> Array:
    if datatype is DataType.UINT64 and all(type(item) is int for item in np.array(value, object).flat):
        with suppress(OverflowError):  # Left to itself, numpy reads a mix of small and huge integers as floats.
            return np.array(value, np.uint64)
    return cast(_with_non_finite(value) if datatype.is_float else value, datatype, where)


def _with_non_finite(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_non_finite(item) for item in value]
    return _NON_FINITE.get(value.lower(), value) if isinstance(value, str) else value


def _fit(array: Array, pattern: Shape) -> Array:
    missing = (1,) * (len(pattern) - array.ndim)
    shapes = [missing + array.shape, array.shape + missing]
    if array.ndim == 1 and pattern.count(VARIABLE) <= 1:
        fixed = math.prod(size for size in pattern if size != VARIABLE)
        shapes.append(tuple(array.size // fixed if size == VARIABLE else size for size in pattern))
    fitting = (shape for shape in shapes if shape_fits(shape, pattern) and math.prod(shape) == array.size)
    return array.reshape(next(fitting, shapes[0]))

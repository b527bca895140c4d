"""From what a file holds to a sample: matching names, casting without loss, and fitting shapes."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from repotool.data.text_columns import PAIR, TEXT, folded, label_title, text_aliases
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE, Shape, TensorSpec, format_shape, shape_fits
from repotool.tensors.wire import Array

Sample = dict[str, Array]


@dataclass(frozen=True)
class Record:
    """One sample as its file holds it. The values are arrays where the file has types and shapes, else lists."""

    place: str  # "data.csv, line 7"
    values: Mapping[str, Any]  # By the model's names.
    sequence: int = 0
    label: Any = None  # The right answer, or a list of them for the rows.


@dataclass(frozen=True)
class Example:
    """The samples of one request: most often one, but also a query with each of its passages."""

    rows: Sequence[Sample]
    labels: Sequence[str | None]
    query: bytes | None = None  # The first text of a pair, where the rows no longer show it.

    @classmethod
    def of(cls, request: Mapping[str, Array], batched: bool) -> "Example":
        count = len(next(iter(request.values()))) if batched else 1
        rows = [{name: array[row] if batched else array for name, array in request.items()} for row in range(count)]
        return cls(rows, [None] * count)

    def parts(self, most_rows: int) -> Iterator["Example"]:
        for start in range(0, len(self.rows), most_rows):
            yield replace(
                self, rows=self.rows[start : start + most_rows], labels=self.labels[start : start + most_rows]
            )


@dataclass(frozen=True)
class Expectation:
    """What each sample must hold. `specs` have no batch axis."""

    specs: dict[str, TensorSpec]
    batched: bool
    shapes: Mapping[str, Shape]
    strict: bool
    aliases: Mapping[str, str] = field(default_factory=dict)  # The inputs that a file's own titles stand for.

    @classmethod
    def of(
        cls, specs: Sequence[TensorSpec], *, batched: bool, shapes: Mapping[str, Shape], strict: bool
    ) -> "Expectation":
        by_name = {spec.name: replace(spec, shape=spec.shape[1:]) if batched else spec for spec in specs}
        return cls(by_name, batched, shapes, strict)

    @property
    def sole_input(self) -> TensorSpec | None:
        """The input that data without a name must be for, if there is just one."""
        required = [spec for spec in self.specs.values() if not spec.optional] or list(self.specs.values())
        return required[0] if len(required) == 1 else None

    @property
    def text_inputs(self) -> list[str]:
        """`text`, and perhaps `text_pair`, if the model takes those and nothing else."""
        names = [name for name in (TEXT, PAIR) if name in self.specs and self.specs[name].datatype is DataType.BYTES]
        return names if TEXT in names and len(names) == len(self.specs) else []

    @property
    def needs_pairs(self) -> bool:
        return PAIR in self.text_inputs and not self.specs[PAIR].optional

    def under_titles(self, titles: Iterable[str]) -> "Expectation":
        """With `query` and `passage`, say, taken for `text` and `text_pair`."""
        return (
            replace(self, aliases=text_aliases(titles, PAIR in self.text_inputs, self.needs_pairs))
            if self.text_inputs
            else self
        )

    def alias_notes(self, noun: str) -> list[str]:
        return [f"{noun} {title!r} is {name}" for title, name in self.aliases.items() if title != name]

    def label_among(self, titles: Iterable[str]) -> str | None:
        return label_title(title for title in titles if not self.find_input(title))

    def require_sole_input(self, place: str, help: str) -> TensorSpec:
        if self.sole_input is None:
            raise RepotoolError(f"{place}: the data names no input, and the model has {_listed(self.specs)}.", help)
        return self.sole_input

    def find_input(self, name: str) -> str | None:
        """The model's spelling of a name, whatever its letter case and the spaces around it."""
        if folded(name) in self.aliases:
            return self.aliases[folded(name)]
        if name in self.specs:
            return name
        matches = [known for known in self.specs if folded(known) == folded(name)]
        return matches[0] if len(matches) == 1 else None

    def match_names(self, names: Iterable[str], place: str) -> dict[str, str]:
        """The file's name for each input. Others, such as labels, are passed over unless they look like a typo."""
        names = list(names)
        matched: dict[str, str] = {}
        for name in names:
            known = self.find_input(name)
            if known in matched:
                raise RepotoolError(f"{place}: {matched[known]!r} and {name!r} both name input {known!r}.", "Keep one.")
            if known is not None:
                matched[known] = name
        spare = [name for name in names if name not in matched.values()]
        for spec in (spec for spec in self.specs.values() if spec.name not in matched):
            near = difflib.get_close_matches(spec.name, spare, n=1, cutoff=0.8 if spec.optional else 0.5)
            if near or not spec.optional:
                help = f"Rename {near[0]!r} to {spec.name!r}." if near else "Name the data as the model does."
                raise RepotoolError(
                    f"{place}: there is no data for input {spec.name!r}; found {_listed(names) or 'nothing'}.",
                    f"{help} The model's inputs are {_listed(self.specs)}.",
                )
        return matched

    def example(self, record: Record) -> Example:
        """Several texts, for an input that takes one in each row, make as many rows. A lone text is repeated."""
        lists = {
            name: value
            for name, value in record.values.items()
            if self.batched and _takes_one_text(self.specs[name]) and isinstance(value, list) and len(value) > 1
        }
        count = max(map(len, lists.values()), default=1)
        if any(len(value) != count for value in lists.values()):
            lengths = " and ".join(f"{len(value)} for {name!r}" for name, value in lists.items())
            raise RepotoolError(f"{record.place}: there are {lengths}.", "Give as many texts for each, or just one.")
        rows = ({**record.values, **{name: value[n] for name, value in lists.items()}} for n in range(count))
        given = record.label if isinstance(record.label, list) else [record.label]
        labels = [None if each in (None, "") else str(each).strip() for each in given]
        return Example(
            [self.conform(replace(record, values=row)) for row in rows],
            labels if len(labels) == count else [None] * count,
        )

    def conform(self, record: Record) -> Sample:
        sample = {}
        for name, value in record.values.items():
            spec, subject = self.specs[name], f"{record.place}: input {name!r}"
            is_typed = isinstance(value, np.ndarray)
            if self.strict and is_typed:
                _check_kind(value, spec.datatype, subject)
            array = cast(value, spec.datatype, subject)
            if self.strict and spec.datatype.is_float:
                _check_numbers(array, subject)
            sample[name] = self._fit(array, spec, subject, may_fold=not is_typed)
        return sample

    def fold(self, flat: Array, spec: TensorSpec) -> Array:
        """Give a flat list its input's shape, where that is beyond doubt."""
        for pattern in (self.shapes.get(spec.name), spec.shape):
            if pattern is not None and pattern.count(VARIABLE) <= 1:
                fixed = math.prod(size for size in pattern if size != VARIABLE)
                if flat.size == fixed or (VARIABLE in pattern and fixed and flat.size % fixed == 0):
                    return flat.reshape(pattern)
        return flat

    def _fit(self, array: Array, spec: TensorSpec, subject: str, *, may_fold: bool) -> Array:
        if may_fold and array.ndim == 1:
            array = self.fold(array, spec)
        candidates = [array]
        if array.shape[:1] == (1,):
            candidates.append(array.reshape(array.shape[1:]))  # Saved as a batch of one.
        if not self.batched or array.ndim == 0:
            candidates.append(array[np.newaxis])
        for candidate in candidates:
            if shape_fits(candidate.shape, spec.shape):
                return candidate
        help = "Give each sample that shape (-1 is any size); an array holds its samples along the first axis."
        if may_fold and array.ndim == 1 and spec.shape.count(VARIABLE) > 1:
            help = 'Nest the lists, or write {"content": [...], "shape": [...]}.'
        elif array.ndim == 3 and shape_fits((array.shape[2], *array.shape[:2]), spec.shape[-3:]):
            help = "The channels come last, and must come first: save `images.transpose(0, 3, 1, 2)`."
        raise RepotoolError(
            f"{subject} has shape {format_shape(array.shape)}, but the model takes {format_shape(spec.shape)} "
            "for one sample.",
            help,
        )


def cast(value: Any, datatype: DataType, subject: str) -> Array:
    """`value` as an array of `datatype`. Floats may be rounded; nothing else may change."""
    if datatype is DataType.BYTES:
        return _cast_to_strings(value, subject)
    try:
        array = np.asarray(value)
    except ValueError:
        raise RepotoolError(f"{subject} holds lists of unequal lengths.", "Pad them to one length.") from None
    if array.dtype == datatype.dtype:
        return array
    if array.dtype.kind not in "biuf":
        strays = (item for item in np.asarray(value, dtype=object).flat if not isinstance(item, int | float))
        raise RepotoolError(
            f"{subject} holds {next(strays, array.dtype)!r:.60}, but its type is {datatype}.",
            "Give numbers; text must be tokenized first.",
        )
    with np.errstate(all="ignore"):
        converted = array.astype(datatype.dtype)
        changed = np.isfinite(array) & ~np.isfinite(converted) if datatype.is_float else converted != array
    if changed.any():
        raise RepotoolError(
            f"{subject} holds {array[changed].flat[0]}, which its type, {datatype}, can't hold.",
            "Check that the data is meant for this input.",
        )
    return converted


def _cast_to_strings(value: Any, subject: str) -> Array:
    array = np.array(value, dtype=object)
    for index, item in np.ndenumerate(array):
        if not isinstance(item, str | bytes):
            raise RepotoolError(f"{subject} holds {item!r:.60}, but its type is BYTES.", "Give strings, in quotes.")
        array[index] = item.encode(errors="replace") if isinstance(item, str) else item
    return array


def _check_kind(array: Array, datatype: DataType, subject: str) -> None:
    """Raw pixels for an input that takes normalized ones, say, would run, and mislead."""
    if (datatype.is_float and array.dtype.kind in "biu") or (datatype.is_integer and array.dtype.kind == "f"):
        raise RepotoolError(
            f"{subject} has type {array.dtype}, but the model takes {datatype.dtype} ({datatype}).",
            f"Preprocess the data as you do in production, and save it with `.astype(np.{datatype.dtype})`.",
        )


def _check_numbers(array: Array, subject: str) -> None:
    # Minus infinity passes, since additive attention masks hold it.
    for label, found in (("NaN", np.isnan(array)), ("infinity", array == np.inf)):
        if found.any():
            where = format_shape(np.argwhere(found)[0])
            raise RepotoolError(f"{subject} holds {label}, at {where}.", "Remove or fix that sample.")


def _takes_one_text(spec: TensorSpec) -> bool:
    return spec.datatype is DataType.BYTES and spec.shape == (1,)


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:12]) + (f" and {len(shown) - 12} more" if len(shown) > 12 else "")

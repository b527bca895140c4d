"""Reading MODEL/golden.json, which may have been written by hand."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from analyzer.checks.selection import GOLDEN_FILE
from analyzer.golden.cases import Case, CaseStep, Goldens
from analyzer.golden.rules import OutputRule, check_rules, read_rule
from analyzer.golden.seeded import Seeded
from analyzer.golden.values import MAX_BYTES, from_json
from perf.clients.base import Json
from perf.workload import ModelInterface
from repotool.errors import RepotoolError
from repotool.files import open_text
from repotool.repository import Model
from repotool.settings import check_format_version, check_keys
from repotool.spelling import did_you_mean, is_typo
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec, format_shape, shape_fits
from repotool.tensors.wire import Array
from repotool.units import format_size

FORMAT_VERSION = 1
_OBJECT: Any = dict  # Whose keys are checked in their turn.
_FILE_KEYS = {
    "format_version": int,
    "recorded_on": str,
    "versions": list[int],
    "contract": dict,
    "labels": dict[str, list[str]],
    "compare": dict[str, _OBJECT],
    "compare_variants": dict[str, _OBJECT],
    "cases": list[_OBJECT],
}
_CONTRACT_KEYS = {
    "inputs": list[_OBJECT],
    "outputs": list[_OBJECT],
    "max_batch_size": int,
    "sequences": bool,
    "streams": bool,
}
_TENSOR_KEYS = {"name": str, "datatype": str, "shape": list[int], "optional": bool}
_CASE_KEYS = {"name": str, "version": int, "in_load": bool, "steps": list[_OBJECT]}
_STEP_KEYS = {"inputs": dict, "parameters": dict, "outputs": dict, "responses": list[_OBJECT]}


def golden_path(model: Model) -> Path:
    """A file, since Triton takes folders for models and versions. It is the repository's, so it travels with it."""
    return model.folder / GOLDEN_FILE


def archive_path(path: Path) -> Path:
    return path.with_suffix(".npz")


class GoldenFile:
    """Opened before a server starts, so that a mistake is reported at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._document = _read_document(path)
        self.contract = self._read_contract(self._document["contract"]) if "contract" in self._document else None
        self._rules, self._variant_rules = (self._read_rules(key) for key in ("compare", "compare_variants"))
        self._goldens = self._bind(self.contract) if self.contract else None

    def read(self, served: ModelInterface) -> Goldens:
        """A file with no contract takes the types of its tensors from the served model."""
        self._goldens = self._goldens or self._bind(served)
        return self._goldens

    def _bind(self, model: ModelInterface) -> Goldens:
        check_rules(self._rules, model.outputs, f"{self.path}: compare")
        check_rules(self._variant_rules, model.outputs, f"{self.path}: compare_variants")
        cases: dict[str, Case] = {}
        for number, entry in enumerate(self._document.get("cases", []), 1):
            case = self._read_case(entry, number, model)
            if cases.setdefault(case.name, case) is not case:
                raise RepotoolError(f"{self.path} has two cases named {case.name!r}.", "Rename one.")
        labels, recorded_on = self._document.get("labels", {}), self._document.get("recorded_on", "")
        versions = list(map(str, sorted(self._document.get("versions", []))))
        rules = self._rules, self._variant_rules
        return Goldens(list(cases.values()), self.contract, labels, *rules, recorded_on, versions)

    def _read_rules(self, key: str) -> dict[str, OutputRule]:
        entries = self._document.get(key, {}).items()
        return {name: read_rule(tests, f"{self.path}: {key} of {name!r}") for name, tests in entries}

    def _read_contract(self, entry: Json) -> ModelInterface:
        where = f"{self.path}: the contract"
        check_keys(entry, _CONTRACT_KEYS, where)
        inputs, outputs = ([_read_spec(each, where) for each in entry.get(side, [])] for side in ("inputs", "outputs"))
        limit, stateful, streams = entry.get("max_batch_size"), entry.get("sequences"), entry.get("streams")
        name = self.path.parent.name
        return ModelInterface(name, "", inputs, outputs, bool(limit), limit, bool(stateful), bool(streams))

    def _read_case(self, entry: Json, number: int, model: ModelInterface) -> Case:
        name = entry.get("name", f"case {number}")
        where = f"{self.path}: case {name!r}" if "name" in entry else f"{self.path}: {name}"
        check_keys(entry, {**_CASE_KEYS, **({} if "steps" in entry else _STEP_KEYS)}, where)
        version, in_load = str(entry.get("version", "")), entry.get("in_load", True)
        if "steps" not in entry:
            return Case(name, [self._read_step(entry, model, where)], version, in_load)
        if not entry["steps"] or not model.stateful:
            fault = "has steps, and the model takes no sequences" if entry["steps"] else "has no steps"
            raise RepotoolError(f"{where} {fault}.", 'Give a single request its "inputs" and "outputs" directly.')
        steps = []
        for position, step in enumerate(entry["steps"], 1):
            check_keys(step, _STEP_KEYS, f"{where}, step {position}")
            steps.append(self._read_step(step, model, f"{where}, step {position}"))
        return Case(name, steps, version, in_load)

    def _read_step(self, entry: Json, model: ModelInterface, where: str) -> CaseStep:
        inputs, seeded = self._read_tensors(entry.get("inputs", {}), model.inputs, f"{where}: input")
        for spec in model.inputs:
            if spec.name not in inputs and not spec.optional:
                raise RepotoolError(f"{where} has no input {spec.name!r}.", 'Add it under "inputs".')
            if spec.name in inputs and not shape_fits(inputs[spec.name].shape, spec.shape):
                shapes = format_shape(inputs[spec.name].shape), format_shape(spec.shape)
                raise RepotoolError(
                    f"{where}: input {spec.name!r} has shape {shapes[0]}, and the model takes {shapes[1]}."
                )
        for key, value in entry.get("parameters", {}).items():
            if not isinstance(value, int | float | str):
                raise RepotoolError(
                    f"{where} gives the parameter {key} = {value!r}.", "Write a number, text or boolean."
                )
        if "responses" in entry and ("outputs" in entry or not model.decoupled):
            fault = (
                'both "outputs" and "responses"' if model.decoupled else '"responses", and the model does not stream'
            )
            raise RepotoolError(f"{where} has {fault}.", 'A stream has "responses", and any other answer "outputs".')
        written = entry.get("responses", [entry["outputs"]] if entry.get("outputs") else None)
        responses = written and [self._read_tensors(each, model.outputs, f"{where}: output")[0] for each in written]
        return CaseStep(inputs, responses, entry.get("parameters", {}), seeded)

    def _read_tensors(
        self, entries: Mapping[str, Any], specs: Sequence[TensorSpec], where: str
    ) -> tuple[dict[str, Array], dict[str, Seeded]]:
        by_name, arrays, seeds = {spec.name: spec for spec in specs}, {}, {}
        for name, value in entries.items():
            if name not in by_name:
                raise RepotoolError(f"{where} {name!r} is not one of the model's.", did_you_mean(name, by_name))
            arrays[name], seeded = from_json(value, by_name[name], archive_path(self.path), f"{where} {name!r}")
            if seeded:
                seeds[name] = seeded
        return arrays, seeds


def find_golden_file(model: Model) -> GoldenFile | None:
    path = golden_path(model)
    if path.exists() or path.is_symlink():
        return GoldenFile(path)
    for folder in (model.folder, *(version.folder for version in model.versions)):
        if other := next(filter(_is_meant_as_goldens, folder.glob("*.[jJ][sS][oO][nN]*")), None):
            raise RepotoolError(f"{other} is not read, because of its name or place.", f"Move it to {path}.")
    return None


def _is_meant_as_goldens(path: Path) -> bool:
    stem, _, ending = path.name.lower().lstrip(".").partition(".")
    if not (is_typo(stem, "golden") and ending in ("json", "json.txt", "json.json") and path.is_file()):
        return False
    with path.open("rb") as file:  # It may be the user's input data instead.
        return path.name.lower() == GOLDEN_FILE or b'"cases"' in file.read(MAX_BYTES)


def _read_spec(entry: Json, where: str) -> TensorSpec:
    check_keys(entry, _TENSOR_KEYS, where)
    datatype = entry.get("datatype", "").upper()
    if "name" not in entry or "shape" not in entry or datatype not in DataType.__members__ or 0 in entry["shape"]:
        help = 'Write {"name": "x", "datatype": "FP32", "shape": [-1, 16]}, as in the model\'s metadata.'
        raise RepotoolError(f"{where} has the tensor {json.dumps(entry)}.", help)
    return TensorSpec(entry["name"], DataType(datatype), tuple(entry["shape"]), entry.get("optional", False))


def _read_document(path: Path) -> Json:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        entries: Json = {}
        for key, value in pairs:
            if key in entries:
                raise RepotoolError(f"{path} has the key {key!r} twice in one object.", "Keep one.")
            entries[key] = value
        return entries

    if path.stat().st_size > MAX_BYTES:
        raise RepotoolError(f"{path} is larger than {format_size(MAX_BYTES)}.", "Keep fewer cases.")
    with open_text(path) as file:
        text = file.read()
    if text.startswith("version https://git-lfs"):
        raise RepotoolError(f"{path} is a Git LFS pointer, not the goldens.", "Run `git lfs pull`.")
    try:
        document = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise RepotoolError(
            f"{path}:{error.lineno}:{error.colno}: this is not JSON ({error.msg}) at {text[error.pos :][:20]!r}.",
            "JSON has straight double quotes, commas between values, no comments, and no comma before a bracket.",
        ) from error
    except (ValueError, RecursionError) as error:
        raise RepotoolError(f"{path} can't be read as JSON: {error}.") from error
    if not isinstance(document, dict):
        raise RepotoolError(f"{path} is not a golden file.", 'Write {"cases": [{"inputs": {...}, "outputs": {...}}]}.')
    check_format_version(document, FORMAT_VERSION, path)
    check_keys(document, _FILE_KEYS, str(path))
    return document

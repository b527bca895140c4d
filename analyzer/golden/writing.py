"""Writing MODEL/golden.json, laid out for a diff."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from analyzer.golden.cases import Case, CaseStep, Goldens
from analyzer.golden.reading import FORMAT_VERSION, archive_path
from analyzer.golden.values import MAX_BYTES, read_own_archive, seeded_to_json, to_json, write_archive
from perf.clients.base import Json
from perf.workload import ModelInterface, Tensors
from repotool.errors import RepotoolError
from repotool.files import FileChange, changing_files, refuse_input
from repotool.tensors.spec import TensorSpec
from repotool.units import format_size

_WIDTH = 120
_NUMBERS_ON_A_LINE = 8


def write_goldens(path: Path, goldens: Goldens, input_data: Path | None = None, force: bool = False) -> list[Path]:
    """Returns the files written."""
    archive: dict[str, bytes] = {}
    content = (_lay_out(_document(goldens, archive), 0, 0) + "\n").encode()
    if (size := len(content) + sum(map(len, archive.values()))) > MAX_BYTES:
        raise RepotoolError(
            f"{path} would hold {format_size(size)}, and the limit is {format_size(MAX_BYTES)}.",
            "Record fewer cases with --count, or smaller ones.",
        )
    stored = archive_path(path)
    old = read_own_archive(stored) if stored.is_file() else None
    for written in (path, stored) if archive else (path,):
        refuse_input(written, [input_data], "Give the input data another name.")
    if archive and stored.exists() and old is None and not force:
        raise RepotoolError(
            f"{stored} was not written by golden record, and large tensors would go there. Nothing was changed.",
            "Give it another name, or add --force to replace it.",
        )
    with changing_files() as change:
        # In this order the JSON finds its tensors at every step, even after a power cut.
        if archive:
            _stage_archive(change, stored, (old or {}) | archive)
        change.write(path, content)
        if archive and old and old.keys() - archive.keys():
            _stage_archive(change, stored, archive)
    return [path, archive_path(path)] if archive else [path]


def _stage_archive(change: FileChange, path: Path, archive: dict[str, bytes]) -> None:
    with change.staging(path) as staged:
        write_archive(staged, archive)


def _document(goldens: Goldens, archive: dict[str, bytes]) -> Json:
    model = goldens.contract
    assert model is not None
    contract = {
        "max_batch_size": model.max_batch_size,
        "sequences": model.stateful or None,
        "streams": model.decoupled or None,
        "inputs": list(map(_spec, model.inputs)),
        "outputs": list(map(_spec, model.outputs)),
    }
    document = {
        "format_version": FORMAT_VERSION,
        "recorded_on": goldens.recorded_on,
        "versions": list(map(int, goldens.versions)),
        "contract": {key: value for key, value in contract.items() if value is not None},
        "compare": {name: rule.tests for name, rule in goldens.rules.items()},
        "compare_variants": {name: rule.tests for name, rule in goldens.variant_rules.items()},
        "cases": [_case(case, model, archive) for case in goldens.cases],
        "labels": {name: list(labels) for name, labels in goldens.labels.items()},
    }
    return {key: value for key, value in document.items() if value}


def _spec(spec: TensorSpec) -> Json:
    optional = {"optional": True} if spec.optional else {}
    return {"name": spec.name, "datatype": spec.datatype.value, "shape": list(spec.shape), **optional}


def _case(case: Case, model: ModelInterface, archive: dict[str, bytes]) -> Json:
    steps = [_step(step, model, archive) for step in case.steps]
    version = {"version": int(case.version)} if case.version else {}
    in_load = {} if case.in_load else {"in_load": False}
    return {"name": case.name, **version, **in_load, **({"steps": steps} if model.stateful else steps[0])}


def _step(step: CaseStep, model: ModelInterface, archive: dict[str, bytes]) -> Json:
    inputs = {
        name: seeded_to_json(step.seeded[name])
        if name in step.seeded
        else _tensors({name: array}, model.inputs, archive)[name]
        for name, array in step.inputs.items()
    }
    responses = [_tensors(response, model.outputs, archive) for response in step.responses or ()]
    return {
        "inputs": inputs,
        **({"parameters": dict(step.parameters)} if step.parameters else {}),
        **({"responses": responses} if model.decoupled else {"outputs": responses[0]}),
    }


def _tensors(tensors: Tensors, specs: Sequence[TensorSpec], archive: dict[str, bytes]) -> Json:
    """In the contract's order, since a server's own varies."""
    return {spec.name: to_json(tensors[spec.name], spec, archive) for spec in specs if spec.name in tensors}


def _lay_out(value: Any, indent: int, taken: int) -> str:
    """On one line if it fits. Numbers wrap by count and not by width, so that one change moves no others."""
    line = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list) or indent + taken + len(line) < _WIDTH:
        return line
    if isinstance(value, dict):
        keys = [f"{json.dumps(key, ensure_ascii=False)}: " for key in value]
        parts = [key + _lay_out(item, indent + 2, len(key)) for key, item in zip(keys, value.values(), strict=True)]
    elif len(value) == 1 and isinstance(value[0], list):
        return f"[{_lay_out(value[0], indent, taken + 2)}]"
    elif any(isinstance(item, int | float) for item in value):
        starts = range(0, len(value), _NUMBERS_ON_A_LINE)
        parts = [json.dumps(value[start : start + _NUMBERS_ON_A_LINE])[1:-1] for start in starts]
    else:
        parts = [_lay_out(item, indent + 2, 0) for item in value]
    body = ",\n".join(" " * (indent + 2) + part for part in parts)
    return f"{line[0]}\n{body}\n{' ' * indent}{line[-1]}"

"""The signature of an XGBoost or LightGBM model, as Triton's FIL backend serves it.

The few fields that matter are searched for, a block at a time: a forest can be hundreds of megabytes of JSON.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from repotool.formats.errors import DamagedFileError
from repotool.formats.opening import COPY_AGAIN, file_size
from repotool.formats.signature import ModelFormat, ModelTensor, Signature
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import VARIABLE

_BLOCK = 1 << 20
_FIELD_ROOM = 1 << 14  # With many classes, the list of base scores stands between the key and the counts.
# A key and its string value: in JSON, or in UBJSON, where a string is "S", a typed length and the bytes.
_BEFORE_VALUE = rb'(?:"\s*:\s*"|S(?:L.{8}|l.{4}|I.{2}|[iU].))'
_OBJECTIVE = re.compile(rb"name" + _BEFORE_VALUE + rb"([a-z]+:[a-z0-9_]+)", re.DOTALL)
_CLASSIFYING = ("binary", "multi:", "multiclass")


def read(file: BinaryIO, path: Path) -> Signature:
    head = file.read(_FIELD_ROOM)
    if head.startswith(b"tree"):
        return _read_lightgbm(file, path, head)
    is_json = re.match(rb'\s*\{\s*"', head) is not None
    return _read_xgboost(file, path, ModelFormat.XGBOOST_JSON if is_json else ModelFormat.XGBOOST_UBJ)


def _read_xgboost(file: BinaryIO, path: Path, model_format: ModelFormat) -> Signature:
    parameters = next(_find(file, b"learner_model_param"), b"")
    objective = next(filter(None, map(_OBJECTIVE.search, _find(file, b"objective"))), None)
    counts = {
        key: int(match[1])
        for key in ("num_feature", "num_class", "num_target")
        if (match := re.search(key.encode() + _BEFORE_VALUE + rb"(\d{1,9})", parameters, re.DOTALL))
    }
    file.seek(max(file_size(file) - _FIELD_ROOM, 0))
    tail = file.read().rstrip()
    if not objective or "num_feature" not in counts or not tail.endswith(b"}") or not _is_whole(tail):
        raise DamagedFileError(path, "is a truncated or corrupt XGBoost model.", COPY_AGAIN)
    if b"gradient_booster" not in tail and not any(_find(file, b"gradient_booster")):
        raise DamagedFileError(path, "holds no trees.", "Save the model with save_model, not save_config.")
    width = max(counts.get("num_class", 0), counts.get("num_target", 1), 1)
    task = _task(objective[1].decode()) if counts.get("num_target", 1) <= 1 else "regression"
    return _signature(file, path, model_format, counts["num_feature"], width, objective[1].decode(), task)


def _is_whole(tail: bytes) -> bool:
    """XGBoost writes keys in order, so `version` is the last. A tool that reformats the JSON may have moved it."""
    return b"version" in tail or re.search(rb"\}\s*\}\s*\}$", tail[-256:]) is not None


def _read_lightgbm(file: BinaryIO, path: Path, head: bytes) -> Signature:
    header = dict(re.findall(r"^(\w+)=([^\r\n]*)", head.decode(errors="replace"), re.MULTILINE)[::-1])
    counts = [header.get(key, "") for key in ("max_feature_idx", "num_class")]
    if not all(re.fullmatch(r"[0-9]{1,9}", count) for count in counts) or not any(_find(file, b"end of trees")):
        raise DamagedFileError(path, "is a truncated or corrupt LightGBM model.", COPY_AGAIN)
    objective = header.get("objective", "custom").partition(" ")[0]
    last_feature, width = map(int, counts)
    return _signature(file, path, ModelFormat.LIGHTGBM, last_feature + 1, width, objective, _task(objective))


def _task(objective: str) -> str:
    classifies = objective.startswith(_CLASSIFYING) and objective != "binary:logitraw"
    return "classification" if classifies else "regression"


def _signature(
    file: BinaryIO, path: Path, model_format: ModelFormat, features: int, width: int, objective: str, task: str
) -> Signature:
    # A classifier's output is as wide as the config asks: one class id, or with predict_proba one score a class.
    is_classifier = task == "classification"
    details = {"objective": objective, "task": task} | ({"classes": str(max(width, 2))} if is_classifier else {})
    return Signature(
        path,
        model_format,
        inputs=(ModelTensor("input__0", DataType.FP32, (VARIABLE, features)),),
        outputs=(ModelTensor("output__0", DataType.FP32, (VARIABLE, VARIABLE if is_classifier else width)),),
        weight_bytes=file_size(file),
        details=details,
    )


def _find(file: BinaryIO, key: bytes) -> Iterator[bytes]:
    """What follows each occurrence of `key`, searching from the end of the file, where XGBoost puts it."""
    end = file.seek(0, os.SEEK_END)
    while end > 0:
        start = max(end - _BLOCK, 0)
        file.seek(start)
        block = file.read(end - start + _FIELD_ROOM)
        position = end - start + len(key) - 1
        for _ in range(8):  # A feature or an attribute may have the key in its name.
            position = block.rfind(key, 0, position)
            if position < 0:
                break
            yield block[position : position + _FIELD_ROOM]
        end = start

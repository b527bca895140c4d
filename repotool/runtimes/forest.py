"""Tree ensembles, through Treelite on the CPU, with the outputs of Triton's FIL backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repotool.extras import require
from repotool.runtimes.base import ModelLoadError, ModelRunError, Runtime
from repotool.tensors.spec import format_shape
from repotool.tensors.wire import Array

INPUT = "input__0"
OUTPUT = "output__0"
_ROWS_WORTH_THREADS = 256


@dataclass(frozen=True)
class ForestOptions:
    model_type: str  # xgboost, xgboost_json, xgboost_ubj, lightgbm or treelite_checkpoint.
    is_classifier: bool = False
    probabilities: bool = False
    threshold: float = 0.5
    both_classes: bool = True  # A binary classifier's probabilities are [1 - p, p], and not [p].
    allow_unknown_fields: bool = False


class ForestRuntime(Runtime):
    def __init__(self, path: Path, options: ForestOptions) -> None:
        self._treelite = require("treelite", "fil", f"Running {path}")
        self._options = options
        try:
            self._model = _load(self._treelite, path, options)
        except (self._treelite.TreeliteError, ValueError) as error:
            reason = str(error).partition("Stack trace")[0].strip()
            raise ModelLoadError(f"Treelite could not load {path} as {options.model_type}: {reason}") from error
        self._features = self._model.num_feature

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        rows = inputs[INPUT]
        if rows.ndim != 2 or rows.shape[1] != self._features:
            raise ModelRunError(f"'{INPUT}' has shape {format_shape(rows.shape)}, not {self._features} features a row.")
        threads = -1 if len(rows) >= _ROWS_WORTH_THREADS else 1
        try:
            scores = self._treelite.gtil.predict(self._model, rows.astype(self._model.input_type), nthread=threads)
        except self._treelite.TreeliteError as error:
            raise ModelRunError(f"Treelite failed: {error}") from error
        return {OUTPUT: self._decide(scores.reshape(len(rows), -1)).astype(np.float32)}

    def close(self) -> None:
        self._model = None

    def _decide(self, scores: Array) -> Array:
        options = self._options
        if not options.is_classifier:
            return scores
        is_binary = scores.shape[1] == 1
        if options.probabilities:
            return np.hstack([1 - scores, scores]) if is_binary and options.both_classes else scores
        return scores > options.threshold if is_binary else scores.argmax(axis=1, keepdims=True)


def _load(treelite: Any, path: Path, options: ForestOptions) -> Any:
    match options.model_type:
        case "xgboost":
            return treelite.frontend.load_xgboost_model_legacy_binary(path)
        case "lightgbm":
            return treelite.frontend.load_lightgbm_model(path)
        case "treelite_checkpoint":
            return treelite.Model.deserialize(path)
    form = "ubjson" if options.model_type == "xgboost_ubj" else "json"
    return treelite.frontend.load_xgboost_model(
        path, format_choice=form, allow_unknown_field=options.allow_unknown_fields
    )

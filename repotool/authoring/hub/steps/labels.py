"""Logits to the likeliest label and its score, for each row or for each token."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np


class Step:
    def __init__(self, folder: Path, parameters: Mapping[str, str]) -> None:
        self.labels = np.array([label.encode() for label in json.loads((folder / "labels.json").read_bytes())], object)
        self.activation = parameters["activation"]

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        logits = inputs["logits"]
        label, score = self.labels[logits.argmax(-1)], logits.max(-1)
        if self.activation == "softmax":
            score = 1 / np.exp(logits - score[..., None]).sum(-1)
        elif self.activation == "sigmoid":
            score = np.exp(-np.logaddexp(0, -score))
        if logits.ndim == 2:
            return {"logits": logits, "label": label[:, None], "score": score[:, None]}
        # Neither the batch's padding nor a bucket's may show in an answer.
        is_real = inputs["attention_mask"] == 1
        outputs = {
            "logits": np.where(is_real[..., None], logits, np.float32(0)),
            "label": np.where(is_real, label, np.array(b"", object)),
            "score": np.where(is_real, score, np.float32(0)),
            "offsets": inputs["offsets"],
        }
        return {name: np.ascontiguousarray(array[:, : is_real.sum(1).max()]) for name, array in outputs.items()}

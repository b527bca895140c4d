"""Logits to the likeliest ImageNet classes, and their probabilities."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.labels = np.array(Path(__file__).with_name("labels.txt").read_text().splitlines(), object)
        (self.count,) = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "labels")["dims"]

    def execute(self, requests):
        return [self.rank(request.inputs()[0].as_numpy()) for request in requests]

    def rank(self, logits):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        best = np.argsort(-logits, axis=1)[:, : self.count]
        scores = np.take_along_axis(weights, best, axis=1) / weights.sum(axis=1, keepdims=True)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("labels", self.labels[best]), pb_utils.Tensor("scores", scores)]
        )

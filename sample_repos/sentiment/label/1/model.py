"""Two logits to a label and its probability."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            margin = np.diff(pb_utils.get_input_tensor_by_name(request, "logits").as_numpy())
            label = pb_utils.Tensor("label", np.where(margin > 0, "POSITIVE", "NEGATIVE").astype(object))
            score = pb_utils.Tensor("score", 1 / (1 + np.exp(-np.abs(margin))))
            responses.append(pb_utils.InferenceResponse([label, score]))
        return responses

"""Marks each reading that is far from the average of those before it. Outliers are kept out of the average."""

import secrets

import numpy as np
import triton_python_backend_utils as pb_utils

DEFAULT_TOLERANCE = 3.0


def smooth(sequence_id, reading, flags=0):
    response = pb_utils.InferenceRequest(
        model_name="smoother",
        inputs=[pb_utils.Tensor("reading", np.float32([[reading]]))],
        requested_output_names=["average"],
        correlation_id=sequence_id,
        flags=flags,
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, "average").as_numpy().item()


def find_outliers(readings, tolerance):
    outliers = np.zeros(len(readings), bool)
    if not len(readings):
        return outliers
    sequence_id = secrets.randbits(62) + 1
    average = smooth(sequence_id, readings[0], pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
    for index, reading in enumerate(readings[1:], start=1):
        outliers[index] = abs(reading - average) > tolerance
        if not outliers[index]:
            average = smooth(sequence_id, reading)
    smooth(sequence_id, average, pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)  # Frees the sequence's slot.
    return outliers


class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests  # Without a batcher, each request runs alone.
        readings = pb_utils.get_input_tensor_by_name(request, "readings").as_numpy()
        tolerance = pb_utils.get_input_tensor_by_name(request, "tolerance")
        outliers = find_outliers(readings, tolerance.as_numpy().item() if tolerance else DEFAULT_TOLERANCE)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("is_outlier", outliers)])]

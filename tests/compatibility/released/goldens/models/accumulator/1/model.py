import json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:

    sums = {}

    def execute(self, requests):
        responses = []
        for request in requests:
            before = 0 if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else self.sums[request.correlation_id()]
            total = self.sums[request.correlation_id()] = before + pb.get_input_tensor_by_name(request, "x").as_numpy()
            responses.append(pb.InferenceResponse([pb.Tensor("sum", total)]))
        return responses

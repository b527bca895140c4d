import json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:

    def execute(self, requests):
        for request in requests:
            text = pb.get_input_tensor_by_name(request, "text").as_numpy()[0]
            limit, sender = pb.get_input_tensor_by_name(request, "limit"), request.get_response_sender()
            for position, word in enumerate((text.split())[: limit and limit.as_numpy()[0]]):
                outputs = {"word": np.array([word], object), "position": np.array([position], np.int32)}
                sender.send(pb.InferenceResponse([pb.Tensor(*item) for item in outputs.items()]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

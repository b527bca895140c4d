import json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:

    def initialize(self, args):
        config = json.loads(args["model_config"])
        pass

    def execute(self, requests):
        time.sleep(20 / 1000)
        inputs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", x)]) for x in inputs]

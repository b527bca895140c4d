import json, os, sys, threading, time
import numpy as np
import triton_python_backend_utils as pb
import zlib
class TritonPythonModel:

    def initialize(self, args):
        with open(os.path.join(os.path.dirname(__file__), "tokenizer.json")) as file:
            self.lower = json.load(file)["lowercase"]

    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("bag", self.bags(request))]) for request in requests]

    def bags(self, request):
        texts = pb.get_input_tensor_by_name(request, "text").as_numpy().ravel()
        words = [(text.lower() if self.lower else text).split() for text in texts]
        return np.array([np.bincount([zlib.crc32(w) % 32 for w in each], minlength=32) for each in words], np.float32)

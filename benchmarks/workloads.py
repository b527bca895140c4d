"""The benchmark models: `tiny` measures a server's own cost, and `ranker` (69 MB) gains much from batching.

A `native` model uses the ONNX Runtime backend. A `wrapped` one calls ONNX Runtime from a `model.py`, for builds of
Triton that have only the Python backend. Usage: python -m benchmarks.workloads DIR
"""

import sys
from pathlib import Path

import onnx

from sample_repos.dense import LAYER_WIDTHS, dense_network

_CONFIG = """\
name: "{name}"
backend: "{backend}"
max_batch_size: 32
input [ {{ name: "x" data_type: TYPE_FP32 dims: [ {first} ] }} ]
output [ {{ name: "y" data_type: TYPE_FP32 dims: [ {last} ] }} ]
dynamic_batching {{ }}
instance_group [ {{ count: 1 kind: KIND_CPU }} ]
parameters {{ key: "intra_op_thread_count" value {{ string_value: "1" }} }}
"""
_PYTHON_MODEL = """\
import os

import numpy as np
import onnxruntime as ort
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        one_thread = ort.SessionOptions()
        one_thread.intra_op_num_threads = 1
        path = os.path.join(os.path.dirname(__file__), "weights.onnx")
        self.network = ort.InferenceSession(path, one_thread, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        parts = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        scores = self.network.run(["y"], {"x": np.concatenate(parts)})[0]
        answers, offset = [], 0
        for part in parts:
            end = offset + part.shape[0]
            answers.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", scores[offset:end])]))
            offset = end
        return answers
"""


def write_workload(repository: Path, name: str, *, wrapped: bool = False) -> Path:
    """Add `tiny` or `ranker` to a repository, and return the model's folder."""
    widths = LAYER_WIDTHS[name]
    folder = repository / name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    onnx.save(dense_network(widths), folder / "1" / ("weights.onnx" if wrapped else "model.onnx"))
    if wrapped:
        (folder / "1" / "model.py").write_text(_PYTHON_MODEL)
    backend = "python" if wrapped else "onnxruntime"
    (folder / "config.pbtxt").write_text(_CONFIG.format(name=name, backend=backend, first=widths[0], last=widths[-1]))
    return folder


if __name__ == "__main__":
    for workload in LAYER_WIDTHS:
        write_workload(Path(sys.argv[1], "native"), workload)
        write_workload(Path(sys.argv[1], "wrapped"), workload, wrapped=True)

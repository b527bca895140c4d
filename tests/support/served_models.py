"""Small models that show what a server did with a request, and clients that hide the protocol."""

import queue
import textwrap
from contextlib import contextmanager

import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from tests.support.backends import write_python_model
from tests.support.server import wait_until

_PROBE = """
def execute(self, requests):
    options = [json.loads(request.parameters()) for request in requests]
    for option in options:
        if "gate" in option:
            open(option["gate"] + ".reached", "w").close()
            while not os.path.exists(option["gate"]):
                time.sleep(0.005)
        if "crash" in option:
            os._exit(9)
        if "raise" in option:
            raise ValueError("asked to fail")
    self.batches = getattr(self, "batches", 0) + 1
    responses = []
    for request in requests:
        x = pb.get_input_tensor_by_name(request, "x").as_numpy()
        run = np.tile(np.array([self.batches, len(requests), os.getpid()], np.int64), (len(x), 1))
        responses.append(pb.InferenceResponse([pb.Tensor("y", x), pb.Tensor("run", run)]))
    return responses
"""


def write_probe(repository, name, settings="", length=-1):
    """Echoes `x` as `y`. Its `run` is the batch's number, the requests in that batch, and the process."""
    write_python_model(repository / name, _PROBE)
    (repository / name / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: 8 input {{ name: "x" data_type: TYPE_INT32 dims: {length} }} '
        'output { name: "y" data_type: TYPE_INT32 dims: -1 } output { name: "run" data_type: TYPE_INT64 dims: 3 } '
        + settings
    )


class Gate:
    """Keeps a probe's instance busy, inside the request that carries `parameters`, until it is opened."""

    def __init__(self, folder, name="gate"):
        self._path = folder / name
        self.parameters = {"gate": str(self._path)}

    def wait_until_reached(self):
        wait_until(self._path.with_suffix(".reached").exists)

    def open(self):
        self._path.touch()


def write_onnx(repository, name, graph, config=None, version=1):
    """`graph` is in ONNX's text syntax. The version appears all at once, so that a polling server can't see half."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> graph {textwrap.dedent(graph)}')
    staging = repository / name / "staging"
    staging.mkdir(parents=True)
    onnx.save(model, staging / "model.onnx")
    if config is not None:
        (repository / name / "config.pbtxt").write_text(f'backend: "onnxruntime" {config}')
    staging.rename(repository / name / str(version))


ADDER_CONFIG = """
max_batch_size: 8 instance_group { kind: KIND_CPU count: 1 }
input { name: "x" data_type: TYPE_INT32 dims: -1 } output { name: "y" data_type: TYPE_INT32 dims: -1 }
"""


def write_adder(repository, name, amount, settings="dynamic_batching {}", version=1):
    """y = x + amount. With `settings=None` the config is left as it is."""
    graph = f"(int32[n, m] x) => (int32[n, m] y) {{ c = Constant<value = int32 {{{amount}}}>() y = Add(x, c) }}"
    write_onnx(repository, name, graph, None if settings is None else ADDER_CONFIG + settings, version)


def write_ensemble(repository, name, steps, outputs=("y",), settings="max_batch_size: 8"):
    """Each step is a member, the tensor that feeds its `x`, and the one that takes its `y`."""
    text = f'platform: "ensemble" {settings} input {{ name: "x" data_type: TYPE_INT32 dims: -1 }} '
    text += "".join(f'output {{ name: "{output}" data_type: TYPE_INT32 dims: -1 }} ' for output in outputs)
    blocks = [
        f'step {{ model_name: "{member}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
        f'output_map {{ key: "y" value: "{target}" }} }}'
        for member, source, target in steps
    ]
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(f"{text} ensemble_scheduling {{ {' '.join(blocks)} }}")


def row(*values):
    return np.array([values], np.int32)


class Client:
    """`tritonclient` for either protocol, taking arrays."""

    def __init__(self, server, protocol):
        self.protocol = protocol
        self.module = {"http": tritonclient.http, "grpc": tritonclient.grpc}[protocol]
        self.triton = self.module.InferenceServerClient(getattr(server, protocol))

    def inputs(self, arrays):
        inputs = []
        for name, array in arrays.items():
            inputs.append(self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        return inputs

    def infer(self, model, x, **options):
        """`x` is the input of that name, or a dictionary of inputs."""
        return self.triton.infer(model, self.inputs(x if isinstance(x, dict) else {"x": x}), **options)

    def start(self, model, x, **options):
        """gRPC only. Returns a call with `cancel()`, and `outcome()`, which waits for the result or the error."""
        outcomes = queue.SimpleQueue()
        call = self.triton.async_infer(
            model, self.inputs({"x": x}), lambda result, error: outcomes.put(error or result), **options
        )
        call.outcome = lambda: outcomes.get(timeout=60)
        return call

    @contextmanager
    def stream(self, **options):
        """gRPC only. Yields a function that waits for the stream's next result or error."""
        outcomes = queue.SimpleQueue()
        self.triton.start_stream(lambda result, error: outcomes.put(error or result), **options)
        try:
            yield lambda: outcomes.get(timeout=60)
        finally:
            self.triton.stop_stream(cancel_requests=True)

"""One repository of Python models, since that is the backend that every build of Triton has."""

import pytest

from repotool.tensors.datatypes import DataType
from tests.support.backends import write_python_model
from tests.support.parity import PROTOCOLS, running_pair
from tests.support.served_models import write_ensemble, write_probe

ECHO = """
def execute(self, requests):
    return [
        pb.InferenceResponse([pb.Tensor("out_" + each.name(), each.as_numpy()) for each in request.inputs()])
        for request in requests
    ]
"""
REPEAT = """
def execute(self, requests):
    for request in requests:
        sender = request.get_response_sender()
        for value in request.inputs()[0].as_numpy().ravel():
            error = pb.TritonError("negative") if value < 0 else None
            sender.send(pb.InferenceResponse([pb.Tensor("y", np.array([[value]], np.int32))], error))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# Runs the request's parameter `code`, and answers with its `seen` as JSON unless it sets `responses`.
SCRIPT = """
def initialize(self, args):
    self.args = args
async def execute(self, requests):
    scope = {**globals(), "self": self, "request": requests[0], "x": requests[0].inputs()[0]}
    exec("async def run():\\n " + json.loads(requests[0].parameters())["code"].replace("\\n", "\\n "), scope)
    seen = await scope["run"]()
    if isinstance(seen, pb.InferenceResponse):
        return [seen]
    return [pb.InferenceResponse([pb.Tensor("y", np.array([[json.dumps(seen)]], object))])]
"""
SCRIPT_HELPERS = """
import asyncio
def call(model, x, **options):
    return pb.InferenceRequest(model_name=model, inputs=[x], requested_output_names=["y"], **options)
def show(response):
    if response.has_error():
        return int(response.error().code())
    return {each.name(): each.as_numpy().tolist() for each in response.output_tensors()}
"""
STEP = """
def execute(self, requests):
    responses = []
    for request in requests:
        tensors = [pb.get_input_tensor_by_name(request, name) for name in ("x", "start", "end", "ready", "id")]
        seen = [tensor.as_numpy().ravel()[0] for tensor in tensors] + [request.flags(), tensors[1].as_numpy().ndim]
        responses.append(pb.InferenceResponse([pb.Tensor("y", np.array([seen], np.int32))]))
    return responses
"""
COMPLETING = """
@staticmethod
def auto_complete_config(config):
    for name in ["x"]:
        config.add_input({"name": name, "data_type": "TYPE_INT32", "dims": [2, 3]})
        config.add_output({"name": "out_" + name, "data_type": "TYPE_INT32", "dims": [2, 3]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config
"""
CONTROLS = """
control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
control_input { name: "end" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 1] } }
control_input { name: "ready" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
"""
X_AND_Y = 'input { name: "x" data_type: TYPE_INT32 dims: -1 } output { name: "y" data_type: TYPE_INT32 dims: -1 }'
PROBES = {
    "alone": "",
    "greedy": "dynamic_batching { }",
    "pairs": "dynamic_batching { preferred_batch_size: 2 }",
    "patient": "dynamic_batching { preferred_batch_size: [2, 4] max_queue_delay_microseconds: 1500000 }",
    "delayed": "dynamic_batching { max_queue_delay_microseconds: 5000 }",
    "ranked": """dynamic_batching { preferred_batch_size: 1 priority_levels: 2 default_priority_level: 2
        default_queue_policy { max_queue_size: 3 } }""",
    "hasty": "dynamic_batching { default_queue_policy { default_timeout_microseconds: 300000 } }",
}


def write_model(repository, name, methods, config, head=""):
    write_python_model(repository / name, methods, head)
    (repository / name / "config.pbtxt").write_text(f'backend: "python" {config}')


def write_repository(repository):
    for name, settings in PROBES.items():
        write_probe(repository, name, settings)
    write_probe(repository, "delayed_fixed", PROBES["delayed"], length=1)
    every_type = "".join(
        f'input {{ name: "{each}" data_type: {each.config_name} dims: -1 optional: true }} '
        f'output {{ name: "out_{each}" data_type: {each.config_name} dims: -1 label_filename: "labels.txt" }} '
        for each in DataType
    )
    write_model(repository, "echo", ECHO, every_type)
    (repository / "echo" / "labels.txt").write_bytes("\ufeffzero\none\r\n".encode())
    write_model(repository, "completed", COMPLETING + ECHO, "")
    decoupled = "model_transaction_policy { decoupled: true }"
    write_model(repository, "repeat", REPEAT, f"max_batch_size: 8 {X_AND_Y} {decoupled}")
    scripted = """max_batch_size: 8 input { name: "x" data_type: TYPE_INT32 dims: -1 }
        output { name: "y" data_type: TYPE_STRING dims: 1 } parameters { key: "k" value { string_value: "v" } }"""
    write_model(repository, "script", SCRIPT, scripted, SCRIPT_HELPERS)
    reshaped = """max_batch_size: 8 input { name: "x" data_type: TYPE_INT32 dims: 4 reshape { shape: [2, 2] } }
        output { name: "out_x" data_type: TYPE_INT32 dims: [4, 1] reshape { shape: [2, 2] } }"""
    write_model(repository, "reshaped", ECHO, reshaped)
    for name, strategy in {"direct": "direct { }", "oldest": "oldest { max_candidate_sequences: 2 }"}.items():
        batching = f"sequence_batching {{ max_sequence_idle_microseconds: 2000000 {strategy} {CONTROLS} }}"
        write_model(repository, name, STEP, f"max_batch_size: 2 {X_AND_Y} {batching}")
    write_ensemble(repository, "fork", [("alone", "x", "m"), ("greedy", "m", "y"), ("pairs", "m", "z")], ("y", "z"))
    write_ensemble(repository, "fountain", [("repeat", "x", "m"), ("alone", "m", "y")])
    write_ensemble(repository, "tapped", [("alone", "x", "m"), ("greedy", "m", "y")], ("m", "y"))


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    with running_pair(tmp_path_factory.mktemp("parity"), write_repository) as servers:
        yield servers


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param

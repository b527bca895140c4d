"""What a Python model may ask of the server that it runs in."""

import json

import pytest

from tests.support.backends import write_python_model
from tests.support.served_models import Client, Gate, row, write_adder, write_probe
from tests.support.server import running_server, wait_until

CALLER = """
def initialize(self, args):
    pb.load_model("plus_one")
async def execute(self, requests):
    scope = {**globals(), "x": requests[0].inputs()[0]}
    exec("async def run():\\n " + json.loads(requests[0].parameters())["code"].replace("\\n", "\\n "), scope)
    return [pb.InferenceResponse([pb.Tensor("y", np.array([[json.dumps(await scope["run"]())]], object))])]
"""
HELPERS = """
import asyncio
def call(model, x, **options):
    return pb.InferenceRequest(model_name=model, inputs=[x], requested_output_names=["y"], **options)
def y(response):
    return response.error().code().name if response.has_error() else response.output_tensors()[0].as_numpy().item()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("bls")
    write_adder(repository, "plus_one", 1)
    write_adder(repository, "plus_ten", 10)
    write_probe(repository, "probe")
    write_python_model(repository / "caller", CALLER, HELPERS)
    (repository / "caller" / "config.pbtxt").write_text(
        'backend: "python" max_batch_size: 1 input { name: "x" data_type: TYPE_INT32 dims: 1 } '
        'output { name: "y" data_type: TYPE_STRING dims: 1 }'
    )
    with running_server(repository, "--model-control-mode=explicit", "--load-model=probe") as server:
        server.json("/v2/repository/models/caller/load", {})
        yield server


def run(server, code):
    return json.loads(Client(server, "http").infer("caller", row(5), parameters={"code": code}).as_numpy("y")[0, 0])


def test_many_calls_at_once_each_get_their_own_answer(server):
    code = """calls = [call("plus_one", pb.Tensor("x", np.int32([[n]]))).async_exec() for n in range(200)]
return list(map(y, await asyncio.gather(*calls)))"""
    assert run(server, code) == list(range(1, 201))


def test_a_refusal_comes_back_as_a_response_with_its_code(server):
    assert run(server, "return y(call('plus_one', pb.Tensor('x', np.float32([[1]]))).exec())") == "INVALID_ARG"


def test_a_model_loads_and_unloads_another(server):
    code = """pb.load_model("plus_ten")
answer = y(call("plus_ten", x).exec())
pb.unload_model("plus_ten")
try: pb.load_model("absent")
except pb.TritonModelException as error: return answer, pb.is_model_ready("plus_ten"), "absent" in str(error)"""
    assert run(server, code) == [15, False, True]


def test_the_calls_of_a_process_that_dies_are_cancelled(server, tmp_path):
    client, gate = Client(server, "grpc"), Gate(tmp_path)
    busy = client.start("probe", row(1), parameters=gate.parameters)
    gate.wait_until_reached()
    try:
        dying = client.start("caller", row(1), parameters={"code": "call('probe', x).async_exec()\nos._exit(1)"})
        assert "exited (1)" in str(dying.outcome())
        wait_until(lambda: server.metric("nv_inference_request_failure", model="probe", reason="CANCELED"))
    finally:
        gate.open()
    assert busy.outcome().as_numpy("y") == 1
    assert run(server, "return y(call('plus_one', x).exec())") == 6

"""Each limit is stated in its refusal, and large requests are read outside the server's process."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from grpc import insecure_channel
from tritonclient.grpc import service_pb2

from tests.support.past_limits import INFER, call, in_content, in_size, post
from tests.support.served_models import write_adder
from tests.support.server import running_server, wait_until

LARGE = list(range(100_000))


@pytest.fixture(scope="module", params=["core", "aio"])
def server(tmp_path_factory, request):
    repository = tmp_path_factory.mktemp("limits")
    write_adder(repository, "add", 1)
    flags = "--max-request-size=8MiB", "--http-max-input-size=2MiB", f"--grpc-transport={request.param}"
    with running_server(repository, *flags) as running:
        yield running
        assert "Traceback" not in running.log()
        readers = psutil.Process(running.process.pid).children()
        running.process.kill()
        wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in readers))


def request(data, **fields):
    return {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1, len(data)], "data": data}], **fields}


@pytest.mark.parametrize("make", [lambda: in_content(150_000), lambda: in_content(600_000), lambda: in_size(3, 9)])
def test_a_request_past_a_limit_is_told_which(server, make):
    for name, (send, words) in make().items():
        assert words in send(server), name


def test_json_is_refused_by_its_head_alone(server):
    assert "--http-max-input-size" in post(INFER, {"Content-Length": 3 << 20}, [], server)


def test_large_requests_get_their_own_answers(server):
    def ask(number):
        body = json.dumps(request([number, *LARGE], id=str(number))).encode()
        answer = (
            server.call(INFER, gzip.compress(body, 1), {"Content-Encoding": "gzip"})
            if number % 2
            else server.call(INFER, body)
        )
        content = json.loads(answer[1])
        return content["id"], content["outputs"][0]["data"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [(str(n), [n + 1, *range(1, 100_001)]) for n in range(4)]
    assert server.json("/v2/models/add/generate", {"x": LARGE})["y"] == list(range(1, 100_001))


def test_large_typed_contents_are_read(server, grpc):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, len(LARGE)], "contents": {"int_contents": LARGE}}
    message = service_pb2.ModelInferRequest(model_name="add", id="a", inputs=[tensor])
    stub = grpc.triton._client_stub
    for answer in (stub.ModelInfer(message), next(stub.ModelStreamInfer(iter([message]))).infer_response):
        assert (answer.id, np.frombuffer(answer.raw_output_contents[0], np.int32).tolist()[-1]) == ("a", 100_000)
    assert "Unable to parse" in call("ModelInfer", b"\xff" * 300_000, server)


def test_large_raw_tensors_are_read_wherever_they_stand_in_the_message(server):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, len(LARGE)]}
    head = service_pb2.ModelInferRequest(model_name="add", id="a", inputs=[tensor]).SerializeToString()
    raw = service_pb2.ModelInferRequest(raw_input_contents=[np.int32(LARGE).tobytes(), b"spare"]).SerializeToString()
    with insecure_channel(server.grpc) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for data in (head + raw, raw + head):
            answer = service_pb2.ModelInferResponse.FromString(infer(data))
            assert (answer.id, answer.raw_output_contents[0]) == ("a", (np.int32(LARGE) + 1).tobytes())


def test_a_reader_that_is_killed_is_replaced(server):
    server.json(INFER, request(LARGE))
    children = psutil.Process(server.process.pid).children()
    (reader,) = (each for each in children if "embedded_server.frontends.reader" in each.cmdline())
    reader.kill()
    wait_until(lambda: reader.status() == psutil.STATUS_ZOMBIE and reader.num_threads() == 1)
    assert server.json(INFER, request(LARGE))["outputs"][0]["data"][0] == 1


@pytest.mark.parametrize("fields", [{"id": "\ud800"}, {"parameters": {"a": "\ud800"}}, {"parameters": {"\udc80": 1}}])
def test_half_a_surrogate_pair_is_refused_before_the_model_runs(server, fields):
    runs = server.statistics("add")["execution_count"]
    for path, body in [(INFER, request([1], **fields)), ("/v2/models/add/generate", {"x": 1, **fields})]:
        status, content = server.call(path, body)
        assert status == 400 and b"UTF-8" in content
    assert server.statistics("add")["execution_count"] == runs

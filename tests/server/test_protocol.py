"""KServe v2 as the real tritonclient speaks it, over both protocols."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import grpc as grpcio
import numpy as np
import onnxruntime
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, shared_memory

from benchmarks.workloads import write_workload
from embedded_server.frontends.grpc.infer import parse_request
from repotool.tensors.datatypes import DataType
from tests.support.backends import write_python_model
from tests.support.served_models import Client, row, write_adder, write_ensemble, write_onnx
from tests.support.server import running_server, wait_until

ECHO = """
def execute(self, requests):
    echo = lambda request: [pb.Tensor(f"out_{t.name()}", t.as_numpy()) for t in request.inputs()]
    return [pb.InferenceResponse(echo(request)) for request in requests]
"""
COUNTER = """
def execute(self, requests):
    for request in requests:
        threading.Thread(target=self.count, args=[request], daemon=True).start()

def count(self, request):
    sender, options = request.get_response_sender(), json.loads(request.parameters())
    for n in range(pb.get_input_tensor_by_name(request, "x").as_numpy().item()):
        sender.send(pb.InferenceResponse([pb.Tensor("y", np.array([n], np.int32))]))
    if "until_cancelled" in options:
        while not request.is_cancelled():
            time.sleep(0.005)
        open(options["until_cancelled"], "w").close()
    failure = pb.InferenceResponse(error=pb.TritonError("ran dry")) if "fail" in options else None
    sender.send(failure, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
BAD_REQUEST = {"http": "400", "grpc": "StatusCode.INVALID_ARGUMENT"}
NOT_FOUND = {"http": "404", "grpc": "StatusCode.NOT_FOUND"}
UNSUPPORTED = {"http": "501", "grpc": "StatusCode.UNIMPLEMENTED"}


@pytest.fixture(scope="module", params=["core", "aio"])
def server(tmp_path_factory, request):
    repository = tmp_path_factory.mktemp("protocol")
    config = write_workload(repository, "tiny") / "config.pbtxt"
    config.write_text(config.read_text().replace("{ }", "{ max_queue_delay_microseconds: 100000 }"))
    write_adder(repository, "add", 1)
    write_adder(repository, "counted", 1, 'dynamic_batching {} metric_tags { key: "team" value: "a\\"b" }')
    write_onnx(
        repository,
        "scores",
        "(float[n, 3] x) => (float[n, 3] y) { y = Identity(x) }",
        'max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: 3 } '
        'output { name: "y" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt" }',
    )
    (repository / "scores/labels.txt").write_bytes("cat\ncafé\r\n".encode())
    write_ensemble(repository, "wrapper", [("scores", "x", "y")], settings="max_batch_size: 4")
    config = repository / "wrapper/config.pbtxt"
    config.write_text(config.read_text().replace("INT32", "FP32"))
    write_python_model(repository / "echo", ECHO)
    tensors = [
        f'input {{ name: "{each}" data_type: {each.config_name} dims: -1 optional: true }} '
        f'output {{ name: "out_{each}" data_type: {each.config_name} dims: -1 }}'
        for each in DataType
    ]
    (repository / "echo/config.pbtxt").write_text(f'backend: "python" {" ".join(tensors)}')
    write_python_model(repository / "counter", COUNTER)
    (repository / "counter/config.pbtxt").write_text(
        'backend: "python" model_transaction_policy { decoupled: true } '
        'input { name: "x" data_type: TYPE_INT32 dims: 1 } output { name: "y" data_type: TYPE_INT32 dims: 1 }'
    )
    with running_server(repository, "--allow-client-shm=true", f"--grpc-transport={request.param}") as running:
        yield running
        assert "Traceback" not in running.log() and "grpc.aio" not in running.log()


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value


def test_health_metadata_and_config(client):
    triton, as_json = client.triton, {"as_json": True} if client.protocol == "grpc" else {}
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("add", "1")
    assert not triton.is_model_ready("add", "2") and not triton.is_model_ready("absent")
    assert "statistics" in triton.get_server_metadata(**as_json)["extensions"]
    metadata = triton.get_model_metadata("tiny", **as_json)
    assert (metadata["platform"], metadata["versions"]) == ("onnxruntime_onnx", ["1"])
    assert list(map(int, metadata["inputs"][0]["shape"])) == [-1, 16]
    config = triton.get_model_config("tiny", **as_json)
    assert config.get("config", config)["dynamic_batching"]["preferred_batch_size"] == [32]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_batched_answers_equal_those_of_onnx_runtime(server, protocol):
    session = onnxruntime.InferenceSession(server.repository / "tiny/1/model.onnx", providers=["CPUExecutionProvider"])
    inputs = [np.random.default_rng(n).normal(size=(1 + n % 3, 16)).astype(np.float32) for n in range(24)]
    before = server.statistics("tiny")["execution_count"]
    with ThreadPoolExecutor(len(inputs)) as pool:
        answers = list(pool.map(lambda x: Client(server, protocol).infer("tiny", x).as_numpy("y"), inputs))
    assert server.statistics("tiny")["execution_count"] - before < len(inputs)
    for x, answer in zip(inputs, answers, strict=True):
        np.testing.assert_allclose(answer, session.run(None, {"x": x})[0], rtol=1e-5, atol=1e-6)


def sample(datatype):
    if datatype is DataType.BYTES:
        return np.array([b"", b"\xff\x00", "héllo".encode()], object)
    if datatype.is_integer:
        return np.array([np.iinfo(datatype.dtype).min, np.iinfo(datatype.dtype).max], datatype.dtype)
    return np.array([0, -1.5]).astype(datatype.dtype)


def test_every_data_type_makes_the_round_trip(client):
    inputs = {datatype.value: sample(datatype) for datatype in DataType}
    result = client.infer("echo", inputs)
    assert {name: result.as_numpy(f"out_{name}").tolist() for name in inputs} == {
        name: array.tolist() for name, array in inputs.items()
    }


@pytest.mark.parametrize(
    ("datatype", "data"),
    [("BOOL", [True, False]), ("UINT64", [2**64 - 1]), ("FP32", [0.5, float("inf")]), ("BYTES", ["é"]), ("INT8", [])],
)
def test_json_tensors_make_the_round_trip(server, datatype, data):
    tensor = {"name": datatype, "datatype": datatype, "shape": [len(data)], "data": [data]}
    answer = server.json("/v2/models/echo/infer", {"id": "7", "inputs": [tensor]})
    assert (answer["id"], answer["outputs"]) == ("7", [{**tensor, "name": f"out_{datatype}", "data": data}])


def test_typed_grpc_contents_are_read(server):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, 2], "contents": {"int_contents": [4, 5]}}
    with grpcio.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        answer = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="add", inputs=[tensor]))
        assert answer.raw_output_contents[0] == row(5, 6).tobytes()
        with pytest.raises(grpcio.RpcError, match="not a INT32 tensor of shape"):
            stub.ModelInfer(service_pb2.ModelInferRequest(model_name="add", inputs=[{**tensor, "shape": [1, 3]}]))
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(client, algorithm):
    keys = {
        "http": ["request_compression_algorithm", "response_compression_algorithm"],
        "grpc": ["compression_algorithm"],
    }
    result = client.infer("add", row(*range(500)), **dict.fromkeys(keys[client.protocol], algorithm))
    assert result.as_numpy("y").tolist() == [list(range(1, 501))]


@pytest.mark.parametrize("model", ["scores", "wrapper"])
def test_classification_gives_scores_indices_and_labels(client, model):
    scores = np.array([[0.25, 0.5, -1], [3, 1, 4]], np.float32)
    result = client.infer(model, scores, outputs=[client.module.InferRequestedOutput("y", class_count=2)])
    assert result.as_numpy("y").tolist() == [
        ["0.500000:1:café\r".encode(), b"0.250000:0:cat"],  # Triton, too, keeps a carriage return.
        [b"4.000000:2", b"3.000000:0:cat"],
    ]


@pytest.mark.parametrize(
    ("model", "inputs", "statuses", "words"),
    [
        ("absent", row(1), NOT_FOUND, "unknown model: 'absent' is not found"),
        ("add", np.ones((9, 1), np.int32), BAD_REQUEST, "batch-size must be <= 8"),
        ("add", np.ones((1, 1), np.int64), BAD_REQUEST, "data-type is 'INT64', but model 'add' expects 'INT32'"),
        ("add", np.ones(1, np.int32), BAD_REQUEST, "Expected [-1,-1], got [1]"),
        ("add", {"z": row(1)}, BAD_REQUEST, "unexpected inference input 'z'"),
        ("add", {}, BAD_REQUEST, "missing required input(s) ['x']"),
        ("counter", np.ones(1, np.int32), UNSUPPORTED, "decoupled"),
    ],
)
def test_bad_requests_get_tritons_statuses(client, model, inputs, statuses, words):
    error = refusal(client.infer, model, inputs)
    assert error.status() == statuses[client.protocol]
    assert words in error.message()


def test_an_unknown_output_or_version_is_refused(client):
    outputs = [client.module.InferRequestedOutput("z")]
    assert refusal(client.infer, "add", row(1), outputs=outputs).status() == BAD_REQUEST[client.protocol]
    assert refusal(client.infer, "add", row(1), model_version="2").status() == NOT_FOUND[client.protocol]


def test_statistics_and_metrics_count_requests_rows_and_batches(server, grpc):
    grpc.infer("counted", np.ones((3, 2), np.int32))
    grpc.infer("counted", row(1))
    refusal(grpc.infer, "counted", np.ones((9, 1), np.int32))
    (statistics,) = grpc.triton.get_inference_statistics("counted").model_stats
    times = statistics.inference_stats
    assert (statistics.inference_count, statistics.execution_count, times.success.count, times.fail.count) == (
        4,
        2,
        2,
        0,
    )
    assert [(each.batch_size, each.compute_infer.count) for each in statistics.batch_stats] == [(1, 1), (3, 1)]
    assert 0 < times.queue.ns + times.compute_input.ns + times.compute_infer.ns < times.success.ns
    families = text_string_to_metric_families(server.call("/metrics", address=server.metrics)[1].decode())
    assert {"model": "counted", "version": "1", "_team": 'a"b'} in [s.labels for f in families for s in f.samples]
    assert server.metric("nv_inference_count", model="counted") == 4
    assert server.metric("nv_inference_queue_duration_us", model="counted") == times.queue.ns // 1000


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_shared_memory_carries_inputs_and_outputs(client):
    key = f"/repotool_test_{os.getpid()}"
    region = shared_memory.create_shared_memory_region("data", key, 16)
    try:
        shared_memory.set_shared_memory_region(region, [row(7, 8)])
        assert "only 16 bytes" in refusal(client.triton.register_system_shared_memory, "data", key, 17).message()
        assert "is a path" in refusal(client.triton.register_system_shared_memory, "data", f"/a/..{key}", 1).message()
        client.triton.register_system_shared_memory("data", key, 16)
        x, y = client.module.InferInput("x", [1, 2], "INT32"), client.module.InferRequestedOutput("y")
        x.set_shared_memory("data", 8)
        y.set_shared_memory("data", 8, offset=8)
        client.triton.infer("add", [x], outputs=[y])
        assert shared_memory.get_contents_as_numpy(region, np.int32, [4]).tolist() == [7, 8, 8, 9]
        y.set_shared_memory("data", 8, offset=12)
        assert "Invalid offset" in refusal(client.triton.infer, "add", [x], outputs=[y]).message()
        client.triton.unregister_system_shared_memory()
        assert refusal(client.triton.infer, "add", [x]).status() == NOT_FOUND[client.protocol]
    finally:
        shared_memory.destroy_shared_memory_region(region)


def count_to(number):
    return {"x": np.array([number], np.int32)}


def test_a_stream_carries_decoupled_responses_and_survives_errors(grpc):
    with grpc.stream() as receive:
        grpc.triton.async_stream_infer("absent", grpc.inputs(count_to(1)))
        assert "unknown model" in receive().message()
        grpc.triton.async_stream_infer("counter", grpc.inputs(count_to(2)), enable_empty_final_response=True)
        results = [receive() for _ in range(3)]
    assert [result.as_numpy("y") for result in results] == [[0], [1], None]
    finals = [result.get_response().parameters["triton_final_response"].bool_param for result in results]
    assert finals == [False, False, True]


def test_a_stream_keeps_the_order_of_its_requests(grpc):
    with grpc.stream() as receive:
        grpc.triton.async_stream_infer("tiny", grpc.inputs({"x": np.ones((1, 16), np.float32)}), request_id="slow")
        grpc.triton.async_stream_infer("add", grpc.inputs({"x": row(1)}), request_id="fast")
        assert [receive().get_response().id for _ in range(2)] == ["slow", "fast"]


def test_a_header_makes_errors_end_the_stream(grpc):
    with grpc.stream(headers={"triton_grpc_error": "true"}) as receive:
        grpc.triton.async_stream_infer("absent", grpc.inputs(count_to(1)))
        assert receive().status() == NOT_FOUND["grpc"]


def test_closing_a_stream_cancels_its_request(grpc, tmp_path):
    with grpc.stream() as receive:
        parameters = {"until_cancelled": str(tmp_path / "cancelled")}
        grpc.triton.async_stream_infer("counter", grpc.inputs(count_to(1)), parameters=parameters)
        receive()
    assert wait_until((tmp_path / "cancelled").exists)


def test_generate_deduces_shapes_and_unwraps_single_values(server):
    assert server.json("/v2/models/add/generate", {"x": [1, 2]})["y"] == [2, 3]
    assert server.json("/v2/models/counter/generate", {"x": 1}) == {
        "model_name": "counter",
        "model_version": "1",
        "y": 0,
    }
    status, body = server.call("/v2/models/counter/generate", {"x": 2})
    assert status == 500 and b"exactly 1 response" in body


def test_generate_stream_sends_events_and_late_errors_in_band(server):
    status, body = server.call("/v2/models/counter/generate_stream", {"x": 2, "parameters": {"fail": True}})
    events = [json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n") if event]
    assert (status, [event.get("y", event.get("error")) for event in events]) == (200, [0, 1, "ran dry"])
    assert server.call("/v2/models/counter/generate_stream", {"x": 0, "fail": True})[0] == 500


def test_a_grpc_request_is_read_alike_whatever_came_before():
    """Many of these have the same size, and differ in one thing each."""
    chance = np.random.default_rng(0)
    for _ in range(2000):
        sizes = [(1, 3), (3, 1), (2, 2)][chance.choice(3, p=[0.8, 0.1, 0.1])]
        name, request_id = chance.choice(["ab", "ba"], p=[0.9, 0.1]), chance.choice(["", "7"], p=[0.9, 0.1])
        inputs = [{"name": f"x{n}", "datatype": "UINT8", "shape": [size]} for n, size in enumerate(sizes)]
        raw = [chance.bytes(size) for size in sizes]
        parts = [{"model_name": name, "id": request_id, "inputs": inputs}, {"raw_input_contents": raw}]
        ordered = parts if chance.random() < 0.9 else parts[::-1]
        parsed = parse_request(b"".join(service_pb2.ModelInferRequest(**each).SerializeToString() for each in ordered))
        assert (parsed.model_name, parsed.id, parsed.raw) == (name, request_id, raw)
        assert [each.shape for each in parsed.form.inputs.values()] == [(size,) for size in sizes]

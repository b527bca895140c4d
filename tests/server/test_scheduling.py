"""The dynamic batcher, ensembles and the cache, in a running server. A gate, not a sleep, keeps an instance busy."""

import socket
from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.backends import write_python_model
from tests.support.served_models import Gate, row, write_adder, write_ensemble, write_probe
from tests.support.server import running_server, wait_until

SPLIT = """
def execute(self, requests):
    for request in requests:
        sender = request.get_response_sender()
        for value in pb.get_input_tensor_by_name(request, "x").as_numpy():
            sender.send(pb.InferenceResponse([pb.Tensor("y", np.array([value]))]))
        sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
RULES = """dynamic_batching {
  preferred_batch_size: 1 priority_levels: 3 default_priority_level: 2
  priority_queue_policy { key: 3 value {
    max_queue_size: 1 default_timeout_microseconds: 600000000 allow_timeout_override: true } } }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("scheduling")
    write_probe(repository, "probe", "dynamic_batching {}")
    write_probe(repository, "rules", RULES)
    write_probe(repository, "pair", "dynamic_batching { preserve_ordering: true } instance_group { count: 2 }")
    write_adder(repository, "add1", 1)
    write_adder(repository, "add10", 10)
    write_adder(repository, "cached", 5, "response_cache { enable: true }")
    write_ensemble(repository, "chain", [("add1", "x", "a"), ("add10", "a", "y"), ("cached", "a", "z")], "yz")
    write_ensemble(repository, "nested", [("chain", "x", "a"), ("chain", "a", "y")])
    write_ensemble(repository, "fork", [("probe", "x", "y"), ("rules", "x", "z")], "yz")
    write_python_model(repository / "split", SPLIT)
    (repository / "split/config.pbtxt").write_text(
        'backend: "python" model_transaction_policy { decoupled: true } '
        'input { name: "x" data_type: TYPE_INT32 dims: -1 } output { name: "y" data_type: TYPE_INT32 dims: -1 }'
    )
    write_ensemble(repository, "each", [("split", "x", "a"), ("add10", "a", "y")], settings="")
    with running_server(repository, "--cache-config=local,size=2000", "--max-queued-size=1MiB") as running:
        yield running
        assert "Traceback" not in running.log()


def pending(server, model):
    return server.metric("nv_inference_pending_request_count", model=model)


@contextmanager
def busy(server, grpc, model, folder):
    """Hold an instance, and yield a function that sends a request and waits until it is queued."""
    gate = Gate(folder)
    held = grpc.start(model, row(0), parameters=gate.parameters)
    gate.wait_until_reached()

    def queue(x, **options):
        before = pending(server, model)
        call = grpc.start(model, x, **options)
        wait_until(lambda: pending(server, model) > before)
        return call

    try:
        yield queue
    finally:
        gate.open()
    assert held.outcome().as_numpy("y") == 0


def batch_numbers(calls):
    numbers = [call.outcome().as_numpy("run")[0, 0] for call in calls]
    return [number - min(numbers) for number in numbers]


def test_requests_batch_by_shape_and_never_overtake(server, grpc, tmp_path):
    with busy(server, grpc, "probe", tmp_path) as queue:
        calls = [queue(row(*range(length))) for length in (1, 2, 1, 1, 2, 2)]
    assert batch_numbers(calls) == [0, 1, 2, 2, 3, 3]


def test_priority_decides_the_order(server, grpc, tmp_path):
    with busy(server, grpc, "rules", tmp_path) as queue:
        calls = [queue(row(1), priority=priority) for priority in (3, 0, 1)]
    assert batch_numbers(calls) == [2, 1, 0]


def test_timeouts_and_a_full_queue_are_unavailable_while_the_instance_is_still_busy(server, grpc, tmp_path):
    with busy(server, grpc, "rules", tmp_path) as queue:
        late = grpc.start("rules", row(1), priority=3, timeout=1000).outcome()
        waiting = queue(row(2), priority=3)
        surplus = grpc.start("rules", row(3), priority=3).outcome()
    assert (late.status(), late.message()) == ("StatusCode.UNAVAILABLE", "Request timeout expired")
    assert (surplus.status(), surplus.message()) == ("StatusCode.UNAVAILABLE", "Exceeds maximum queue size")
    assert waiting.outcome().as_numpy("y") == 2
    assert server.metric("nv_inference_request_failure", model="rules", reason="REJECTED") == 1


def test_queued_bytes_are_limited(server, grpc, tmp_path):
    large = np.ones((1, 150_000), np.int32)
    with busy(server, grpc, "probe", tmp_path) as queue:
        waiting = queue(large)
        assert "--max-queued-size" in grpc.start("probe", large).outcome().message()
        assert grpc.infer("add1", large).as_numpy("y").sum() == 300_000
    assert waiting.outcome().as_numpy("y").sum() == 150_000


def test_a_cancelled_or_abandoned_request_never_runs(server, grpc, tmp_path):
    before = server.statistics("probe")["inference_count"]
    with busy(server, grpc, "probe", tmp_path) as queue:
        queue(row(1)).cancel()
        wait_until(lambda: pending(server, "probe") == 0)
        with socket.create_connection(tuple(server.http.split(":"))) as connection:
            connection.sendall(b'POST /v2/models/probe/generate HTTP/1.1\r\nContent-Length: 7\r\n\r\n{"x":1}')
            wait_until(lambda: pending(server, "probe") == 1)
        wait_until(lambda: pending(server, "probe") == 0)
    assert server.statistics("probe")["inference_count"] == before + 1
    assert server.metric("nv_inference_request_failure", model="probe", reason="CANCELED") == 2


def test_instances_run_in_parallel_and_ordering_holds_the_faster_answer_back(server, grpc, tmp_path):
    with busy(server, grpc, "pair", tmp_path):
        second = grpc.start("pair", row(2))
        wait_until(lambda: server.statistics("pair")["execution_count"] == 1)
        with pytest.raises(InferenceServerException, match="Deadline"):
            grpc.infer("pair", row(3), client_timeout=0.2)
    assert second.outcome().as_numpy("y") == 2


@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_a_broken_batch_fails_only_its_own_requests(server, grpc, tmp_path, fault):
    with busy(server, grpc, "probe", tmp_path) as queue:
        doomed = [queue(row(1), parameters={fault: True}), queue(row(2))]
        other_batch = queue(row(3, 4))
    assert [call.outcome().status() for call in doomed] == ["StatusCode.INTERNAL"] * 2
    assert other_batch.outcome().as_numpy("y").tolist() == [[3, 4]]


def test_an_ensemble_passes_tensors_between_its_members(client):
    result = client.infer("chain", np.array([[1], [2]], np.int32))
    assert (result.as_numpy("y").tolist(), result.as_numpy("z").tolist()) == ([[12], [13]], [[7], [8]])
    assert client.infer("nested", row(1)).as_numpy("y") == 23


def test_steps_that_no_requested_output_needs_are_skipped(server, grpc):
    before = server.statistics("add10")["inference_count"]
    result = grpc.infer("chain", row(1), outputs=[grpc.module.InferRequestedOutput("z")])
    assert (result.as_numpy("y"), result.as_numpy("z")) == (None, 7)
    assert server.statistics("add10")["inference_count"] == before


def test_steps_run_side_by_side(server, grpc, tmp_path):
    before = server.statistics("rules")["inference_count"]
    with busy(server, grpc, "probe", tmp_path):
        call = grpc.start("fork", row(4))
        wait_until(lambda: server.statistics("rules")["inference_count"] > before)
    assert call.outcome().as_numpy("y") == 4


def test_a_members_error_names_the_ensemble(client):
    with pytest.raises(InferenceServerException, match=r"(?s)in ensemble 'fork', .*asked to fail"):
        client.infer("fork", row(1), parameters={"raise": True})


def test_each_response_of_a_decoupled_member_goes_on_through_the_ensemble(grpc):
    with grpc.stream() as receive:
        inputs = grpc.inputs({"x": np.array([1, 2, 3], np.int32)})
        grpc.triton.async_stream_infer("each", inputs, enable_empty_final_response=True)
        answers = [receive().as_numpy("y") for _ in range(4)]
    assert [answer.tolist() for answer in answers[:3]] == [[11], [12], [13]] and answers[3] is None


def test_the_cache_answers_repeats_and_evicts_the_least_recently_used(server, grpc):
    def runs(*values):
        before = server.statistics("cached")["execution_count"]
        assert [grpc.infer("cached", row(value)).as_numpy("y") for value in values] == [value + 5 for value in values]
        return server.statistics("cached")["execution_count"] - before

    assert runs(100, 101, 102) == 3  # The cache has room for three.
    assert runs(100) == 0
    assert runs(103) == 1
    assert (runs(100), runs(101)) == (0, 1)
    assert server.metric("nv_cache_num_hits_per_model", model="cached") >= 2

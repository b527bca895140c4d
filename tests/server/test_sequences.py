"""The sequence batcher, in a running server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.backends import write_python_model
from tests.support.served_models import Client, row, write_ensemble, write_onnx
from tests.support.server import running_server, wait_until

SUM = "(int32[n, m] x, int32[n, m] total) => (int32[n, m] y, int32[n, m] next) { y = Add(x, total) next = Identity(y) }"
TENSORS = 'input { name: "x" data_type: TYPE_INT32 dims: -1 } output { name: "y" data_type: TYPE_INT32 dims: -1 } '
REPORT_CONTROLS = """
def execute(self, requests):
    read = lambda request, name: int(pb.get_input_tensor_by_name(request, name).as_numpy().item())
    ready = [read(request, "READY") for request in requests]
    reports = [[slot, *(read(each, n) for n in ("START", "END", "ID")), *ready] for slot, each in enumerate(requests)]
    return [pb.InferenceResponse([pb.Tensor("y", np.array([report], np.int32))]) for report in reports]
"""
CONTROLS = """
control_input { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
control_input { name: "END" control { kind: CONTROL_SEQUENCE_END int32_false_true: [5, 7] } }
control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
"""
PATIENT = "max_sequence_idle_microseconds: 600000000"


def write_sum(repository, name, rows, strategy, initial="zero_data: true"):
    state = f"""state {{ input_name: "total" output_name: "next" data_type: TYPE_INT32 dims: -1
        initial_state {{ name: "first" data_type: TYPE_INT32 dims: 1 {initial} }} }}"""
    instances = f"instance_group {{ kind: KIND_CPU count: {min(rows, 2)} }}"
    config = f"max_batch_size: {rows} {TENSORS} {instances} sequence_batching {{ {strategy} {state} }}"
    write_onnx(repository, name, SUM, config)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("sequences")
    write_sum(repository, "direct", 2, f"{PATIENT} direct {{}}")
    write_sum(repository, "oldest", 2, f"{PATIENT} oldest {{ max_candidate_sequences: 3 }}")
    write_sum(repository, "brief", 1, "max_sequence_idle_microseconds: 50000")
    write_sum(repository, "single", 1, PATIENT, 'data_file: "hundred"')
    (repository / "single/initial_state").mkdir()
    (repository / "single/initial_state/hundred").write_bytes(row(100).tobytes())
    write_python_model(repository / "controls", REPORT_CONTROLS)
    (repository / "controls/config.pbtxt").write_text(
        f'backend: "python" max_batch_size: 4 {TENSORS} sequence_batching {{ {PATIENT} {CONTROLS} }}'
    )
    write_ensemble(repository, "through", [("direct", "x", "y")], settings="max_batch_size: 1")
    with running_server(repository) as running:
        yield running
        assert "Traceback" not in running.log()


def step(client, model, sequence, value, start=False, end=False):
    result = client.infer(model, row(value), sequence_id=sequence, sequence_start=start, sequence_end=end)
    return result.as_numpy("y")[0].tolist()


@pytest.mark.parametrize("model", ["direct", "oldest", "through"])
def test_more_sequences_than_slots_each_keep_their_own_state(server, model):
    def run(number):
        client = Client(server, "grpc" if number % 2 else "http")
        name = number if number % 3 else f"user-{number}"
        return [step(client, model, name, number, start=n == 0, end=n == 9)[0] for n in range(10)]

    with ThreadPoolExecutor(12) as pool:
        totals = list(pool.map(run, range(1, 13)))
    assert totals == [[number * n for n in range(1, 11)] for number in range(1, 13)]


def test_a_streamed_sequence_runs_in_order_and_a_restart_resets_its_state(grpc):
    with grpc.stream() as receive:
        for n in range(6):
            flags = {"sequence_start": n in (0, 3), "sequence_end": n == 5}
            grpc.triton.async_stream_infer("single", grpc.inputs({"x": row(1)}), sequence_id=1, **flags)
        results = [receive() for _ in range(6)]
    assert [result.as_numpy("y") for result in results] == [101, 102, 103, 101, 102, 103]
    assert results[0].as_numpy("next") is None


def test_a_direct_sequence_keeps_its_row_and_empty_rows_are_not_ready(client):
    assert step(client, "controls", 11, 0, start=True) == [0, 1, 5, 11, 1]
    assert step(client, "controls", 12, 0, start=True) == [1, 1, 5, 12, 0, 1]
    assert step(client, "controls", 11, 0, end=True) == [0, 0, 7, 11, 1]
    assert step(client, "controls", 12, 0, end=True) == [1, 0, 7, 12, 0, 1]


def test_an_idle_sequence_gives_its_slot_to_the_backlog(grpc):
    step(grpc, "brief", 1, 1, start=True)
    assert step(grpc, "brief", 2, 5, start=True, end=True) == [5]
    with pytest.raises(InferenceServerException, match="must specify the START flag"):
        step(grpc, "brief", 1, 1)


def test_the_backlog_honours_timeouts_and_cancellation(server, grpc):
    step(grpc, "single", 1, 1, start=True)
    late = grpc.start("single", row(1), sequence_id=2, sequence_start=True, timeout=1000)
    assert late.outcome().status() == "StatusCode.UNAVAILABLE"
    abandoned = grpc.start("single", row(1), sequence_id=3, sequence_start=True)
    wait_until(lambda: server.metric("nv_inference_pending_request_count", model="single") == 1)
    abandoned.cancel()
    wait_until(lambda: server.metric("nv_inference_pending_request_count", model="single") == 0)
    assert step(grpc, "single", 1, 1, end=True) == [102]
    assert step(grpc, "single", 4, 7, start=True, end=True) == [107]


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (row(1), {}, "non-zero or non-empty correlation ID"),
        (row(1), {"sequence_id": 99}, "START flag"),
        (np.ones((2, 1), np.int32), {"sequence_id": 9, "sequence_start": True}, "batch-size 1"),
        (row(1), {"sequence_id": "text", "sequence_start": True}, "has a string for its correlation ID"),
    ],
)
def test_bad_sequence_requests_are_refused(client, x, options, words):
    with pytest.raises(InferenceServerException, match=words):
        client.infer("controls", x, **options)

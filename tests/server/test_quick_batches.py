"""Very small models, whose batches run on the event loop once they have been seen to be quick."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from embedded_server.backends.interface import ModelSource, Placement
from embedded_server.backends.registry import BACKENDS
from embedded_server.messages import Request
from embedded_server.scheduling.scheduler import DynamicScheduler
from embedded_server.scheduling.statistics import Statistics
from embedded_server.scheduling.worker import Worker
from repotool.config import parse_config
from tests.support.served_models import Client, write_onnx
from tests.support.server import running_server

DOUBLE = "(float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"
LOOP = """(float[n, 2] x) => (float[n, 2] y) {
    most = ReduceMax<keepdims = 0>(x) turns = Cast<to = 7>(most)
    y = Loop<body = step (int64 i, bool go, float[n, 2] a) => (bool on, float[n, 2] b) {
        on = Identity(go) b = Neg(a) }>(turns, , x) }"""
RESIZE = """(float[n, 2] x) => (float[n, 2] y) {
    scales = ReduceMax<axes = [0], keepdims = 0>(x) wide = Resize(x, , scales)
    most = ReduceMax(wide) y = Add(x, most) }"""


def config(settings="dynamic_batching {}", kind="FP32", dims=2):
    tensors = (
        f'{side} {{ name: "{n}" data_type: TYPE_{kind} dims: {dims} }}' for side, n in [("input", "x"), ("output", "y")]
    )
    return f"max_batch_size: 16 instance_group {{ kind: KIND_CPU count: 1 }} {' '.join(tensors)} {settings}"


def rows(value, count=1):
    return np.full((count, 2), value, np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("quick")
    write_onnx(repository, "double", DOUBLE, config())
    write_onnx(repository, "patient", DOUBLE, config("dynamic_batching { max_queue_delay_microseconds: 30000 }"))
    with running_server(repository) as running:
        yield running
        assert "Traceback" not in running.log()


async def threads_that_ran(folder, text, with_other=False):
    """Of each of 300 requests, sent one after another."""
    source, placement, ran = ModelSource(parse_config(text), folder, 1), Placement("instance", "CPU"), []

    def load(is_other):
        instance = BACKENDS["onnxruntime"].load(source, placement, None)
        execute = instance.execute
        instance.may_run_on_loop &= not is_other
        instance.execute = lambda requests: ran.append((is_other, threading.current_thread())) or execute(requests)
        return instance

    workers = [Worker(placement, partial(load, is_other)) for is_other in [False, True][: 1 + with_other]]
    await asyncio.gather(*(asyncio.wrap_future(each.loaded) for each in workers))
    scheduler, answers = DynamicScheduler(source.config, workers, Statistics()), asyncio.Queue()
    x = rows(2).astype(np.int32 if "INT32" in text else np.float32)
    for _ in range(300):
        scheduler.enqueue(Request("m", {"x": x}, answers.put_nowait, queued_ns=1))
        assert (await answers.get()).error is None
    scheduler.close()
    await asyncio.gather(*(asyncio.wrap_future(each.close()) for each in workers))
    return ran


@pytest.mark.parametrize(
    ("graph", "text", "runs_on_loop"),
    [
        (DOUBLE, config(), True),
        (LOOP, config(), False),
        (DOUBLE.replace("float", "int32"), config(kind="INT32"), True),
        (RESIZE, config(), False),
        (DOUBLE.replace("2", "m"), config(dims=-1), False),
    ],
)
def test_only_a_model_that_no_request_can_slow_runs_on_the_loop(tmp_path, graph, text, runs_on_loop):
    write_onnx(tmp_path, "m", graph, text)
    ran = asyncio.run(threads_that_ran(tmp_path / "m", text))
    assert ran[0][1] is not threading.current_thread()
    assert ((False, threading.current_thread()) in ran) is runs_on_loop


def test_an_instance_that_forbids_it_keeps_to_its_thread(tmp_path):
    """As one on a GPU does, beside one on the CPU."""
    write_onnx(tmp_path, "m", DOUBLE, config())
    ran = asyncio.run(threads_that_ran(tmp_path / "m", config(), with_other=True))
    assert {is_other for is_other, thread in ran if thread is threading.current_thread()} == {False}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_requests_of_every_size_get_their_own_answers(server, protocol):
    def send(number):
        client = Client(server, protocol)
        for turn in range(100):
            x = rows(1000 * number + turn, 1 + (number + turn) % 16)
            np.testing.assert_array_equal(client.infer("double", x).as_numpy("y"), 2 * x)
        client.triton.close()

    before = server.statistics("double")["inference_stats"]["success"]["count"]
    with ThreadPoolExecutor(8) as clients:
        list(clients.map(send, range(8)))
    assert server.statistics("double")["inference_stats"]["success"]["count"] - before == 800


def test_a_queue_delay_is_still_waited_out(grpc):
    for _ in range(30):
        grpc.infer("patient", rows(1, 16))
    started = time.monotonic()
    grpc.infer("patient", rows(1))
    assert time.monotonic() - started >= 0.03


def test_a_repeated_form_keeps_its_verdict(client):
    for _ in range(2):
        for _ in range(2):
            with pytest.raises(InferenceServerException, match="batch-size must be <= 16"):
                client.infer("double", rows(1, 17))
        assert client.infer("double", rows(1, 3)).as_numpy("y").shape == (3, 2)

"""Python models, each in a real process."""

import json
import logging
import os
import signal
import subprocess
import sys
import tarfile

import numpy as np
import psutil
import pytest
from prometheus_client import generate_latest

from embedded_server.backends.registry import find_backend
from embedded_server.errors import ErrorStatus, ServerError
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from tests.support.backends import LoneHost, loaded, request_for, source_of, write_python_model
from tests.support.server import wait_until

CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_INT64 dims: -1 } output { name: "y" data_type: TYPE_INT64 dims: -1 }"""
DECOUPLED = CONFIG + " model_transaction_policy { decoupled: true }"
HELPERS = """
def x(request): return pb.get_input_tensor_by_name(request, "x").as_numpy()
def y(*values): return pb.InferenceResponse([pb.Tensor("y", np.array(values))])
def report(value): return pb.InferenceResponse([pb.Tensor("y", np.array([json.dumps(value)], object))])
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
"""
# The request's parameter `code` is what the model does with it, so that one process can serve many cases.
SCRIPTED = """
def execute(self, requests):
    scope = {**globals(), "self": self, "requests": requests, "request": requests[0], "result": None}
    exec(json.loads(requests[0].parameters())["code"], scope)
    result = scope["result"]
    scope.clear()
    return result
"""


def python_model(folder, methods, config=CONFIG, head=""):
    write_python_model(folder / "model", methods, HELPERS + head)
    return source_of(folder / "model", config)


class Scripted:
    def __init__(self, source, instance, host):
        self.source, self.instance, self.host = source, instance, host

    def request(self, code, inputs=None, **fields):
        fields["parameters"] = {"code": code, **fields.get("parameters", {})}
        return request_for(self.source, fields=fields, **(inputs or {"x": [0]}))

    def run(self, code, inputs=None, **fields):
        return self.instance.execute([self.request(code, inputs, **fields)]).responses[0]

    def evaluate(self, expression, inputs=None, **fields):
        response = self.run(f"result = [report({expression})]", inputs, **fields)
        assert response.error is None
        return json.loads(response.outputs["y"][0])


def scripted_model(folder, config):
    source, host = python_model(folder, SCRIPTED, config), LoneHost()
    with loaded(source, host=host) as instance:
        yield Scripted(source, instance, host)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    yield from scripted_model(tmp_path_factory.mktemp("plain"), CONFIG)


@pytest.fixture(scope="module")
def decoupled(tmp_path_factory):
    yield from scripted_model(tmp_path_factory.mktemp("decoupled"), DECOUPLED)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("datatype", DataType)
@pytest.mark.parametrize("shape", [(3, 1), (0, 2), (300, 700)])
def test_every_type_and_size_crosses_both_ways(model, datatype, shape):
    numbers = np.arange(np.prod(shape)).reshape(shape) % 100
    sent = numbers.astype("S").astype(object) if datatype is DataType.BYTES else numbers.astype(datatype.dtype)
    code = "x(request)[...] = x(request); result = [pb.InferenceResponse([pb.Tensor('y', x(request).T)])]"
    received = model.run(code, {"x": sent}).outputs["y"]
    assert received.dtype == sent.dtype
    assert np.array_equal(received, sent.T)


def test_a_batch_of_more_tensors_than_one_system_call_takes(model):
    requests = [model.request("result = [y(*x(each)) for each in requests]", {"x": [n]}) for n in range(1500)]
    responses = model.instance.execute(requests).responses
    assert [response.outputs["y"][0] for response in responses] == list(range(1500))


def test_a_request_shows_what_the_client_sent(model):
    seen = model.evaluate(
        "[request.request_id(), request.correlation_id(), request.flags(), request.timeout(), "
        "json.loads(request.parameters())['k'], sorted(request.requested_output_names()), "
        "pb.get_input_tensor_by_name(request, 'absent'), request.inputs()[0].shape()]",
        id="r1",
        sequence_id="s",
        sequence_end=True,
        timeout_us=5,
        parameters={"k": True},
    )
    assert seen == ["r1", "s", 2, 5, True, ["y"], None, [1]]


def test_strings_may_be_text_bytes_or_numbers(model):
    code = "result = [pb.InferenceResponse([pb.Tensor('y', np.array(['é', b'\\xff\\0', 7], object))], None, {'k': 1})]"
    response = model.run(code)
    assert response.outputs["y"].tolist() == ["é".encode(), b"\xff\0", b"7"]
    assert response.parameters == {"k": 1}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ValueError('boom')", "ValueError: boom\n\nAt:\n"),
        ("raise pb.TritonModelException('boom')", "model.py("),
        ("sys.exit(1)", "SystemExit"),
        ("result = []", "Number of InferenceResponse objects"),
        ("result = y(1)", "Expected a list"),
        ("result = [1]", "Expected an 'InferenceResponse'"),
        ("pb.Tensor('y', np.array(['a']))", "dtype=np.object_"),
        ("pb.Tensor('y', [1])", "TypeError"),
        ("pb.InferenceResponse(error='text')", "TypeError"),
        ("pb.TritonError(ValueError())", "TypeError"),
        ("pb.InferenceResponse([None])", "should not be empty"),
    ],
)
def test_a_fault_in_the_model_fails_its_batch_and_keeps_the_process(model, code, cause):
    pid = model.evaluate("os.getpid()")
    error = model.run(code).error
    assert error.status is ErrorStatus.INTERNAL
    assert cause in error.cause
    assert model.evaluate("os.getpid()") == pid


@pytest.mark.parametrize("status", ErrorStatus)
def test_an_error_code_reaches_only_its_own_request(model, status):
    code = f"result = [pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.{status.name})), y(1)]"
    failed, served = model.instance.execute([model.request(code), model.request(code)]).responses
    assert (failed.error.status, failed.error.cause, served.error) == (status, "no", None)


def test_a_model_that_is_not_decoupled_may_use_its_sender_once(model):
    assert model.run("request.get_response_sender().send(y(4), FINAL)") is None
    assert [response.outputs["y"].tolist() for response in model.host.responses()] == [[4]]
    assert model.run("request.get_response_sender().send(y(4))") is None
    assert "Non-decoupled" in model.host.responses()[0].error.cause


def test_a_forgotten_request_gets_an_error(model):
    assert model.run("pass") is None
    assert "neither returned a response nor sent one" in model.host.responses()[0].error.cause


def test_dlpack_in_both_forms(model):
    code = """
capsule = pb.Tensor.from_dlpack("a", request.inputs()[0].to_dlpack())
result = [pb.InferenceResponse([pb.Tensor.from_dlpack("y", np.from_dlpack(capsule) + 1)])]"""
    assert model.run(code, {"x": [1, 2]}).outputs["y"].tolist() == [2, 3]


def test_dlpack_with_pytorch_and_bf16(model):
    pytest.importorskip("torch")
    code = """
from torch.utils.dlpack import from_dlpack, to_dlpack
doubled = from_dlpack(request.inputs()[0].to_dlpack()) * 2
result = [pb.InferenceResponse([pb.Tensor.from_dlpack("y", to_dlpack(doubled))])]"""
    for dtype in (np.dtype("float32"), DataType.BF16.dtype):
        doubled = model.run(code, {"x": np.array([1, 2], dtype)}).outputs["y"]
        assert (doubled.dtype, doubled.tolist()) == (dtype, [2, 4])


def test_the_logger_and_print(tmp_path, caplog, capfd):
    source = python_model(tmp_path, "def finalize(self): print('printed'); pb.Logger.log_warn('100% logged')")
    with loaded(source):
        pass
    assert ("embedded_server.models", logging.WARNING, "model_0: 100% logged") in caplog.record_tuples
    assert "printed" in capfd.readouterr().out


def test_metrics_are_shared_by_instances_and_leave_with_the_last(tmp_path):
    methods = """
    def initialize(self, args):
        self.seen = pb.MetricFamily("seen", "Requests.", pb.MetricFamily.COUNTER).Metric(labels={"model": "m"})
        self.sizes = pb.MetricFamily("sizes", "Sizes.", pb.MetricFamily.HISTOGRAM).Metric(buckets=[1, 5])
    def execute(self, requests):
        self.seen.increment(1)
        self.sizes.observe(x(requests[0])[0])
        return [y(int(self.seen.value()))]
    """
    source, host = python_model(tmp_path, methods), LoneHost()
    with loaded(source, host=host) as first, loaded(source, host=host) as second:
        first.execute([request_for(source, x=[1])])
        assert second.execute([request_for(source, x=[3])]).responses[0].outputs["y"] == 2
        lines = generate_latest(host.metrics).decode().splitlines()
    assert {'seen{model="m"} 2.0', 'sizes_bucket{le="1"} 1.0', 'sizes_bucket{le="5"} 2.0'} <= set(lines)
    assert generate_latest(host.metrics) == b""


def test_arguments_and_sibling_imports_and_no_files_left_behind(tmp_path):
    methods = """
    def initialize(self, args): self.args = args
    def execute(self, requests):
        return [report([self.args, pb.get_model_dir(), analyzer.WHERE, shared.WHERE, near.WHERE, sys.argv[1:]])]
    """
    source = python_model(tmp_path, methods, head="import analyzer, shared\nfrom . import near")
    for file in ("1/analyzer.py", "shared.py", "1/near.py"):
        (source.folder / file).write_text(f"WHERE = {file!r}")
    before = sorted(tmp_path.rglob("*"))
    with loaded(source) as instance:
        args, *rest = json.loads(instance.execute([request_for(source, x=[0])]).responses[0].outputs["y"][0])
    assert rest == [str(source.version_folder), "1/analyzer.py", "shared.py", "1/near.py", []]
    assert json.loads(args.pop("model_config"))["input"][0]["dims"] == [-1]
    assert args == {
        "model_instance_kind": "CPU",
        "model_instance_name": "model_0",
        "model_instance_device_id": "0",
        "model_repository": str(source.folder),
        "model_version": "1",
        "model_name": "model",
    }
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ("import absent_package", "No module named 'absent_package'"),
        (
            "def initialize(self, args): raise KeyError('key')",
            r"KeyError: 'key'\s+At:\s+\S+model.py\(\d+\): initialize",
        ),
        ("def initialize(self, args): os._exit(3)", r"exited \(3\) while it loaded"),
        ("", "defines no class TritonPythonModel"),
    ],
)
def test_a_model_that_cannot_start_says_why_and_leaves_no_process(tmp_path, methods, cause):
    source = python_model(tmp_path, methods)
    if not methods:
        (source.version_folder / "model.py").write_text("")
    before = psutil.Process().children()
    with pytest.raises(RepotoolError, match=cause), loaded(source):
        pass
    assert psutil.Process().children() == before


def test_auto_complete_config_adds_to_the_config_and_may_not_contradict_it(tmp_path):
    methods = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [4], "optional": False})
        config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [-1]})
        config.set_max_batch_size(8)
        config.set_dynamic_batching()
        config.set_model_transaction_policy({"decoupled": True})
        return config
    """
    source = python_model(tmp_path, methods, 'backend: "python" input { name: "x" }')
    config = find_backend(source.config).complete_config(source)
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (8, [4], [-1])
    assert config.HasField("dynamic_batching")
    assert config.model_transaction_policy.decoupled
    source = source_of(source.folder, 'backend: "python" input { name: "x" dims: 5 }')
    with pytest.raises(RepotoolError, match=r"dims of input 'x' as \[5\]"):
        find_backend(source.config).complete_config(source)


def test_a_decoupled_model_answers_from_a_thread_after_execute_returns(decoupled):
    code = """
def work(sender, y=y, FINAL=FINAL):
    for n in range(3): sender.send(y(n))
    sender.send(flags=FINAL)
threading.Timer(0.05, work, [request.get_response_sender()]).start()"""
    assert decoupled.run(code) is None
    assert [each.outputs.get("y", "empty") for each in decoupled.host.responses()] == [0, 1, 2, "empty"]


def test_an_exception_ends_a_stream_once(decoupled):
    decoupled.run("request.get_response_sender().send(y(1)); raise ValueError('late')")
    first, last = decoupled.host.responses()
    assert first.outputs["y"] == 1
    assert "late" in last.error.cause
    decoupled.run("sender = request.get_response_sender(); sender.send(y(1), FINAL); sender.send(y(2))")
    decoupled.run("request.get_response_sender().send(y(3), FINAL)")
    assert [decoupled.host.responses()[0].outputs["y"] for _ in range(2)] == [1, 3]


@pytest.mark.parametrize("early", [True, False])
def test_cancellation_reaches_the_model(decoupled, early):
    request = decoupled.request("""
def work(sender, y=y, FINAL=FINAL, time=time):
    while not sender.is_cancelled(): time.sleep(0.01)
    sender.send(y(9), FINAL)
threading.Thread(target=work, args=[request.get_response_sender()]).start()""")
    request.cancelled = early
    decoupled.instance.execute([request])
    request.cancel()
    assert decoupled.host.responses()[0].outputs["y"] == 9


def test_async_execute(tmp_path):
    source = python_model(tmp_path, "async def execute(self, requests): return [y(x(each)[0]) for each in requests]")
    with loaded(source) as instance:
        assert instance.execute([request_for(source, x=[6])]).responses[0].outputs["y"] == 6


def test_async_execute_of_a_decoupled_model_overlaps_batches(tmp_path):
    methods = """
    second_arrived = asyncio.Event()
    async def execute(self, requests):
        if x(requests[0]) == 1:
            await self.second_arrived.wait()
            raise ValueError("first")
        requests[0].get_response_sender().send(y(2), FINAL)
        self.second_arrived.set()
    """
    source, host = python_model(tmp_path, methods, DECOUPLED, "import asyncio"), LoneHost()
    with loaded(source, host=host) as instance:
        for number in (1, 2):
            instance.execute([request_for(source, x=[number])])
        assert host.responses()[0].outputs["y"] == 2
        assert "ValueError: first" in host.responses()[0].error.cause


def test_an_iterative_sequence_is_run_again_until_it_is_released(tmp_path):
    config = """ sequence_batching { iterative_sequence: true
        control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } } }"""
    methods = """
    def execute(self, requests):
        request, = requests
        if pb.get_input_tensor_by_name(request, "start").as_numpy()[0]:
            self.left = x(request)[0]
        self.left -= 1
        request.get_response_sender().send(y(self.left, request.flags()), 0 if self.left else FINAL)
        if self.left:
            request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
    """
    source, host = python_model(tmp_path, methods, DECOUPLED + config), LoneHost()
    with loaded(source, host=host) as instance:
        instance.execute([request_for(source, fields={"sequence_start": True}, x=[3], start=[1])])
        assert [each.outputs["y"].tolist() for each in host.responses()] == [[2, 1], [1, 0], [0, 0]]


def test_a_crash_fails_the_batch_that_it_held_and_ends_what_the_model_started(model):
    pid, child = model.evaluate("[os.getpid(), os.fork() or time.sleep(100)]")
    assert "killed by signal 9" in model.run("os.kill(os.getpid(), 9)").error.cause
    assert model.evaluate("os.getpid()") != pid
    wait_until(lambda: is_gone(child))


def test_an_idle_process_that_is_killed_costs_no_request(model):
    pid = model.evaluate("os.getpid()")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(pid))
    assert model.evaluate("os.getpid()") != pid


def test_a_crash_ends_the_open_streams(decoupled):
    decoupled.run("self.kept = request.get_response_sender(); self.kept.send(y(os.getpid()))")
    os.kill(decoupled.host.sent.get(timeout=60)[1].outputs["y"][0], signal.SIGKILL)
    assert "killed by signal 9" in decoupled.host.responses()[0].error.cause


def test_a_restart_that_fails_refuses_requests_and_is_tried_again(tmp_path):
    source = python_model(tmp_path, "def execute(self, requests): return [y(1)] if x(requests[0]) else os._exit(1)")
    file = source.version_folder / "model.py"
    code = file.read_text()

    def is_served():
        try:
            return instance.execute([request_for(source, x=[1])]).responses[0].error is None
        except ServerError:
            return False

    with loaded(source) as instance:
        file.write_text("raise OSError('weights are gone')")
        assert instance.execute([request_for(source, x=[0])]).responses[0].error
        with pytest.raises(ServerError, match="weights are gone") as refusal:
            instance.execute([request_for(source, x=[1])])
        assert refusal.value.status is ErrorStatus.UNAVAILABLE
        file.write_text(code)
        wait_until(is_served)


def test_the_process_outlives_sigterm(model):
    pid = model.evaluate("os.getpid()")
    os.kill(pid, signal.SIGTERM)
    assert model.evaluate("os.getpid()") == pid


def test_a_busy_process_dies_with_the_server(tmp_path):
    source = python_model(tmp_path, "def initialize(self, args): print(os.getpid()); 9 ** 9 ** 9")  # Holds the GIL.
    script = f"""
from pathlib import Path
from tests.support.backends import loaded, source_of
with loaded(source_of(Path({str(source.folder)!r}), {CONFIG!r})): pass"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as server:
        pid = int(server.stdout.readline())
        server.kill()
    wait_until(lambda: is_gone(pid))


def test_a_packed_environment_supplies_the_interpreter_and_an_absent_one_is_reported(tmp_path, caplog):
    config = (
        CONFIG + ' parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/e.tgz" } }'
    )
    source = python_model(tmp_path, "def execute(self, requests): return [y(int(os.getenv('PACKED', 0)))]", config)

    def is_packed():
        with loaded(source) as instance:
            return instance.execute([request_for(source, x=[0])]).responses[0].outputs["y"][0]

    assert not is_packed()
    assert "EXECUTION_ENV_PATH" in caplog.text
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPACKED=1 exec "{sys.executable}" "$@"')
    python.chmod(0o755)
    with tarfile.open(source.folder / "e.tgz", "w:gz") as archive:
        archive.add(python, "bin/python")
    assert is_packed()

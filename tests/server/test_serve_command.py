"""Starting and stopping."""

import signal
import socket
import subprocess

import psutil
import pytest

from benchmarks.workloads import write_workload
from tests.support.cli import free_port, program_or_skip, run_repotool
from tests.support.served_models import Client, Gate, row, write_adder, write_probe
from tests.support.server import running_server, wait_until


def serve(*arguments, **ports):
    ports = {name: ports.get(name) or free_port() for name in ("http", "grpc", "metrics")}
    return run_repotool("serve", *arguments, *[f"--{name}-port={port}" for name, port in ports.items()], timeout=60)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_port_in_use_gets_one_clear_message(tmp_path, protocol):
    write_adder(tmp_path, "add", 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = serve(tmp_path, **{protocol: port})
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == (
        f"error: Port {port} on 127.0.0.1 is already in use.\n"
        f"Stop the program that has it, or choose another with --{protocol}-port.\n"
    )


def test_a_missing_repository_is_named(tmp_path):
    result = serve(tmp_path / "absent")
    assert result.returncode == 2 and "absent" in result.stderr


def test_a_broken_model_stops_the_start_unless_told_otherwise(tmp_path):
    write_adder(tmp_path, "good", 1)
    write_adder(tmp_path, "bad", 1, "dynamic_batching { preferred_batch_size: 99 }")
    result = serve(tmp_path)
    assert result.returncode == 2 and "bad/config.pbtxt" in result.stderr and "Could not load 'bad'" in result.stderr
    with running_server(tmp_path, "--exit-on-error=false") as server:
        assert [server.call(f"/v2/models/{name}/ready")[0] for name in ("good", "bad")] == [200, 400]


def test_a_gpu_model_without_a_gpu_points_to_the_flag(tmp_path):
    write_probe(tmp_path, "probe", "instance_group { kind: KIND_GPU }")
    result = serve(tmp_path)
    assert result.returncode == 2 and "--device cpu" in result.stderr


def test_one_models_folder_is_served_on_loopback_only(tmp_path):
    write_adder(tmp_path, "add", 1)
    write_adder(tmp_path, "other", 1)
    with running_server(tmp_path / "add") as server:
        assert [entry["name"] for entry in server.json("/v2/repository/index", {"ready": True})] == ["add"]
        listening = [each for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip.removeprefix("::ffff:") for each in listening] == ["127.0.0.1"] * 3


def test_sigterm_answers_what_it_holds_and_refuses_the_rest(tmp_path):
    repository, gate = tmp_path / "repository", Gate(tmp_path)
    write_probe(repository, "probe", "dynamic_batching { preferred_batch_size: 1 }")
    write_adder(repository, "patient", 1, "dynamic_batching { max_queue_delay_microseconds: 600000000 }")
    with running_server(repository) as server:
        client, children = Client(server, "grpc"), psutil.Process(server.process.pid).children()
        calls = [client.start(model, row(1), parameters=gate.parameters) for model in ("probe", "probe", "patient")]
        gate.wait_until_reached()
        wait_until(lambda: server.metric("nv_inference_pending_request_count") == 2)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.call("/v2/health/ready")[0] == 400)
        assert server.call("/v2/models/probe/generate", {"x": 1})[0] == 503
        gate.open()
        assert [call.outcome().as_numpy("y") for call in calls] == [1, 1, 2]
        assert server.process.wait(60) == 0
        assert children and all(map(is_gone, children))


def test_a_model_that_hangs_cannot_outlast_the_exit_timeout(tmp_path):
    repository, gate = tmp_path / "repository", Gate(tmp_path)
    write_probe(repository, "probe")
    with running_server(repository, "--exit-timeout-secs=0.2") as server:
        client, children = Client(server, "grpc"), psutil.Process(server.process.pid).children()
        call = client.start("probe", row(1), parameters=gate.parameters)
        gate.wait_until_reached()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
        assert call.outcome().status() in ("StatusCode.UNAVAILABLE", "StatusCode.INTERNAL")
        wait_until(lambda: all(map(is_gone, children)))


def test_it_can_exit_with_its_parent(tmp_path):
    write_adder(tmp_path, "add", 1)
    with running_server(tmp_path) as server:
        server.process.stdin.close()
        assert server.process.wait(60) == 0


@pytest.mark.integration
@pytest.mark.parametrize(
    "options", [["-i", "http"], ["-i", "grpc"], ["-i", "grpc", "--streaming"], ["--shared-memory", "system"]]
)
def test_perf_analyzer_works_unchanged(tmp_path, options):
    program = program_or_skip("perf_analyzer")
    write_workload(tmp_path, "tiny")
    with running_server(tmp_path, "--allow-client-shm=true") as server:
        url = server.grpc if "grpc" in options else server.http
        load = ["-m", "tiny", "-u", url, "-s", "999", "-p", "300", "--concurrency-range", "4"]
        result = subprocess.run([program, *load, *options], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Execution count" in result.stdout and "Throughput" in result.stdout

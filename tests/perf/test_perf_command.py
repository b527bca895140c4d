import asyncio
import csv
import json
import signal
import ssl
import subprocess
import threading
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from perf.clients import open_client
from perf.clients.base import InferRequest, StuckModelError
from perf.endpoint import Tls, parse_endpoint
from tests.support.backends import write_python_model
from tests.support.cli import REPOTOOL, program_or_skip, run_repotool
from tests.support.server import running_server, wait_until
from tests.support.sleepy_models import TENSORS, write_sleepy

PROTOCOLS = ["http", "grpc"]


def write_picky(repository, name, condition, config=""):
    """Fails the requests for which `condition` holds."""
    write_python_model(
        repository / name,
        f"""
        count, open = 0, set()

        def execute(self, requests):
            return [self.answer(request) for request in requests]

        def answer(self, request):
            x = pb.get_input_tensor_by_name(request, "x").as_numpy()
            self.count += 1
            refused = {condition}
            (self.open.discard if request.flags() & 2 else self.open.add)(request.correlation_id())
            if refused:
                return pb.InferenceResponse(error=pb.TritonError("refused on purpose"))
            return pb.InferenceResponse([pb.Tensor("y", x)])
        """,
    )
    (repository / name / "config.pbtxt").write_text(f'backend: "python" max_batch_size: 4 {TENSORS} {config}')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_sleepy(repository, config="dynamic_batching {}")
    write_sleepy(repository, "serial")
    write_sleepy(repository, "slow", batch_ms=1000)
    write_picky(repository, "settling", "time.sleep(0.25 if self.count < 7 else 0.005)")
    write_picky(repository, "flaky", "self.count % 10 == 0")
    write_picky(repository, "sevens", "(x != 7).any() or len(x) != 2")
    write_picky(
        repository,
        "stateful",
        "bool(request.flags() & 1) == (request.correlation_id() in self.open)",
        "sequence_batching { oldest { max_candidate_sequences: 4 } }",
    )
    with running_server(repository, "--allow-client-shm=true") as running:
        yield running


def perf(server, model, *flags, protocol="http", status=0):
    url = getattr(server, protocol)
    run = run_repotool("perf", model, "--url", url, "--protocol", protocol, "--format", "json", *flags)
    assert run.returncode == status, run.stderr + run.stdout
    return json.loads(run.stdout)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_open_loop_sends_its_schedule_and_reports_the_servers_side(server, protocol):
    result = perf(server, "sleepy", "--rate", "150", "--duration", "1s", "--warmup", "0s", protocol=protocol)
    side = result["server"]["sleepy"]
    assert (result["offered_rps"], result["errors"], result["samples"], side["requests"]) == (150, 0, 150, 150)
    assert 20 <= result["latency_ms"]["p50"] <= result["latency_ms"]["p95"] <= result["latency_ms"]["p99"]
    assert side["mean_batch_size"] > 1
    assert side["compute_ms"] >= 20
    assert "Too few samples: the run has 150, and p95 needs 200, p99 needs 1,000." in result["inconclusive"]


def test_overload_shows_as_latency_where_a_closed_loop_would_hide_it(server):
    result = perf(
        server, "serial", "--rate", "100", "--duration", "1s", "--slo-p95", "100ms", "--processes", "2", status=1
    )
    assert (result["overloaded"], result["verdict"], result["generator"]["processes"]) == (True, "missed", 2)
    assert result["throughput_rps"] <= 51
    assert result["latency_ms"]["p95"] > 700


def test_a_stall_shows_in_the_percentiles(server):
    before = server.statistics("sleepy")["inference_count"]
    command = [*REPOTOOL, "perf", "sleepy", "-u", server.http, "--rate", "50", "--duration", "4s", "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        wait_until(lambda: server.statistics("sleepy")["inference_count"] > before + 30)
        server.process.send_signal(signal.SIGSTOP)
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        server.process.send_signal(signal.SIGCONT)
        result = json.load(process.stdout)
    assert result["latency_ms"]["p95"] > 600


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_failed_requests_are_counted_and_fail_the_command(server, protocol):
    result = perf(server, "flaky", "--rate", "100", "--duration", "0.5s", "--warmup", "0s", protocol=protocol, status=1)
    assert result["errors"] == 5
    assert "refused on purpose" in next(iter(result["error_messages"]))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_real_inputs_arrive_whole_through_shared_memory(server, protocol, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.full((5, 4), 7, np.float32))
    flags = ["--input-data", tmp_path / "inputs.npz", "--batch-size", "2", "--shared-memory", "--duration", "0.3s"]
    assert perf(server, "sevens", *flags, protocol=protocol)["samples"] > 0
    assert server.json("/v2/systemsharedmemory/status") == []


def test_sequences_start_and_end_in_order_across_runs(server):
    flags = ["--concurrency", "2,8", "--sequence-length", "7", "--duration", "0.4s"]
    assert [run["errors"] for run in perf(server, "stateful", *flags)["runs"]] == [0, 0]


def test_a_range_of_rates_gives_a_table_and_a_csv(server, tmp_path):
    flags = ["--rate", "20:40:20", "--arrivals", "constant", "--duration", "0.5s", "--csv", tmp_path / "runs.csv"]
    assert "40.0/s" in run_repotool("perf", "sleepy", "-u", server.http, *flags).stdout
    rows = list(csv.DictReader((tmp_path / "runs.csv").read_text().splitlines()))
    assert [(row["offered_rps"], row["gpu_memory_mib"] == "0") for row in rows] == [("20.0", False), ("40.0", False)]


def test_the_search_finds_a_rate_below_the_capacity(server):
    result = perf(server, "sleepy", "--slo-p50", "200ms", "--duration", "2s")
    assert 50 < result["max_rate_rps"] < 8 / 0.020
    assert result["latency_ms"]["p50"] <= 200


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["sevens"], "refused a trial request"),
        (["absent"], "does not serve 'absent'"),
        (["slepy"], "Did you mean 'sleepy'"),
        (["sleepy", "--batch-size", "9"], "Use at most 8"),
        (["sleepy", "--duration", "5"], "ambiguous"),
        (["sleepy", "--rate", "5", "--concurrency", "5"], "either a rate or a concurrency"),
        (["sleepy", "--protocol", "grpc"], "No gRPC answer"),
        (["sleepy", "--url", "CLOSED"], "No HTTP answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_run_gets_one_message(server, closed_port, arguments, said):
    arguments = [f"127.0.0.1:{closed_port}" if each == "CLOSED" else each for each in arguments]
    run = run_repotool("perf", "--url", server.http, *arguments)
    assert (run.returncode, run.stdout) == (2, "")
    assert said in run.stderr


def test_the_generator_ends_when_perf_is_killed(server):
    with subprocess.Popen(
        [*REPOTOOL, "perf", "sleepy", "-u", server.http, "--rate", "20", "--duration", "60s"]
    ) as process:
        before = server.statistics("sleepy")["inference_count"]
        wait_until(lambda: server.statistics("sleepy")["inference_count"] > before + 5)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert workers
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers), 20)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_headers_and_tls_reach_a_proxy(server, protocol, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program_or_skip("openssl"), *request.split(), "-keyout", key, "-out", certificate], capture_output=True
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    context.set_alpn_protocols(["h2"])
    seen = bytearray()

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                seen.extend(data)
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(*getattr(server, protocol).split(":"))
        await asyncio.gather(pipe(reader, upstream_writer), pipe(upstream_reader, writer))

    loop = asyncio.new_event_loop()
    proxy = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    url = f"{protocol}s://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    arguments = ["perf", "sleepy", "--url", url, "--duration", "0.2s", "--header", "X-Team: ranking"]
    try:
        assert run_repotool(*arguments).returncode == 2, "an unknown authority must not be trusted"
        assert run_repotool(*arguments, "--tls-ca", certificate).returncode == 0
    finally:
        loop.call_soon_threadsafe(loop.stop)
    assert b"ranking" in seen


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_model_that_gives_no_answer_is_blamed_and_not_the_port(server, protocol):
    endpoint = parse_endpoint(f"{protocol}://{getattr(server, protocol)}", None, [], Tls())
    with closing(open_client(endpoint)) as client, pytest.raises(StuckModelError, match="'slow' gave no answer"):
        client.infer(InferRequest("slow", {"x": np.ones((1, 4), np.float32)}), timeout=0.2)


def test_a_run_whose_latency_falls_gives_no_verdict(server):
    result = perf(server, "settling", "--concurrency=1", "--duration=4s", "--warmup=0s", "--slo-p50=5s", status=3)
    assert any(doubt.startswith("Latency fell") for doubt in result["inconclusive"])

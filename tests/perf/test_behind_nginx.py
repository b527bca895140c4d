"""`perf` and `gate` through a real nginx, in front of a real Triton."""

import json
import os
import socket
import subprocess
from contextlib import closing, contextmanager

import numpy as np
import pytest

from perf.clients import open_client
from perf.clients.base import InferRequest
from perf.endpoint import Tls, parse_endpoint
from tests.support.cli import free_port, program_or_skip, run_repotool
from tests.support.gated_models import having, run_for_json, write_formula
from tests.support.server import running_server, wait_until
from tests.support.timed_streams import write_timed_model

pytestmark = pytest.mark.integration
HTTP = "location / { proxy_pass http://http; proxy_http_version 1.1; }"
GRPC = "location / { grpc_pass grpc://grpc; }"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    command, repository = [program_or_skip("tritonserver")], tmp_path_factory.mktemp("models")
    write_formula(repository, "x * 2", config="dynamic_batching { max_queue_delay_microseconds: 5000 }")
    run_repotool("golden", "record", repository, check=True)
    with running_server(write_timed_model(repository), command=command) as server:
        yield server


@pytest.fixture
def nginx(triton, tmp_path):
    @contextmanager
    def running(*servers, listen=""):
        port = free_port()
        folders = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        blocks = "".join(f"server {{ listen 127.0.0.1:{port} {listen}; {each} }}" for each in servers)
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid pid; error_log stderr; events {{}} http {{ access_log off; {folders} "
            f"upstream http {{ server {triton.http}; }} upstream grpc {{ server {triton.grpc}; }} {blocks} }}"
        )

        def listens():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        with subprocess.Popen([program_or_skip("nginx"), "-p", tmp_path, "-c", "nginx.conf"]) as process:
            try:
                wait_until(listens)
                yield f"127.0.0.1:{port}"
            finally:
                process.terminate()

    return running


def perf(url, *flags, model="m", **options):
    load = ["--concurrency", 2, "--duration", "0.3s", "--warmup", "0s", "--format", "json"]
    return run_repotool("perf", model, "--url", url, *load, *flags, **options)


def assert_passes(process):
    assert process.returncode == 0, process.stderr + process.stdout
    assert json.loads(process.stdout)["runs"][0]["throughput_rps"] > 0


def gate(triton, url, *flags):
    return run_for_json("gate", triton.repository / "m", "--target", url, *flags)


def test_a_renewed_connection_fails_no_request(nginx, triton):
    request = InferRequest("m", {"x": np.ones((1, 2), np.float32)})
    with nginx(f"keepalive_requests 20; {GRPC}", listen="http2") as address:
        with closing(open_client(parse_endpoint(f"grpc://{address}", None, [], Tls()))) as client:
            assert {answer.error for _ in range(20) for answer in client.exchange([request] * 16)} == {None}
        assert gate(triton, f"grpc://{address}")[0] == 0
        assert_passes(perf(f"grpc://{address}", "--concurrency", 32, "--output-tokens", 1, model="timed"))


def test_a_virtual_host_is_chosen_over_grpc(nginx):
    with nginx("return 404;", f"server_name models.test; {GRPC}", listen="http2") as address:
        assert perf(f"grpc://{address}").returncode == 2
        assert_passes(perf(f"grpc://{address}", "-H", "Host: models.test"))


def test_a_query_string_is_sent(nginx):
    with nginx(f"if ($arg_key != 7) {{ return 401; }} {HTTP}") as address:
        assert_passes(perf(f"http://{address}?key=7"))


def test_an_answer_may_end_with_its_connection(nginx):
    unknown_length = "chunked_transfer_encoding off; sub_filter_types *; sub_filter absent words;"
    with nginx(f"{unknown_length} {HTTP}") as address:
        assert_passes(perf(address))


def test_compressed_answers_are_read(nginx, triton):
    gzip = ("-H", "Accept-Encoding: gzip")
    with nginx(f"gzip on; gzip_types *; gzip_min_length 1; {HTTP}") as address:
        assert_passes(perf(address, *gzip))
        assert_passes(perf(address, *gzip, "--output-tokens", 3, model="timed"))
        assert gate(triton, address, *gzip)[0] == 0


@pytest.mark.parametrize(("scheme", "listen", "routes"), [("https", "ssl", HTTP), ("grpcs", "ssl http2", GRPC)])
def test_the_systems_authorities_are_trusted(nginx, tmp_path, scheme, listen, routes):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy -addext subjectAltName=IP:127.0.0.1 -keyout k -out c"
    subprocess.run([program_or_skip("openssl"), *request.split()], cwd=tmp_path, capture_output=True, check=True)
    with nginx(f"ssl_certificate c; ssl_certificate_key k; {routes}", listen=listen) as address:
        assert "--tls-ca" in perf(f"{scheme}://{address}").stderr
        assert_passes(perf(f"{scheme}://{address}", env=os.environ | {"SSL_CERT_FILE": str(tmp_path / "c")}))


@pytest.mark.parametrize("barred", ["^/v2(?!/models/)", "/(config|stats)$"])
def test_the_models_own_routes_are_enough(nginx, triton, barred):
    with nginx(f'location ~ "{barred}" {{ return 403; }} {HTTP}') as address:
        assert_passes(perf(address))
        status, checks = gate(triton, address)
    assert status == 0, checks
    assert ("m", "goldens alone") in having("passed", checks)
    assert "no batcher" not in checks["m", "goldens in batches"]["summary"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [("401", "--header"), ("403", "--header"), ("404", "Not Found"), ("308 https://other.test/", "other.test")],
)
def test_a_proxys_refusal_is_explained(nginx, triton, answer, words):
    with nginx(f"return {answer};") as address:
        for process in (perf(address), run_repotool("gate", triton.repository / "m", "--target", address)):
            assert process.returncode == 2, process.stdout
            assert words in process.stderr and "/v2" in process.stderr and "<html>" not in process.stderr

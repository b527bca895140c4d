import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.http

from tests.support.cli import free_port, on_a_terminal, run_repotool
from tests.support.served_models import write_adder
from tests.support.server import running_server, wait_until


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Below the working folder, from which reports write their paths."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "scratch"


def copies_in(scratch):
    return list(scratch.glob("repotool-cloud-*"))


def add(server, model):
    tensor = tritonclient.http.InferInput("x", [1, 1], "INT32").set_data_from_numpy(np.zeros((1, 1), np.int32))
    with tritonclient.http.InferenceServerClient(server.http) as client:
        return client.infer(model, [tensor]).as_numpy("y").item()


@pytest.mark.parametrize("report_format", ["text", "json", "sarif"])
def test_validate_reports_what_it_would_of_the_folder_but_at_the_url(s3, bucket, repository, scratch, report_format):
    config = repository / "ten/config.pbtxt"
    config.write_text(config.read_text().replace('"y"', '"z"'))
    (repository / "script/1").mkdir(parents=True)
    (repository / "script/config.pbtxt").write_text('backend: "python"')
    (repository / "script/1/model.py").write_text("class TritonPythonModel:\n    def execute(:\n")
    s3.upload(repository, bucket, "models")
    local = run_repotool("validate", "models", "--format", report_format)
    remote = run_repotool("validate", f"s3://{bucket}/models", "--format", report_format)
    assert (remote.returncode, local.returncode) == (1, 1)
    assert f"s3://{bucket}/models/ten/config.pbtxt" in remote.stdout
    assert remote.stdout.replace(f"s3://{bucket}/", "") == local.stdout
    assert not copies_in(scratch)


def test_inspect_names_the_url(url):
    described = json.loads(run_repotool("inspect", url, "--format", "json").stdout)
    assert (described["path"], described["models"][1]["versions"][0]["file"]["path"]) == (
        url,
        f"{url}/one/1/model.onnx",
    )


@pytest.mark.parametrize(
    "words",
    [["validate", "--fix"], ["analyze", "--apply"], ["golden", "record"], ["init"], ["init", "a.onnx", "--repo"]],
    ids=" ".join,
)
def test_nothing_writes_to_a_store(s3, url, scratch, words):
    process = run_repotool(*words, url)
    assert (process.returncode, f"never writes to {url}" in process.stderr) == (2, True)
    assert not s3.requests


def test_a_local_path_imports_no_client(repository):
    command = [sys.executable, "-X", "importtime", "-m", "repotool", "validate", str(repository)]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "repotool.cloud" in imports
    assert not any(name in imports for name in ("fsspec", "botocore", "repotool.cloud.opening"))


def test_serve_follows_the_store_and_outlives_its_refusal(s3, bucket, url, repository, scratch):
    with running_server(url, "--model-control-mode=poll", "--repository-poll-secs=0.2") as server:
        assert (add(server, "chain"), add(server, "ten")) == (1, 10)
        write_adder(repository, "ten", 20, settings=None, version=2)
        s3.upload(repository / "ten/2", bucket, "team/models/ten/2")
        wait_until(lambda: add(server, "ten") == 20)
        s3.forbidden = bucket
        wait_until(lambda: "were refused" in server.log())
        assert add(server, "ten") == 20
    assert not copies_in(scratch)


def test_serve_shows_the_download_and_the_loading_on_a_terminal(url, scratch):
    flags = [f"--http-port={free_port()}", "--allow-grpc=false", "--allow-metrics=false"]
    drawn = on_a_terminal("serve", url, *flags, until="Ready.")
    assert f"Downloading {url}" in drawn and "Loading ten" in drawn


def test_export_points_triton_at_the_store(url, scratch):
    line = run_repotool("export", f"{url}/chain", "--format", "docker").stdout
    at_endpoint = url.replace("s3://", f"s3://{os.environ['AWS_ENDPOINT_URL']}/")
    assert f"--model-repository={at_endpoint} --model-control-mode=explicit --load-model=chain --load-model=one" in line
    assert "--env AWS_SECRET_ACCESS_KEY" in line
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in line


@pytest.mark.integration
def test_analyze_and_the_gate_run_from_a_store(s3, bucket, repository, scratch):
    assert run_repotool("golden", "record", repository, "--model", "one").returncode == 0
    s3.upload(repository, bucket, "models")
    url = f"s3://{bucket}/models"
    gate = run_repotool("gate", url, "--model", "one", "--junit", "junit.xml")
    assert gate.returncode == 0, gate.stdout + gate.stderr
    analysis = run_repotool("analyze", f"{url}/one", "--shape", "x:4", "--slo-p95", "1s", "--budget", "60s")
    assert analysis.returncode == 0, analysis.stderr
    for report in ("junit.xml", "repotool-results/one/result.json"):
        assert "repotool-cloud-" not in (scratch.parent / report).read_text()


@pytest.mark.parametrize("failure", [(500, "InternalError"), (503, "ServiceUnavailable"), (503, "SlowDown")])
def test_a_transient_error_is_tried_again(s3, url, failure):
    s3.failures.append(failure)
    process = run_repotool("validate", url)
    assert (process.returncode, s3.failures) == (0, []), process.stderr

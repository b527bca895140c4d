"""What `export` says of a store, and what KServe's own downloader then brings from it."""

import os
import subprocess

import pytest
import yaml

from tests.support.cli import program_or_skip, run_repotool
from tests.support.served_models import write_ensemble, write_probe
from tests.support.server import running_server


def test_an_endpoint_from_the_environment_reaches_triton(s3, url):
    process = run_repotool("export", url, "--format", "docker")
    assert f"--model-repository={url.replace('s3://', f's3://http://{s3.address}/')} " in process.stdout
    assert "is the container itself" in process.stderr
    assert "Put some text in chain/1" in process.stderr


@pytest.mark.integration
def test_triton_starts_on_what_kserve_downloads(s3, bucket, tmp_path):
    python = os.environ.get("KSERVE_PYTHON") or pytest.skip("KSERVE_PYTHON is not set")
    repository, download = tmp_path / "models", tmp_path / "download"
    write_probe(repository, "probe")
    write_ensemble(repository, "chain", [("probe", "x", "y")])
    (repository / "chain/1").rmdir()
    run_repotool("validate", repository, "--fix", check=True)
    for prefix in ("models", "models-staging"):
        s3.upload(repository, bucket, prefix)
    process = run_repotool("export", f"s3://{bucket}/models", "--format", "kserve")
    assert "empty folder" not in process.stderr
    _, service = yaml.safe_load_all(process.stdout)
    script = "import sys; from kserve_storage import Storage; Storage.download(*sys.argv[1:])"
    subprocess.run([python, "-c", script, service["spec"]["predictor"]["model"]["storageUri"], download], check=True)
    with running_server(download, command=[program_or_skip("tritonserver")]) as server:
        assert server.call("/v2/models/chain/ready")[0] == 200

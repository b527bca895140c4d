import itertools

import pytest

from tests.support.object_store import isolate, running_s3
from tests.support.served_models import write_adder, write_ensemble

_numbers = itertools.count()


@pytest.fixture(scope="session")
def s3_server():
    with running_s3() as store:
        yield store


@pytest.fixture
def s3(s3_server, monkeypatch):
    isolate(monkeypatch, **s3_server.environment)
    s3_server.requests.clear()
    s3_server.forbidden = None
    return s3_server


@pytest.fixture
def bucket(s3):
    name = f"bucket-{next(_numbers)}"
    s3.client.create_bucket(Bucket=name)
    return name


@pytest.fixture
def repository(tmp_path):
    """Two ONNX models, and an ensemble of one, whose version is an empty folder."""
    root = tmp_path / "models"
    write_adder(root, "one", 1)
    write_adder(root, "ten", 10)
    write_ensemble(root, "chain", [("one", "x", "y")])
    return root


@pytest.fixture
def url(s3, bucket, repository):
    s3.upload(repository, bucket, "team/models")
    s3.requests.clear()
    return f"s3://{bucket}/team/models"

import pytest

from tests.support.served_models import Client


@pytest.fixture(params=["http", "grpc"])
def client(server, request):
    """A client of the module's `server`, over each protocol in turn."""
    client = Client(server, request.param)
    yield client
    client.triton.close()


@pytest.fixture
def grpc(server):
    client = Client(server, "grpc")
    yield client
    client.triton.close()

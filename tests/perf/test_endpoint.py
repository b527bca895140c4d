import pytest

from perf.endpoint import Tls, parse_endpoint
from repotool.errors import RepotoolError


@pytest.mark.parametrize(
    ("url", "port"), [("a", 8000), ("grpc://a", 8001), ("http://a/b", 80), ("https://a", 443), ("http://a:81", 81)]
)
def test_the_default_port_is_the_schemes(url, port):
    assert parse_endpoint(url, None, [], Tls()).port == port


def test_a_query_string_is_never_dropped():
    assert parse_endpoint("http://a/b?c=d e&f=%20", None, [], Tls()).query == "?c=d%20e&f=%20"
    with pytest.raises(RepotoolError, match="query string"):
        parse_endpoint("grpc://a?c=d", None, [], Tls())

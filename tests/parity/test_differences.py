"""Differences that are kept on purpose. docs/triton-parity.md gives the reason for each."""

import pytest

from tests.support.parity import counted, outcome
from tests.support.served_models import Client, row

pytestmark = pytest.mark.integration


def statuses(pair, path, body):
    return pair.observe(lambda server: server.call(path, body)[0])


def test_generate_on_a_model_that_sends_two_responses(pair):
    assert statuses(pair, "/v2/models/repeat/generate", {"x": [1, 2]}) == (200, 500)


def test_generate_stream_whose_first_response_is_an_error(pair):
    assert statuses(pair, "/v2/models/repeat/generate_stream", {"x": [-1]}) == (400, 500)


def test_a_json_integer_that_is_out_of_range(pair):
    body = {"inputs": [{"name": "INT8", "datatype": "INT8", "shape": [1], "data": [300]}]}
    assert statuses(pair, "/v2/models/echo/infer", body) == (200, 400)


def test_a_failed_ensemble_request_is_counted_once(pair, protocol):
    def scenario(server):
        client = Client(server, protocol)
        return counted(server, "fork", lambda: outcome(client.infer, "fork", row(1), parameters={"raise": True}))

    (triton_status, triton_counts), (status, counts) = pair.observe(scenario)
    assert (status, triton_counts, counts) == (triton_status, {"fail": 2}, {"fail": 1})


def test_the_servers_name(pair):
    assert pair.observe(lambda server: server.json("/v2")["name"]) == ("triton", "repotool")


@pytest.mark.parametrize("output", ["m", "y"])
def test_one_output_of_an_ensemble_whose_other_output_feeds_a_step(pair, output):
    body = {"inputs": [{"name": "x", "datatype": "INT32", "shape": [1, 1], "data": [1]}], "outputs": [{"name": output}]}
    assert statuses(pair, "/v2/models/tapped/infer", body) == (400, 200)

"""Which requests share a batch, and in what order batches run."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import pytest

from tests.support.parity import STATUSES, counted, outcome, plain
from tests.support.served_models import Client, Gate, row
from tests.support.server import wait_until

pytestmark = pytest.mark.integration


def ones(rows, length=1):
    return np.ones((rows, length), np.int32)


def composition(outcomes):
    """The requests' positions, grouped by batch in the order that they ran; and the statuses of those that failed."""
    ran = sorted((seen["run"][2][0][0], index) for index, seen in enumerate(outcomes) if isinstance(seen, dict))
    batches = [[index for _, index in batch] for _, batch in groupby(ran, key=lambda each: each[0])]
    return batches, {index: seen for index, seen in enumerate(outcomes) if isinstance(seen, str)}


def while_busy(server, protocol, model, requests, folder, hold_s=0):
    """Queue the requests, in order, behind one that keeps the instance busy."""
    gate = Gate(folder, server.repository.name)

    def send(x, options):
        return outcome(Client(server, protocol).infer, model, x, **options)

    def accounted_for():
        return server.metric("nv_inference_pending_request_count", model=model) + sum(call.done() for call in calls)

    calls = []
    with ThreadPoolExecutor(len(requests) + 1) as threads:
        threads.submit(send, ones(8), {"parameters": gate.parameters})
        try:
            gate.wait_until_reached()
            for x, options in requests:
                calls.append(threads.submit(send, x, options))
                wait_until(lambda: accounted_for() >= len(calls))
                time.sleep(0.02)  # Triton counts a request just before it queues it.
            time.sleep(hold_s)
        finally:
            gate.open()
    return composition([call.result() for call in calls])


BACKLOGS = {
    "no batcher": ("alone", [ones(1)] * 3, [[0], [1], [2]]),
    "greedy": ("greedy", [ones(1)] * 5, [[0, 1, 2, 3, 4]]),
    "requests are never split": ("greedy", [ones(3), ones(3), ones(3), ones(1)], [[0, 1], [2, 3]]),
    "shapes": ("greedy", [ones(1, n) for n in (1, 2, 1, 1, 2, 2)], [[0], [1], [2, 3], [4, 5]]),
    "a delay": ("delayed", [ones(1)] * 3, [[0, 1, 2]]),
    "a delay and a fixed shape": ("delayed_fixed", [ones(1)] * 3, [[0], [1, 2]]),
    "a delay, a fixed shape and a full batch": ("delayed_fixed", [ones(1), ones(1), ones(7)], [[0, 1], [2]]),
    "a preferred size": ("pairs", [ones(1)] * 6, [[0, 1], [2, 3], [4, 5]]),
}


@pytest.mark.parametrize("case", BACKLOGS)
def test_a_backlog(pair, protocol, tmp_path, case):
    model, arrays, expected = BACKLOGS[case]
    requests = [(x, {}) for x in arrays]
    (batches, _), counts = pair.agree(
        lambda server: counted(server, model, lambda: while_busy(server, protocol, model, requests, tmp_path))
    )
    assert batches == expected
    assert counts["executions"] == len(expected) + 1


def test_priorities_and_a_full_queue(pair, protocol, tmp_path):
    requests = [(ones(8), {"priority": priority}) for priority in (0, 2, 1, 9, 2, 1)]
    (batches, failures), _ = pair.agree(
        lambda server: counted(server, "ranked", lambda: while_busy(server, protocol, "ranked", requests, tmp_path))
    )
    assert batches == [[2], [5], [0], [1], [3]]
    assert failures == {4: STATUSES["unavailable"][protocol]}


def test_a_queue_timeout(pair, protocol, tmp_path):
    seen, _ = pair.agree(
        lambda server: counted(
            server, "hasty", lambda: while_busy(server, protocol, "hasty", [(ones(1), {})], tmp_path, hold_s=1)
        )
    )
    assert seen == ([], {0: STATUSES["unavailable"][protocol]})


def test_an_idle_instance_waits_for_a_preferred_size_until_the_delay_ends(pair):
    def scenario(client):
        calls = []
        for x in (ones(1), ones(1), ones(5), ones(1)):
            calls.append(client.start("patient", x))
            time.sleep(0.1)
        return composition([plain(call.outcome()) for call in calls])

    assert pair.clients_agree("grpc", scenario)[0] == [[0, 1], [2], [3]]


def test_a_queued_request_that_is_cancelled_never_runs(pair, tmp_path):
    def scenario(server):
        client, gate = Client(server, "grpc"), Gate(tmp_path, server.repository.name)
        first = client.start("ranked", ones(8), parameters=gate.parameters)
        gate.wait_until_reached()
        second = client.start("ranked", ones(8))
        wait_until(lambda: server.metric("nv_inference_pending_request_count", model="ranked"))
        second.cancel()
        time.sleep(0.5)
        gate.open()
        batch = first.outcome().as_numpy("run")[0, 0]
        return plain(second.outcome()), client.infer("ranked", ones(8)).as_numpy("run")[0, 0] - batch

    assert pair.agree(scenario) == ("CANCELLED", 1)


def step(client, model, sequence_id, value=0, start=False, end=False, x=None):
    options = {"sequence_id": sequence_id, "sequence_start": start, "sequence_end": end}
    seen = outcome(client.infer, model, row(value) if x is None else x, **options)
    return seen if isinstance(seen, str) else seen["y"][2][0]


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_sequences_get_their_controls(pair, protocol, model):
    def scenario(client):
        steps = [(1, 10, True, False), (2, 20, True, False), (1, 11, False, False), (2, 21, True, False)]
        steps += [(2, 22, False, True), (1, 12, False, True), (3, 30, True, True)]
        return [step(client, model, *each) for each in steps]

    assert pair.clients_agree(protocol, scenario)[0][:6] == [10, 1, 0, 1, 1, 1]


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_requests_that_break_the_rules_of_sequences(pair, protocol, model):
    def scenario(client):
        step(client, model, 5, start=True, end=True)
        return [step(client, model, 0), step(client, model, 5), step(client, model, 6, start=True, x=ones(2))]

    assert pair.clients_agree(protocol, scenario) == [STATUSES["invalid"][protocol]] * 3


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_a_sequence_waits_for_a_slot_until_an_idle_one_is_dropped(pair, model):
    def scenario(client):
        for sequence_id in (11, 12):
            step(client, model, sequence_id, start=True)
        started = time.monotonic()
        third = step(client, model, 13, start=True, end=True)
        waited = time.monotonic() - started > 1
        time.sleep(0.5)
        return third, waited, step(client, model, 11), step(client, model, 12)

    assert pair.clients_agree("grpc", scenario)[1:] == (True, "INVALID_ARGUMENT", "INVALID_ARGUMENT")


@pytest.mark.parametrize("outputs", [pytest.param([], id="all"), pytest.param(["y"], id="pruned")])
def test_an_ensemble_and_its_members_count_alike(pair, protocol, outputs):
    def scenario(server):
        client = Client(server, protocol)
        wanted = [client.module.InferRequestedOutput(name) for name in outputs]
        return counted(
            server,
            "pairs",
            lambda: counted(server, "fork", lambda: outcome(client.infer, "fork", ones(3), outputs=wanted)),
        )

    _, last_member = pair.agree(scenario)
    assert bool(last_member) == (not outputs)

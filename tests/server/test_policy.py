"""The batching policy: the cases observed on Triton, and its invariants under any arrivals."""

import heapq
import math
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedded_server.scheduling.policy import BatchingPolicy
from embedded_server.scheduling.queue import Ticket
from embedded_server.scheduling.settings import BatchSettings, QueuePolicy


@dataclass
class History:
    batches: list = field(default_factory=list)  # (start, tickets)
    refused: list = field(default_factory=list)
    timed_out: list = field(default_factory=list)  # (time, ticket)
    removed: list = field(default_factory=list)
    idle_waits: list = field(default_factory=list)  # (until, oldest arrival) whenever an instance idles beside a queue.

    def payloads(self):
        return [[ticket.payload for ticket in batch] for _, batch in self.batches]


def drive(config, arrivals, cost, cancellations=(), busy_until=0.0):
    """Run `arrivals`, pairs of a time and a ticket, through instances that take `cost` seconds for any batch."""
    policy, history, waiting = BatchingPolicy(config), History(), set()
    events = sorted(
        [(at, False, ticket) for at, ticket in arrivals] + [(at, True, ticket) for at, ticket in cancellations],
        key=lambda event: event[:2],
    )
    free_at, now = [busy_until] * config.instances, 0.0
    while events or waiting:
        idle = free_at[0] <= now
        now = min(events[0][0] if events else math.inf, policy.wake_at if idle else free_at[0], policy.next_deadline)
        assert now < math.inf, "tickets are stranded"
        if idle and waiting:
            history.idle_waits.append((now, min(ticket.arrival for ticket in waiting)))
        if events and events[0][0] == now:
            _, cancel, ticket = events.pop(0)
            if cancel and policy.remove(ticket, now):
                waiting.remove(ticket)
                history.removed.append(ticket)
            elif not cancel:
                waiting.add(ticket) if policy.add(ticket, now) else history.refused.append(ticket)
        while free_at[0] <= now and (batch := policy.take(now)):
            heapq.heapreplace(free_at, now + cost)
            history.batches.append((now, batch))
            waiting.difference_update(batch)
        for ticket in policy.expire(now):
            waiting.remove(ticket)
            history.timed_out.append((now, ticket))
    return history


def burst(shapes):
    return [(0.001 * n, Ticket(shape, shape_key=shape)) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("preferred", "delay", "shapes", "expected"),
    [
        ((), 0, "AAAAA", ["AAAAA"]),
        ((), 0, "ABAABB", ["A", "B", "AA", "BB"]),
        ((2,), 0, "A" * 10, ["AA"] * 5),
        ((2,), 0.05, "A" * 10, ["AAAAA", "AAAAA"]),
    ],
)
def test_batches_formed_while_busy_are_tritons(preferred, delay, shapes, expected):
    history = drive(BatchSettings(8, preferred, delay), burst(shapes), cost=1, busy_until=1)
    assert ["".join(batch) for batch in history.payloads()] == expected


@pytest.mark.parametrize(
    ("fixed_shapes", "arrivals", "busy_until", "expected"),
    [
        (False, 3, 0.3, [3]),
        (True, 3, 0.3, [1, 2]),
        (True, 3, 0.6, [3]),  # The batcher wakes after half a second,
        (True, 10, 0.3, [8, 2]),  # or when a full batch is queued.
    ],
)
def test_with_a_delay_and_fixed_shapes_later_arrivals_miss_the_open_batch(fixed_shapes, arrivals, busy_until, expected):
    config = BatchSettings(8, delay=0.005, fixed_shapes=fixed_shapes)
    history = drive(config, [(0.02 * n, Ticket(n)) for n in range(arrivals)], cost=1, busy_until=busy_until)
    assert [len(batch) for batch in history.payloads()] == expected


def test_a_preferred_size_goes_at_once_and_the_rest_waits_out_its_own_delay():
    history = drive(BatchSettings(8, (2, 4), 0.3), [(0.05 * n, Ticket(n)) for n in range(3)], cost=0.001)
    assert history.payloads() == [[0, 1], [2]]
    assert [start for start, _ in history.batches] == pytest.approx([0.05, 0.4])


def test_a_request_above_the_largest_preferred_size_goes_at_once():
    assert drive(BatchSettings(8, (2, 4), 0.3), [(0.0, Ticket(0, rows=5))], cost=1).batches[0][0] == 0


def test_without_a_batcher_each_request_runs_alone():
    assert drive(BatchSettings(), burst("AAA"), cost=1, busy_until=1).payloads() == [["A"]] * 3


def test_priority_one_goes_first_and_an_unknown_priority_is_the_default():
    arrivals = [(0.001 * n, Ticket(priority, priority=priority)) for n, priority in enumerate([3, 0, 9, 1])]
    history = drive(BatchSettings(2, priority_levels=3, default_priority=2), arrivals, cost=1, busy_until=1)
    assert history.payloads() == [[1, 0], [9, 3]]


def test_a_request_can_only_shorten_the_timeout():
    config = BatchSettings(1, queue=QueuePolicy(timeout=0.5, allow_timeout_override=True))
    arrivals = [(0.0, Ticket("long", timeout=2)), (0.0, Ticket("short", timeout=0.1))]
    history = drive(config, arrivals, cost=1, busy_until=1)
    assert [(at, ticket.payload) for at, ticket in history.timed_out] == [(0.1, "short"), (0.5, "long")]


def test_a_delayed_request_goes_behind_those_still_in_time():
    config = BatchSettings(1, queue=QueuePolicy(timeout=0.5, demote_on_timeout=True))
    history = drive(config, [(0.0, Ticket("late")), (0.9, Ticket("fresh"))], cost=1, busy_until=1)
    assert history.payloads() == [["fresh"], ["late"]]


def test_a_full_queue_refuses():
    history = drive(BatchSettings(8, queue=QueuePolicy(max_size=2)), burst("AAAB"), cost=1, busy_until=1)
    assert (history.payloads(), len(history.refused)) == ([["A", "A"]], 2)


@st.composite
def scenarios(draw):
    max_rows = draw(st.integers(1, 8))
    levels = draw(st.sampled_from([0, 0, 3]))
    limits = st.builds(QueuePolicy, st.sampled_from([0, 0.004]), st.booleans(), st.booleans(), st.sampled_from([0, 3]))
    config = BatchSettings(
        max_rows,
        tuple(draw(st.sets(st.integers(1, max_rows), max_size=3))),
        draw(st.sampled_from([0, 0.001, 0.01])),
        draw(st.integers(1, 3)),
        levels,
        min(levels, 2),
        draw(st.just(QueuePolicy()) | limits),
        fixed_shapes=draw(st.booleans()),
    )
    times = st.integers(0, 300).map(lambda tenths: tenths / 1e4)
    tickets = st.builds(
        Ticket,
        st.none(),
        st.just(1) | st.integers(1, max_rows),
        st.sampled_from("AAAB"),
        st.integers(0, 4),
        st.sampled_from([0, 0.001]),
    )
    arrivals = draw(st.lists(st.tuples(times, tickets), min_size=5, max_size=40))
    cancelled = draw(st.lists(st.sampled_from(arrivals), max_size=3))
    return config, arrivals, draw(st.sampled_from([0.0001, 0.003, 0.02])), [(at + 0.002, t) for at, t in cancelled]


@settings(max_examples=400)
@given(scenarios())
def test_invariants_hold_under_any_arrivals(scenario):
    config, arrivals, *_ = scenario
    history = drive(*scenario)
    ran = [ticket for _, batch in history.batches for ticket in batch]
    answered = ran + history.refused + history.removed + [ticket for _, ticket in history.timed_out]
    assert sorted(map(id, answered)) == sorted(id(ticket) for _, ticket in arrivals)
    for _, batch in history.batches:
        assert 0 < sum(ticket.rows for ticket in batch) <= config.max_rows
        assert len({ticket.shape_key for ticket in batch}) == 1
    for until, oldest in history.idle_waits:
        assert until <= oldest + config.delay
    if not config.priority_levels and not config.queue.demote_on_timeout:
        assert [ticket.arrival for ticket in ran] == sorted(ticket.arrival for ticket in ran)

import math

import numpy as np
import pytest

from benchmarks.known_queues import interval_coverage, mm1_latencies
from perf.arrivals import Pattern, make_schedule, poisson, read_replay
from perf.commands.levels import parse_levels
from perf.percentiles import drift, interval, is_growing
from repotool.errors import RepotoolError


@pytest.mark.parametrize(("load", "name"), [(0.5, "p50"), (0.5, "p99"), (0.8, "p95")])
def test_intervals_cover_the_truth_of_a_known_queue(load, name):
    assert interval_coverage(load, name, requests=10_000, runs=150) >= 0.9


def test_intervals_narrow_as_a_run_lengthens():
    widths = [np.divide(*interval(mm1_latencies(0.5, count, seed=0)[1], "p95")[::-1]) for count in (1000, 100_000)]
    assert widths[1] < 1.15 < widths[0]


def test_there_is_no_interval_from_too_few_samples():
    assert interval(np.ones(999), "p99") is None
    assert interval(np.ones(1000), "p99") == (1, 1)


@pytest.mark.parametrize(("load", "grows"), [(0.8, False), (1.1, True)])
def test_a_queue_grows_only_past_its_capacity(load, grows):
    assert {is_growing(*mm1_latencies(load, 10_000, seed)) for seed in range(10)} == {grows}


@pytest.mark.parametrize(
    "shape",
    [
        lambda time: 30 + 270 * np.exp(-5 * time),
        lambda time: np.where(time < 0.12, 300, 30),
        lambda time: np.where(time < 0.7, 30, 90),
    ],
)
def test_latency_that_falls_or_steps_has_drifted(shape):
    due = np.linspace(0, 1, 400)
    early, late = drift(due, shape(due) * np.random.default_rng(0).lognormal(0, 0.1, 400))
    assert (early > late) == (shape(0) > shape(1))


@pytest.mark.parametrize("load", [0.3, 0.8])
def test_a_steady_queue_has_not_drifted(load):
    runs = (mm1_latencies(load, 2000, seed) for seed in range(50))
    assert not any(drift(due, 1e3 * latencies) for due, latencies in runs)


def test_poisson_arrivals_are_seeded_and_exponential():
    moments = poisson(1000, 20, seed=1)
    gaps = np.diff(moments)
    assert len(moments) == 20_000
    assert np.array_equal(moments, poisson(1000, 20, seed=1))
    assert np.mean(gaps > 0.002) == pytest.approx(math.exp(-2), abs=0.01)


def test_bursts_keep_the_rate():
    moments = make_schedule(Pattern.BURSTY, 8)(80, 10, 0)
    assert (len(moments), len(set(moments))) == (800, 100)


@pytest.mark.parametrize(
    "text",
    [
        "10\n10.5\n12\n",
        "\ufefftime\r\n\r\n12\r\n10\r\n10.5",
        "2026-01-31T09:30:00Z\n2026-01-31T09:30:00.5Z\n2026-01-31 09:30:02+00:00\n",
    ],
)
def test_a_replay_is_stretched_and_repeated(tmp_path, text):
    (tmp_path / "times.txt").write_bytes(text.encode())
    replay = read_replay(tmp_path / "times.txt")
    assert replay(replay.rate, replay.duration, 0).tolist() == [0, 0.5, 2]
    assert replay(2, 3, 0).tolist() == [0, 0.25, 1, 1.5, 1.75, 2.5]


def test_a_replay_with_a_decimal_comma_is_refused_at_its_line(tmp_path):
    (tmp_path / "times.txt").write_text("1\n1,5\n")
    with pytest.raises(RepotoolError, match=r"times.txt:2: '1,5' is not a time"):
        read_replay(tmp_path / "times.txt")


@pytest.mark.parametrize(
    ("text", "levels"), [("5", [5]), ("1,3", [1, 3]), ("1:8", [1, 2, 4, 8]), ("10:30:10", [10, 20, 30])]
)
def test_levels(text, levels):
    assert parse_levels(text, "--rate") == levels


@pytest.mark.parametrize("text", ["0", "nan", "8:1", "1:2:3:4", "many", "1:1000:1", "1,000"])
def test_bad_levels(text):
    with pytest.raises(RepotoolError, match="--rate"):
        parse_levels(text, "--rate")

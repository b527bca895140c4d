import numpy as np
import pytest

from perf.pairs import compare_series

LIMIT = 0.15


def series(random, slowdown, noise, between):
    """A machine whose speed drifts fourfold, with stalls that hit one side of a pair, and processes that differ."""
    drift = random.uniform(1, 4, (12, 1))
    stalls = np.where(random.random((12, 2)) < 0.02, 5, 1)
    ratio = (1 + slowdown) * random.lognormal(0, between)
    return (drift * stalls * random.lognormal(0, noise, (12, 2)) * [1, ratio]).tolist()


def verdicts(slowdown, noise, between, most=12):
    def verdict():
        taken = []
        while len(taken) < most:
            taken.append(series(random, slowdown, noise, between))
            costs = compare_series(taken)
            if costs.exceeds(LIMIT) or costs.is_within(LIMIT):
                return "slower" if costs.exceeds(LIMIT) else "within"
        return None

    random = np.random.default_rng(0)
    return [verdict() for _ in range(300)]


def test_drift_and_stalls_do_not_hide_the_answer():
    assert verdicts(0.0, 0.03, 0, most=2).count("within") > 0.95 * 300
    assert verdicts(0.3, 0.03, 0, most=2).count("slower") > 0.95 * 300


@pytest.mark.parametrize("noise", [0.03, 0.3, 1.0])
def test_noise_gives_no_verdict_rather_than_a_false_one(noise):
    assert verdicts(0.0, noise, 0).count("slower") <= 0.005 * 300
    assert verdicts(0.3, noise, 0).count("within") <= 0.02 * 300


@pytest.mark.parametrize(("slowdown", "right", "wrong"), [(0.0, "within", "slower"), (0.3, "slower", "within")])
def test_a_lucky_or_unlucky_process_does_not_decide(slowdown, right, wrong):
    ends = verdicts(slowdown, 0.03, 0.07)
    assert ends.count(wrong) <= 3 and ends.count(right) >= 0.9 * 300


def test_too_few_pairs_or_one_pair_of_processes_fail_nothing():
    assert not compare_series([[(1, 9)] * 20]).exceeds(LIMIT)
    assert not compare_series([[(1, 1)] * 5]).is_within(LIMIT)

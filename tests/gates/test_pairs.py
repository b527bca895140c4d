import numpy as np
import pytest

from analyzer.gate.pairs import VOTES_TO_FAIL, VOTES_TO_PASS, compare_pairs, vote

LIMIT = 0.15


def series(random, slowdown, noise, count=12):
    """A machine whose speed drifts fourfold, with stalls that hit one side of a pair."""
    drift = random.uniform(1, 4, (count, 1))
    stalls = np.where(random.random((count, 2)) < 0.02, 5, 1)
    return compare_pairs((drift * stalls * random.lognormal(0, noise, (count, 2)) * [1, 1 + slowdown]).tolist())


def share(slowdown, noise, verdict):
    random = np.random.default_rng(0)
    return np.mean([getattr(series(random, slowdown, noise), verdict)(LIMIT) for _ in range(500)])


def test_drift_and_stalls_do_not_hide_the_answer():
    assert share(0.0, 0.03, "is_within") > 0.95
    assert share(0.3, 0.03, "exceeds") > 0.95


@pytest.mark.parametrize("noise", [0.03, 0.3, 1.0])
def test_noise_gives_no_verdict_rather_than_a_false_one(noise):
    assert share(0.0, noise, "exceeds") <= 0.005
    assert share(0.3, noise, "is_within") <= 0.02


@pytest.mark.parametrize(
    ("slowdown", "right", "wrong"), [(0.0, VOTES_TO_PASS, VOTES_TO_FAIL), (0.3, VOTES_TO_FAIL, VOTES_TO_PASS)]
)
def test_a_lucky_or_unlucky_process_does_not_decide(slowdown, right, wrong):
    random, ends = np.random.default_rng(0), []
    for _ in range(300):
        total = 0
        while VOTES_TO_PASS < total < VOTES_TO_FAIL:
            total += vote([series(random, (1 + slowdown) * random.lognormal(0, 0.07) - 1, 0.03)], LIMIT)
        ends.append(max(total, VOTES_TO_PASS))
    assert ends.count(wrong) <= 3 < ends.count(right)


def test_too_few_pairs_decide_nothing():
    assert not compare_pairs([(1, 9)] * 7).exceeds(LIMIT)
    assert not compare_pairs([(1, 1)] * 5).is_within(LIMIT)

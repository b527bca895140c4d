"""How often `perf`'s 95% intervals cover the true percentile of an M/M/1 queue, whose answer is known."""

import math

import numpy as np

from perf.percentiles import QUANTILES, interval


def mm1_latencies(load, requests, seed):
    """The arrival times and the latencies, in units of the mean service time, after a warm-up."""
    random, warmup = np.random.default_rng(seed), requests // 10
    gaps, services = random.exponential(1 / load, requests + warmup), random.exponential(1, requests + warmup)
    drift = np.concatenate([[0], np.cumsum(services[:-1] - gaps[1:])])  # Lindley's recursion, unrolled.
    return np.cumsum(gaps)[warmup:], (drift - np.minimum.accumulate(drift) + services)[warmup:]


def interval_coverage(load, name, requests, runs):
    truth = -math.log(1 - QUANTILES[name]) / (1 - load)
    bounds = (interval(mm1_latencies(load, requests, seed)[1], name) for seed in range(runs))
    return sum(low <= truth <= high for low, high in bounds) / runs


if __name__ == "__main__":
    print("load  requests   p50   p95   p99")
    for load, requests in [(0.5, 1000), (0.7, 2000), (0.8, 10_000), (0.9, 5000), (0.9, 30_000)]:
        coverage = [interval_coverage(load, name, requests, runs=500) for name in ("p50", "p95", "p99")]
        print(f"{load:4}  {requests:8,}", *(f"{each:5.0%}" for each in coverage))

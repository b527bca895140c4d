"""From short probes to a rate that can be provisioned from: a margin, and then a fresh, long run that holds it."""

import math
import time
from collections.abc import Callable, Sequence

from perf.limit import Limit, rate_of
from perf.measurement import Measurement
from perf.percentiles import samples_needed
from perf.slo import Objective, has_enough_samples, likely_to_hold, within_limits

# At the limit, half of all runs miss. A rate to provision from keeps below it, by more where the runs disagree.
RATE_MARGIN = 0.88
_SPREADS_BELOW = 1.28  # Nine runs in ten hold this far below.
_ALLOWANCE_FOR_DRIFT = 0.95
_WIDEST_MARGIN = 0.7
_LATENCY_MARGIN = 0.8
_SPARE_SAMPLES = 1.25  # For the warm-up too.
_STEP_DOWN = 0.93
_WORTH_ANOTHER_RUN = 0.05
ATTEMPT_SHARE = 0.38
_SHORTEST_ATTEMPT_SHARE = 0.15

# Given some runs and a share of each latency limit, where they put the rate at which that is reached.
LimitFinder = Callable[[Sequence[Measurement], float], Limit]


def safe_rate(runs: Sequence[Measurement], find: LimitFinder) -> float:
    limit = find(runs, 1.0)
    noise = limit.spread * math.sqrt(1 + 1 / limit.runs)
    margin = min(RATE_MARGIN, max(_WIDEST_MARGIN, _ALLOWANCE_FOR_DRIFT * math.exp(-_SPREADS_BELOW * noise)))
    # Where a lone request is close to the limit, no rate leaves the whole margin on latency.
    return min(margin * limit.rate, max(find(runs, _LATENCY_MARGIN).rate, limit.rate / 2))


def seconds_for_a_verdict(rate: float, objectives: Sequence[Objective]) -> float:
    return _SPARE_SAMPLES * max(samples_needed(objective.percentile) for objective in objectives) / rate


def confirm_rate(
    measure: Callable[[float, float], Measurement],
    probes: Sequence[Measurement],
    find: LimitFinder,
    objectives: Sequence[Objective],
    seconds: float,
) -> Measurement | None:
    """A fresh run within the limits, at a rate that is likely to hold again. `measure` takes a rate and a duration.

    The best of several noisy probes is flattered, so none of them counts. Where `seconds` is short for the rate, the
    run has too few samples for a verdict. None if time ran out before any held.
    """
    deadline, runs = time.monotonic() + seconds, list(probes)
    rate, ceiling, misses = safe_rate(runs, find), math.inf, 0
    held: Measurement | None = None
    while duration := _attempt_seconds(deadline - time.monotonic(), seconds, rate, objectives, held is not None):
        runs.append(run := measure(rate, duration))
        if likely_to_hold(run, objectives):
            held, rate = run, min(safe_rate(runs, find), ceiling)
            if abs(math.log(rate / rate_of(run))) < _WORTH_ANOTHER_RUN:
                break
        elif held and rate_of(held) < rate:
            break
        elif within_limits(run, objectives) and not has_enough_samples(run, objectives):
            return held or run
        else:
            held = run if within_limits(run, objectives) else None
            misses += not held
            # This run alone counts too: the machine may have slowed since the earlier ones.
            rate = ceiling = min(safe_rate(runs, find), _STEP_DOWN ** max(1, misses) * min(rate, find([run], 1.0).rate))
    return held


def _attempt_seconds(left: float, whole: float, rate: float, objectives: Sequence[Objective], has_held: bool) -> float:
    """Zero where another attempt is not worth making."""
    needed, shortest = seconds_for_a_verdict(rate, objectives), _SHORTEST_ATTEMPT_SHARE * whole
    if left < (max(shortest, needed) if has_held else shortest):
        return 0.0
    wanted = max(ATTEMPT_SHARE * whole, needed)
    return wanted if left - wanted >= shortest else left

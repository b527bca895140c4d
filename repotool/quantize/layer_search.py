"""Finding the fewest layers to leave in float, in few runs of the model.

Each layer is quantized alone and run on one batch, which ranks the layers by the noise they add for their size. A
bisection then finds how far down that ranking to go. The held-out samples play no part.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from repotool.output.progress import Progress
from repotool.quantize.accuracy import Accuracy, Top1Agreement
from repotool.quantize.layers import Layer
from repotool.quantize.options import QuantizeOptions, Thresholds
from repotool.quantize.samples import SampleBatch, SampleSets, count_samples, first_batch_worth

# Is given the layers to quantize, samples, and a step.
Trial = Callable[[Sequence[Layer], Sequence[SampleBatch], str], Accuracy]

_MOST_PROBES = 64
_SHARE_KEPT_FOR_MARGIN = 0.75  # A margin of safety may not take the share of quantized weights below this.
_MARGIN = 0.9
_RISK = 0.05
_NEAR_BEST = 2


def choose_layers(
    families: Sequence[Sequence[Layer]],
    total_weights: int,
    trial: Trial,
    sets: SampleSets,
    options: QuantizeOptions,
    progress: Progress,
) -> list[Layer]:
    """The layers to quantize. If no choice passes, the best that is allowed, for the gate to refuse."""
    limits, scale = options.thresholds, count_samples(sets.held_out) / count_samples(sets.tuning)
    everything = [layer for family in families for layer in family]
    with_everything = trial(everything, sets.tuning, "Trying all layers")
    if _has_margin(with_everything, limits, scale) or len(everything) < 2:
        return everything
    ranking = _rank(_merge(families), total_weights, trial, first_batch_worth(sets.tuning), progress)

    def keeping(share: float) -> list[list[Layer]]:
        return _within_budget(ranking, _weights(everything) - share * total_weights)

    @cache
    def measure(left: frozenset[Layer]) -> Accuracy:
        quantized = [layer for layer in everything if layer not in left]
        return trial(quantized, sets.tuning, f"Trying {len(left)} layers in float") if left else with_everything

    modest = keeping(max(_SHARE_KEPT_FOR_MARGIN, options.min_quantized))
    least_noise = measure(frozenset[Layer]().union(*modest)).noise

    def is_safe(left: frozenset[Layer]) -> bool:
        """With a margin, or so near the best that more float layers would only chase the luck of the samples."""
        accuracy = measure(left)
        is_near_best = accuracy.noise <= _NEAR_BEST * least_noise and not accuracy.faults(limits)
        return is_near_best or _has_margin(accuracy, limits, scale)

    left = _shortest_prefix(modest, is_safe)
    if measure(left).faults(limits):
        left = _shortest_prefix(keeping(options.min_quantized), lambda left: not measure(left).faults(limits))
    return [layer for layer in everything if layer not in left]


def _merge(families: Sequence[Sequence[Layer]]) -> list[list[Layer]]:
    """In a very deep model, neighbours are probed together."""
    size = math.ceil(len(families) / _MOST_PROBES)
    return [[layer for family in families[at : at + size] for layer in family] for at in range(0, len(families), size)]


def _rank(
    groups: list[list[Layer]], total_weights: int, trial: Trial, probe: Sequence[SampleBatch], progress: Progress
) -> list[list[Layer]]:
    noises = [trial(group, probe, "").noise for group in progress.track(groups, "Finding sensitive layers")]
    floor = min(min(noises), trial([], probe, "").noise)  # What a 16-bit base adds to every probe.
    # A small layer may still do much of the work, as early convolutions do, so none is free to leave.
    costs = [_weights(group) / total_weights + 0.5 / len(groups) for group in groups]
    gains = [(noise - floor) / cost if math.isfinite(floor) else 0 for noise, cost in zip(noises, costs, strict=True)]
    return [groups[index] for index in sorted(range(len(groups)), key=lambda index: -gains[index])]


def _within_budget(ranking: list[list[Layer]], budget: float) -> list[list[Layer]]:
    chosen: list[list[Layer]] = []
    for group in ranking:
        if _weights(group) <= budget and len(chosen) < len(ranking) - 1:
            chosen.append(group)
            budget -= _weights(group)
    return chosen


def _shortest_prefix(groups: list[list[Layer]], is_enough: Callable[[frozenset[Layer]], bool]) -> frozenset[Layer]:
    """The layers of the first groups that are enough, or of them all."""
    prefixes = list(accumulate(groups, frozenset[Layer].union, initial=frozenset[Layer]()))
    low, high = 0, len(groups)
    if is_enough(prefixes[low]):
        return prefixes[low]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(prefixes[middle]) else (middle, high)
    return prefixes[high]


def _has_margin(accuracy: Accuracy, limits: Thresholds, scale: float) -> bool:
    """Whether the gate, on `scale` times as many other samples, is likely to pass it too."""
    tighter = replace(
        limits, cosine=1 - (1 - limits.cosine) * _MARGIN, max_error=limits.max_error and limits.max_error * _MARGIN
    )
    agreements = (pair for output in accuracy.outputs for pair in output.counted_agreements(limits))
    return not accuracy.faults(tighter) and all(_risk(each, least, scale) <= _RISK for each, least in agreements)


def _risk(agreement: Top1Agreement, least: float, scale: float) -> float:
    """The chance that more answers change than are allowed, by the Poisson distribution."""
    answers = agreement.answers * scale
    mean, allowed = agreement.likely_rate * answers, int((1 - least) * answers + 1e-9)
    if not mean or not least:
        return 0
    return 1 - sum(math.exp(count * math.log(mean) - mean - math.lgamma(count + 1)) for count in range(allowed + 1))


def _weights(layers: Sequence[Layer]) -> int:
    return sum(layer.weight_count for layer in layers)

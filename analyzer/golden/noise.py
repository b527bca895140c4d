"""Fitting each output's comparison to how much the model's own answers vary."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from analyzer.golden.cases import Case
from analyzer.golden.comparing import shared_prefix
from analyzer.golden.rules import OutputRule, round_up
from analyzer.golden.scales import typical_size
from perf.clients.base import Answer
from repotool.formats.signature import ModelFormat
from repotool.precision import precision_named
from repotool.repository import Model
from repotool.tensors.compare import LEAST_WIDTH_FOR_A_COSINE, comparable, cosines, largest_error
from repotool.tensors.datatypes import DataType
from repotool.tensors.wire import Array

# A few runs don't show the worst that later ones will.
_HEADROOM = 4
# Batching may change the rounding. More than this times the default tolerance is a leak, and must not be allowed for.
_MOST_BATCH_NOISE = 10
# An output that varies by more than this share of its typical size can't be told from a wrong one.
_MOST_NOISE = 0.25
# Of a quantized model's output. Another request's answer is further off than this.
_LEAST_COSINE = 0.95

Runs = Iterable[tuple[Case, Sequence[Answer]]]


def fit_to_noise(name: str, rule: OutputRule, repeats: Runs, batched: Runs) -> tuple[OutputRule, str | None]:
    """`rule` is the default for the output's type. Returns the fitted rule and, if it is another, why."""
    alone, together = list(_pairs(name, repeats)), list(_pairs(name, batched))
    if not alone:
        return rule, None
    varies = f"{name!r} differs from run to run, and is not compared."
    ignored = replace(rule.without_tests(), ignore=True)
    datatype = DataType.from_dtype(alone[0][0][0].dtype)
    if datatype is DataType.BYTES and any(shared_prefix(*pair) is not None for pair in alone):
        return ignored, varies
    if rule.joins_text:
        return rule, None
    if not all(_alike(*pair) for pair in alone):
        return ignored, varies
    if not datatype.is_float:
        same = all(np.array_equal(*arrays) for pair in alone for arrays in zip(*pair, strict=True))
        return (rule, None) if same else (ignored, varies)
    most = _MOST_NOISE * typical_size([array for expected, _ in alone for array in expected])
    if _excess(alone, rule) > most:  # Its small values may be all noise, and its large ones still tell.
        rule = replace(rule, scaled=False)
    if (noise := _excess(alone, rule)) > most:
        return ignored, varies
    assert rule.atol is not None
    batch_noise = _excess([pair for pair in together if _alike(*pair)], rule)
    if batch_noise <= _MOST_BATCH_NOISE * max(rule.atol, noise):
        noise = max(noise, batch_noise)
    if _HEADROOM * noise <= rule.atol:
        return rule, None
    atol = round_up(_HEADROOM * noise)
    return replace(rule, atol=atol), f"{name!r} varies by up to {noise:.2g} by itself, so its atol is {atol:g}."


def fit_to_quantizing(name: str, rule: OutputRule, batched: Runs) -> tuple[OutputRule, str | None]:
    """In a quantized model, other company in a batch changes a scale or flips a rounding. That is no leak."""
    pairs = [pair for pair in _pairs(name, batched) if _alike(*pair)]
    arrays = [each for pair in pairs for each in zip(*pair, strict=True) if each[0].size]
    if rule.ignore or rule.joins_text or all(np.array_equal(*each) for each in arrays):
        return rule, None
    why, blank = f"{name!r} varies with its batch, as the model is quantized, so", rule.without_tests()
    if rule.atol is None:
        return replace(blank, ignore=True), f"{why} it is not compared."
    if _excess(pairs, rule) <= rule.atol:
        return rule, None
    if all(expected.ndim and expected.shape[-1] >= LEAST_WIDTH_FOR_A_COSINE for expected, _ in arrays):
        worst = min(float(cosines(*map(np.atleast_2d, each)).min()) for each in arrays)
        least = max(_LEAST_COSINE, round(1 - round_up(_HEADROOM * (1 - worst) + 1e-6), 9))
        return replace(blank, cosine=least), f"{why} it needs a cosine of {least:g}."
    noise, size = (
        max(largest_error(*each).size for each in arrays),
        max(float(np.abs(each).max()) for each, _ in arrays),
    )
    atol = round_up(min(_HEADROOM * noise, _MOST_NOISE * size))
    return replace(blank, atol=atol), f"{why} its atol is {atol:g}."


def is_quantized(model: Model) -> bool:
    from repotool.quantize.quantizer import coarsest_precision  # It is slow to load.

    signature = model.versions[-1].signature if model.versions else None
    if signature and signature.format is ModelFormat.ONNX and signature.path.is_file():
        return coarsest_precision(signature.path).is_quantized
    return bool(signature and (own := precision_named(signature.details.get("precision"))) and own.is_quantized)


def _pairs(name: str, runs: Runs) -> Iterator[tuple[list[Array], list[Array]]]:
    """The recorded values and those of another run, response by response."""
    for case, answers in runs:
        for step, answer in zip(case.steps, answers, strict=True):
            expected = [response[name] for response in step.responses or () if name in response]
            if expected and answer.error is None:
                yield expected, [response[name] for response in answer.responses if name in response]


def _alike(expected: Sequence[Array], actual: Sequence[Array]) -> bool:
    return [array.shape for array in expected] == [array.shape for array in actual]


def _excess(pairs: Sequence[tuple[list[Array], list[Array]]], rule: OutputRule) -> float:
    """The largest error beyond what the relative tolerance covers with headroom."""
    worst, share = 0.0, (rule.rtol or 0.0) / _HEADROOM
    for left, right in (comparable(*arrays) for pair in pairs for arrays in zip(*pair, strict=True)):
        with np.errstate(invalid="ignore"):
            errors = np.atleast_1d(np.abs(left - right) - share * np.abs(left)) / rule.atol_shares(left)
        worst = max(worst, float(np.max(errors, initial=0.0, where=np.isfinite(errors))))
    return worst

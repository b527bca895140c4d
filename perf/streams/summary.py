"""From the chunks of each stream to the token figures of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perf.generator.generation import Generation
from perf.generator.messages import Records, Times
from perf.measurement import Measurement, StreamFigures
from perf.slo import Metric, Objective
from perf.streams.tokenizer import Tokenizer
from perf.summary import latencies_of


@dataclass(frozen=True)
class _Streams:
    """One entry for each request; NaN for one that failed, and for what was not counted."""

    first: Times
    last: Times
    longest_gap: Times
    tokens: Times
    first_tokens: Times
    prompt_tokens: Times


def stream_figures(
    records: Records, run: Measurement, warmup: float, objectives: Sequence[Objective], tokenizer: Tokenizer | None
) -> StreamFigures:
    rows = [
        (math.nan,) * 6 if failed or each is None else _row(each, records.start, tokenizer)
        for each, failed in zip(records.generations, records.failed, strict=True)
    ]
    streams = _Streams(*np.array(rows, float).T)
    later_tokens = streams.tokens - streams.first_tokens
    milliseconds = {
        Metric.LATENCY: (records.finished - records.due) * 1e3,
        Metric.TTFT: (streams.first - records.due) * 1e3,
        Metric.ITL: (streams.last - streams.first) * 1e3 / np.where(later_tokens > 0, later_tokens, np.nan),
    }
    good = ~records.failed
    for objective in objectives:
        good &= ~(milliseconds[objective.metric] > objective.limit_ms)
    timed, end = records.due >= warmup, warmup + run.duration_s
    counted = any(each and each.output_tokens is not None for each in records.generations)
    source = "the server" if counted else "the tokenizer" if tokenizer else None
    good_share = good[timed].sum() / max(1, (~records.failed)[timed].sum())
    return StreamFigures(
        ttft=latencies_of(_known(milliseconds[Metric.TTFT][timed])),
        itl=latencies_of(_known(milliseconds[Metric.ITL][timed])),
        longest_gap=latencies_of(_known(streams.longest_gap[timed] * 1e3)),
        output_tokens_per_s=_tokens_per_second(streams, records, warmup, end) if source else None,
        mean_prompt_tokens=_mean(streams.prompt_tokens[timed]),
        mean_output_tokens=_mean(streams.tokens[timed]),
        goodput_rps=float(good_share * run.throughput_rps) if objectives else None,
        tokens_counted_by=source,
    )


def _row(generation: Generation, start: float, tokenizer: Tokenizer | None) -> tuple[float | None, ...]:
    tokens, first_tokens = generation.output_tokens, generation.first_tokens
    if tokens is None and tokenizer:
        tokens = tokenizer.count(generation.text)
    if first_tokens is None and tokens:
        first_tokens = tokenizer.count(generation.first_text) if tokenizer else _share_of_first(generation, tokens)
    last = generation.last_at
    # The token that ends an answer has no text. Where the server counts it, it came with the reason for the end.
    if generation.ended_at and (generation.first_at is None or (generation.output_tokens or 0) > generation.chunks):
        last = generation.ended_at
    gap = generation.longest_gap if generation.chunks > 1 else None
    return (generation.first_at or last) - start, last - start, gap, tokens, first_tokens, generation.prompt_tokens


def _share_of_first(generation: Generation, tokens: int) -> int:
    """How many of the server's total came in the first chunk: one, unless the server sends several at a time."""
    by_text = tokens * len(generation.first_text) / max(1, len(generation.text))
    return max(1, round(min(by_text, tokens / max(1, generation.chunks))))


def _tokens_per_second(streams: _Streams, records: Records, warmup: float, end: float) -> float:
    """Over the timed window, moved later by the shortest time to a first token, which none can beat."""
    if np.isnan(streams.tokens).all():
        return 0.0
    if end <= warmup or records.abandoned:
        return float(np.nansum(streams.tokens) / np.nanmax(streams.last))
    shift = np.nanmin(streams.first - records.due)

    def arrived_before(moment: float) -> float:
        share = np.clip((moment - streams.first) / np.maximum(streams.last - streams.first, 1e-9), 0, 1)
        later = share * (streams.tokens - streams.first_tokens)
        return float(np.nansum((streams.first < moment) * streams.first_tokens + later))

    return (arrived_before(end + shift) - arrived_before(warmup + shift)) / (end - warmup)


def _known(values: Times) -> Times:
    return values[~np.isnan(values)]


def _mean(values: Times) -> float | None:
    return float(_known(values).mean()) if len(_known(values)) else None

"""What a language model's run adds to each form of a `perf` result."""

from collections.abc import Iterator

from perf.figures import figure
from perf.measurement import Latencies, Measurement, StreamFigures

HEADINGS = ("tokens/s", "TTFT p95", "ITL p95")


def summary(run: Measurement) -> dict[str, object]:
    """The keys that scripts want most, beside `latency_ms`."""
    if (stream := run.stream) is None:
        return {}
    return {
        "ttft_ms": stream.ttft.latency_ms,
        "itl_ms": stream.itl.latency_ms,
        "output_tokens_per_s": stream.output_tokens_per_s,
        "goodput_rps": stream.goodput_rps,
    }


def columns(run: Measurement) -> dict[str, object]:
    if (stream := run.stream) is None:
        return {}
    counts = ("output_tokens_per_s", "goodput_rps", "mean_prompt_tokens", "mean_output_tokens")
    return {
        **{f"ttft_{name}_ms": value for name, value in stream.ttft.latency_ms.items()},
        **{f"itl_{name}_ms": value for name, value in stream.itl.latency_ms.items()},
        **{key: getattr(stream, key) for key in counts},
    }


def cells(stream: StreamFigures) -> list[str]:
    return [
        figure(each)
        for each in (stream.output_tokens_per_s, stream.ttft.latency_ms["p95"], stream.itl.latency_ms["p95"])
    ]


def details(run: Measurement, stream: StreamFigures) -> Iterator[tuple[str, str]]:
    if stream.tokens_counted_by:
        prompts = f" and {stream.mean_prompt_tokens:,.0f} in a prompt" if stream.mean_prompt_tokens else ""
        lengths = f"on average {figure(stream.mean_output_tokens)} in an answer{prompts}"
        yield "Tokens", f"{figure(stream.output_tokens_per_s)}/s; {lengths}, counted by {stream.tokens_counted_by}"
    if stream.goodput_rps is not None:
        yield "Goodput", f"{figure(stream.goodput_rps)} requests/s met every limit"
    yield "First token", _percentiles(stream.ttft)
    yield "Inter-token", _percentiles(stream.itl)
    yield "Longest gap", _percentiles(stream.longest_gap)
    yield "Whole answer", _percentiles(run)


def _percentiles(latencies: Latencies) -> str:
    bounds = latencies.interval_ms["p95"]
    interval = f" (95% interval of p95: {figure(bounds[0])} to {figure(bounds[1])})" if bounds else ""
    return ", ".join(f"{name} {figure(latencies.latency_ms[name], 'ms')}" for name in ("p50", "p95", "p99")) + interval

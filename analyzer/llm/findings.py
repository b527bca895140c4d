"""What limits a language model, and what to try next."""

from collections.abc import Iterator, Sequence

from analyzer.llm.limits import EngineLimits
from analyzer.llm.sweep import CLEAR_GAIN
from analyzer.result import Best, Outcome, Result
from perf.figures import figure
from perf.percentiles import samples_needed
from perf.slo import Metric

_ADVICE = {
    Metric.TTFT: "Shorter prompts, a prefix that they share, or more replicas would raise the rate.",
    Metric.ITL: "A quantized or smaller model, or tensor parallelism, would raise the rate.",
    Metric.LATENCY: "Shorter answers, or a quantized or smaller model, would raise the rate.",
}


def explain(result: Result, can_restart: bool, untried: Sequence[EngineLimits]) -> list[str]:
    findings = list(_on_winner(result, result.best)) if result.best else [_why_unmet(result)]
    if not can_restart:
        findings.append(
            "Only the limits in force were measured. Others are tried for a vLLM or LLM API model, on a server that "
            "analyze starts itself."
        )
    if untried:
        findings.append(f"The budget left no time for: {'; '.join(map(str, untried))}.")
    if result.setup.target == "embedded":
        engine = "transformers, and not vLLM," if result.setup.device == "cpu" else "the engine that server.log names"
        findings.append(f"This was measured with {engine} in the embedded server. Repeat it on Triton to provision.")
    return findings


def _why_unmet(result: Result) -> str:
    own = result.trials[0]
    if reason := own.failure or own.excluded:
        return f"The model failed or was ruled out: {reason}."
    for objective in result.question.objectives:
        if (alone := objective.latencies_in(own.runs[0]).latency_ms["p50"] or 0.0) > objective.limit_ms:
            return (
                f"A request that has the server to itself misses {objective}: it takes {figure(alone, 'ms')}, and no "
                "limit of the engine shortens that. Raise the SLO, or use a faster device or a smaller model."
            )
    return "A lone request meets the limits, but no run did in the time allowed. Raise the SLO, or --budget."


def _on_winner(result: Result, best: Best) -> Iterator[str]:
    run, objectives = best.run, result.question.objectives
    tightest = max(objectives, key=lambda each: (each.latency_in(run) or 0.0) / each.limit_ms)
    yield f"The nearest limit is {tightest}, at {figure(tightest.latency_in(run), 'ms')}. {_ADVICE[tightest.metric]}"
    in_flight = best.max_rate_rps * (run.latency_ms["mean"] or 0.0) / 1e3
    yield f"At this rate, {figure(in_flight)} answers are under way at a time on average."
    own, winner = result.trials[0], result.trials[best.trial - 1]
    if winner is not own and winner.score < CLEAR_GAIN * own.score:
        yield "These limits won a short comparison, but the longer runs put them within the noise of yours."
    if result.outcome is Outcome.UNCONFIRMED:
        needed = max(samples_needed(each.percentile) for each in objectives)
        yield (
            f"The rate is from {run.samples:,} requests, and confirming it takes {needed:,}: about "
            f"{figure(needed / best.max_rate_rps, 's')} at this rate. Raise --budget to three times that."
        )
    yield from (doubt for doubt in run.inconclusive if not doubt.startswith("Too few samples"))

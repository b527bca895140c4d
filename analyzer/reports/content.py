"""What every report says, as plain text. Each format lays it out and escapes it."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from analyzer.result import Best, Origin, Outcome, Result, Trial
from perf.figures import figure
from perf.measurement import Latencies
from repotool.units import counted


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    rows: list[list[str]]
    numeric: range  # The columns to align right.
    marked: int | None = None  # The row that stands out.


def headline(result: Result) -> str:
    question, best = result.question, result.best
    if best is None:
        return f"No config of {result.model} meets {question.describe_slo() or 'the limits asked for'}."
    rate, config = f"{figure(best.max_rate_rps)} requests/s", best.label
    if not question.objectives:
        sentence = f"{result.model} answers {rate} when saturated, with {config}."
    elif best.replicas is None:
        sentence = f"{result.model} holds {rate} within {question.describe_slo()}, with {config}."
    else:
        replicas = "one replica" if best.replicas == 1 else f"{best.replicas} replicas"
        sentence = (
            f"{result.model} needs {replicas} for {figure(question.rate_rps)} requests/s within "
            f"{question.describe_slo()}: each holds {rate}, with {config}."
        )
    return sentence if result.outcome is Outcome.CONFIRMED else f"Not confirmed: {sentence}"


def key_figures(result: Result) -> Iterator[tuple[str, str, str]]:
    """A label, a value, and how the value was reached."""
    if (best := result.best) is None:
        return
    run = best.run
    arrivals = "Poisson arrivals" if run.offered_rps else f"{run.concurrency} requests at once"
    yield "Rate", f"{figure(best.max_rate_rps)}/s", f"{arrivals} for {run.duration_s:.0f} s, {run.errors} errors"
    if stream := run.stream:
        yield "First token p95", *_p95(stream.ttft)
        yield "Inter-token p95", *_p95(stream.itl)
        yield "Tokens", f"{figure(stream.output_tokens_per_s)}/s", f"goodput {figure(stream.goodput_rps)} requests/s"
    yield "Whole answer p95" if stream else "p95", *_p95(run)
    if run.gpu and best.gpu_memory_mib is not None:
        yield "GPU memory", figure(best.gpu_memory_mib, "MiB"), f"peak of {run.gpu.memory_source}"
    else:
        yield "GPU memory", "not measured", "no GPU in use" if result.setup.device == "cpu" else "give --metrics-url"
    winner = result.trials[best.trial - 1]
    for label, origin in (("Against yours", Origin.OWN), ("Against unbatched", Origin.UNBATCHED)):
        other = result.trial_from(origin)
        if other is winner:
            yield label, "the same", "it is the best config"
        elif other and other.max_rate_rps and other.interpolated_rate_rps and winner.score:
            gain = winner.score / other.interpolated_rate_rps
            noise = 2 * math.hypot(winner.interpolation_error or 0.0, other.interpolation_error or 0.0)
            doubt = ", and within their noise" * (abs(math.log(gain)) < noise)
            how = f"trial {winner.number} against trial {other.number}{doubt}"
            yield label, f"{gain:.2f}\N{MULTIPLICATION SIGN}", how


def _p95(latencies: Latencies) -> tuple[str, str]:
    bounds = latencies.interval_ms["p95"]
    how = f"95% interval {figure(bounds[0])} to {figure(bounds[1])}" if bounds else "too few samples"
    return figure(latencies.latency_ms["p95"], "ms"), how


def trial_state(trial: Trial) -> str:
    if trial.failure:
        return f"failed: {trial.failure}"
    return trial.excluded or ("" if trial.max_rate_rps else "missed the SLO")


def trials_table(result: Result) -> TextTable:
    with_gpu = any(trial.gpu_memory_mib is not None for trial in result.trials)
    of_streams = result.is_of_streams
    measured = ["TTFT p95 ms", "ITL p95 ms", "tokens/s"] if of_streams else ["p95 ms", "batch"]
    headings = ["#", "from", "config", "held/s", *measured, *["GPU MiB"] * with_gpu, "limit/s"]
    headings += [] if of_streams else ["\N{PLUS-MINUS SIGN}", "simulated"]
    rows = [
        [
            str(trial.number),
            trial.origin.value,
            " \N{EM DASH} ".join(filter(None, [trial.label, trial_state(trial)])),
            figure(trial.max_rate_rps),
            *map(figure, token_figures(trial).values() if of_streams else [trial.p95_ms, trial.mean_batch_size]),
            *[figure(trial.gpu_memory_mib)] * with_gpu,
            figure(trial.interpolated_rate_rps if trial.max_rate_rps or of_streams else None),
            f"{trial.interpolation_error:.0%}" if trial.interpolation_error and trial.max_rate_rps else "-",
            "-" if trial.simulator_error is None else f"{trial.simulator_error:+.0%}",
        ][: len(headings)]
        for trial in result.trials
    ]
    return TextTable(headings, rows, range(3, len(headings)), result.best.trial - 1 if result.best else None)


def token_figures(trial: Trial) -> dict[str, float | None]:
    stream = trial.stream
    return {
        "ttft_p95_ms": stream.ttft.latency_ms["p95"] if stream else None,
        "itl_p95_ms": stream.itl.latency_ms["p95"] if stream else None,
        "output_tokens_per_s": stream.output_tokens_per_s if stream else None,
    }


def trials_legend(result: Result) -> str:
    errors = [abs(trial.simulator_error) for trial in result.trials if trial.simulator_error is not None]
    median = f" (median {statistics.median(errors):.0%})" if errors else ""
    margin = " The winner's own rate is lower, since it must hold in long runs." if result.question.objectives else ""
    ranking = (
        f", with its standard error. simulated: the simulator's error against that{median}."
        " Of trials that are tied, or apart only by noise, the simplest wins."
    )
    if result.is_of_streams:
        ranking = ". A trial wins only by clearly beating the best so far on the same requests."
    return (
        "held: the highest rate that one of the trial's short runs held. limit: where its runs put the limit"
        f"{ranking}{margin}"
    )


def variants_table(results: list[Result], labels: list[str] | None = None) -> TextTable:
    """Results side by side, each set against the first."""
    first = results[0].best
    rows = []
    for label, result in zip(labels or [result.model for result in results], results, strict=True):
        best = result.best
        figures = [best.max_rate_rps, best.p95_ms, best.gpu_memory_mib] if best else [None] * 3
        ratio = f"{best.max_rate_rps / first.max_rate_rps:.2f}\N{MULTIPLICATION SIGN}" if best and first else "-"
        doubt = " (not confirmed)" if result.outcome is Outcome.UNCONFIRMED else ""
        rows.append([label, best.label + doubt if best else "none meets the SLO", *map(figure, figures), ratio])
    return TextTable(["", "best config", "rate/s", "p95 ms", "GPU MiB", "ratio"], rows, range(2, 6))


def time_split(best: Best) -> list[tuple[str, float]]:
    """Where the mean request's milliseconds go. In a pipeline, stages that overlap are all counted."""
    run = best.run
    if run.stream:
        waiting = run.stream.ttft.latency_ms["mean"] or 0.0
        return [("until the first token", waiting), ("the other tokens", (run.latency_ms["mean"] or 0.0) - waiting)]
    sides = {name: run.server[name] for name in best.settings if name in run.server}
    requests = sum(run.server[name].requests for name in run.by_model if name in run.server) or 1
    split = [
        (f"{name}: {stage}" if len(sides) > 1 else stage, milliseconds * side.requests / requests)
        for name, side in sides.items()
        for stage, milliseconds in (
            ("queue", side.queue_ms),
            ("input", side.input_ms),
            ("compute", side.compute_ms),
            ("output", side.output_ms),
        )
    ]
    outside = (run.latency_ms["mean"] or 0.0) - sum(milliseconds for _, milliseconds in split)
    return [*split, ("network and front end", max(0.0, outside))]


def setup_facts(result: Result) -> list[tuple[str, str]]:
    setup = result.setup
    budget = f" of a budget of {result.budget_s:.0f} s" if result.budget_s else ""
    resumed = f", with {result.resumed_trials} trials from before" if result.resumed_trials else ""
    return [
        ("Target", f"{setup.target} ({setup.server}) over {setup.protocol}, on the {setup.device.upper()}"),
        ("Load sent from" if setup.target == "remote" else "Hardware", str(setup.hardware)),
        *(
            (
                f"Inputs of {name}",
                text if result.is_of_streams else f"{text}; {counted(setup.rows_per_request, 'row')} a request",
            )
            for name, text in setup.inputs.items()
        ),
        ("Took", f"{result.elapsed_s:.0f} s{budget}{resumed}"),
        ("Made", f"{result.created}, by repotool {result.repotool_version}"),
    ]


def config_diff(best: Best) -> str:
    return "".join(change.diff for change in best.configs.values())


def gpu_memory_by_trial(result: Result) -> list[tuple[str, float]]:
    measured = [(trial, trial.gpu_memory_mib) for trial in result.trials if trial.gpu_memory_mib is not None]
    return [(f"{trial.number}: {trial.label}", memory) for trial, memory in measured]

"""What every report says, as plain text. Each format lays it out and escapes it."""

from collections.abc import Iterator
from dataclasses import dataclass

from analyzer.result import ORIGINAL, Best, Build, Origin, Outcome, Result, Trial
from perf.figures import figure
from perf.measurement import Latencies
from repotool.units import counted, format_size


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    rows: list[list[str]]
    numeric: range  # The columns to align right.
    marked: int | None = None  # The row that stands out.


def headline(result: Result) -> str:
    question, best = result.question, result.best
    if best is None:
        goal = f"carries {figure(question.rate_rps)} requests/s" if question.wants_lowest_latency else None
        goal = goal or f"meets {question.describe_slo() or 'the limits asked for'}"
        return f"No config of {result.title} {goal}." if result.trials else f"{result.title} could not be measured."
    rate, config = f"{figure(best.max_rate_rps)} requests/s", best.label
    if result.outcome is not Outcome.CONFIRMED:
        return f"Not confirmed: {result.title} did best with {config}, but no long run held {rate}."
    if not question.objectives and best.run.offered_rps:
        return f"{result.title} has its lowest p95 at {rate}, {figure(best.p95_ms, 'ms')}, with {config}."
    if not question.objectives:
        return f"{result.title} answers {rate} when saturated, with {config}."
    if best.replicas is None:
        return f"{result.title} holds {rate} within {question.describe_slo()}, with {config}."
    return (
        f"{result.title} needs {counted(best.replicas, 'replica')} for {figure(question.rate_rps)} requests/s within "
        f"{question.describe_slo()}: each holds {rate}, with {config}."
    )


def key_figures(result: Result) -> Iterator[tuple[str, str, str]]:
    """A label, a value, and how the value was reached."""
    if (best := result.best) is None:
        return
    run, record = best.run, result.confirmation
    arrivals = "Poisson arrivals" if run.offered_rps else f"{run.concurrency} requests at once"
    how = f"{arrivals} for {figure(run.duration_s)} s, {counted(run.errors, 'error')}"
    if record and record.runs and record.headroom is not None and result.outcome is Outcome.CONFIRMED:
        how += f", {1 - (1 - record.headroom) * run.rate / record.runs[0].rate:.0%} headroom"
    yield "Rate", f"{figure(best.max_rate_rps)}/s", how
    if stream := run.stream:
        yield "First token p95", *_p95(stream.ttft)
        yield "Inter-token p95", *_p95(stream.itl)
        yield "Tokens", f"{figure(stream.output_tokens_per_s)}/s", f"goodput {figure(stream.goodput_rps)} requests/s"
    yield "Whole answer p95" if stream else "p95", *_p95(run)
    if run.gpu and best.gpu_memory_mib is not None:
        yield "GPU memory", figure(best.gpu_memory_mib, "MiB"), f"peak of {run.gpu.memory_source}"
    else:
        yield "GPU memory", "not measured", "no GPU in use" if result.setup.device == "cpu" else "give --metrics-url"
    is_rebuilt = result.build not in (None, ORIGINAL)
    if is_rebuilt and result.builds and (own := result.builds[0].max_rate_rps) and not result.question.rate_rps:
        build = next(each for each in result.builds if each.name == result.build)
        ratio = build.rate_ratio
        turns = f"in turns, 95% interval {ratio.interval[0]:.2f} to {ratio.interval[1]:.2f}; " if ratio else ""
        yield "Against original", _gain(build, own), f"{turns}its best config gave {figure(own)}/s"
    for label, origin in (
        ("Against untuned" if is_rebuilt else "Against yours", Origin.OWN),
        ("Against unbatched", Origin.UNBATCHED),
    ):
        if (other := result.trial_from(origin)) and (
            comparison := _against(result, result.trials[best.trial - 1], other)
        ):
            yield label, *comparison


def _against(result: Result, winner: Trial, other: Trial) -> tuple[str, str] | None:
    if other is winner:
        return "the same", "it is the best config" if result.was_tuned else "it was the only config"
    points = {point.trial: point for point in (*result.sweep.points, *result.sweep.baselines)} if result.sweep else {}
    point, own = points.get(other.number), points.get(winner.number)
    if point and own and result.sweep and result.sweep.rate and not (point.overloaded or own.overloaded):
        if point.tied:
            return "a tie", "in the sweep, within the noise"
        return f"{figure(own.p95_ms)} vs {figure(point.p95_ms)}", "p95 in ms, in the sweep"
    if point and point.overloaded and point.throughput_rps and result.best:
        gain = result.best.max_rate_rps / point.throughput_rps
        if gain < 1:  # What an overloaded server answers is no rate within the SLO, so it can only understate the gain.
            return "overloaded", "it could not carry the sweep's rate"
        return f"{gain:.1f}\N{MULTIPLICATION SIGN}", f"it was overloaded, and answered {figure(point.throughput_rps)}/s"
    if other.interpolated_rate_rps and winner.interpolated_rate_rps:
        return (
            f"{winner.interpolated_rate_rps / other.interpolated_rate_rps:.2f}\N{MULTIPLICATION SIGN}",
            "by their short runs",
        )
    return None


def _p95(latencies: Latencies) -> tuple[str, str]:
    bounds = latencies.interval_ms["p95"]
    how = f"95% interval {figure(bounds[0])} to {figure(bounds[1])}" if bounds else "too few samples"
    return figure(latencies.latency_ms["p95"], "ms"), how


def trial_state(trial: Trial) -> str:
    if trial.failure:
        return f"failed: {trial.failure}"
    return trial.excluded or ("" if trial.max_rate_rps else "missed the SLO")


def token_figures(trial: Trial) -> dict[str, float | None]:
    stream = trial.stream
    return {
        "ttft_p95_ms": stream.ttft.latency_ms["p95"] if stream else None,
        "itl_p95_ms": stream.itl.latency_ms["p95"] if stream else None,
        "output_tokens_per_s": stream.output_tokens_per_s if stream else None,
    }


def variants_table(results: list[Result], labels: list[str] | None = None) -> TextTable:
    """Results side by side, each set against the first."""
    first = results[0].best
    rows = []
    for label, result in zip(labels or [result.title for result in results], results, strict=True):
        best = result.best
        figures = [best.max_rate_rps, best.p95_ms, best.gpu_memory_mib] if best else [None] * 3
        ratio = f"{best.max_rate_rps / first.max_rate_rps:.2f}\N{MULTIPLICATION SIGN}" if best and first else "-"
        doubt = " (not confirmed)" if result.outcome is Outcome.UNCONFIRMED else ""
        rows.append(
            [
                label,
                best.label + doubt if best else "none meets the SLO" if result.trials else "could not be measured",
                *map(figure, figures),
                ratio,
            ]
        )
    return TextTable(["", "best config", "requests/s", "p95 ms", "GPU MiB", "ratio"], rows, range(2, 6))


def rivals_table(result: Result) -> TextTable:
    """Of its variants, or of its builds."""
    if not result.builds:
        return variants_table([result, *result.variants])
    own, on_gpu, rows = result.builds[0].max_rate_rps, result.setup.device == "gpu", []
    for build in result.builds:
        rate, size = build.max_rate_rps, format_size(build.size_bytes) if build.size_bytes else "-"
        memory = figure(build.gpu_memory_mib if on_gpu else build.host_memory_mib)
        accuracy = " ".join(filter(None, [describe_accuracy(build), build.dropped]))
        rows.append([build.name, build.precision.label, size, figure(rate), _gain(build, own), memory, accuracy])
    headings = [
        "build",
        "precision",
        "size",
        "requests/s",
        "ratio",
        "GPU MiB" if on_gpu else "MiB",
        "accuracy, and why it was dropped",
    ]
    return TextTable(headings, rows, range(2, 6), [each.name for each in result.builds].index(result.build or ORIGINAL))


def _gain(build: Build, original_rps: float | None) -> str:
    """From the turns, or else from the confirmed rates."""
    rate = build.max_rate_rps
    gain = build.rate_ratio.value if build.rate_ratio else rate and original_rps and rate / original_rps
    return f"{gain:.2f}\N{MULTIPLICATION SIGN}" if gain else "-"


def describe_accuracy(build: Build) -> str:
    measures = [build.task.agreement, build.task.accuracy] if build.task else []
    parts = [*map(str, filter(None, measures)), *([f"cosine {build.cosine:.4f}"] if build.cosine is not None else [])]
    return " ".join(filter(None, [", ".join(parts) + "." if parts else "", build.task.note if build.task else ""]))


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
        *([("Command", result.command)] if result.command else []),
        *((name, f"SHA-256 {digest}") for name, digest in result.sha256.items()),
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

"""Why the winner won, what limits it, and how far to trust it."""

from collections.abc import Iterator, Mapping, Sequence

from analyzer.candidate import Candidate
from analyzer.result import Best, Outcome, Result, SweepPoint
from analyzer.tuning.batching_space import BatchingSpace
from analyzer.tuning.context import SearchContext
from analyzer.tuning.engine import EngineSpace
from analyzer.tuning.search import SearchOutcome
from analyzer.tuning.summary import busy_shares
from perf.figures import figure
from perf.measurement import Measurement
from perf.slo import Metric, has_enough_samples, within_limits
from repotool.formats.signature import ModelFormat
from repotool.gpus import visible_gpus
from repotool.repository import Model
from repotool.units import counted

_HARDLY_BATCHED = 1.5  # Rows in the mean batch, for each row of a request.
_CROWDED_MACHINE = 0.85
_NOTABLE_GENERATOR = 0.05
_FIRST_WITH_FP8 = 89
_STREAM_ADVICE = {
    Metric.TTFT: "Shorter prompts, a prefix that they share, or more replicas would raise the rate.",
    Metric.ITL: "A quantized or smaller model, or tensor parallelism, would raise the rate.",
    Metric.LATENCY: "Shorter answers, or a quantized or smaller model, would raise the rate.",
}


def explain(result: Result, outcome: SearchOutcome, models: Sequence[Model]) -> list[str]:
    best, search, by_name = result.best, outcome.search, {model.name: model for model in models}
    if best is None:
        return [_why_unmet(result, search)]
    bottleneck = _stream_limit(result, best) if best.run.stream else _bottleneck(result, best, search, by_name)
    return [
        *_why_unconfirmed(result),
        *_why_it_won(result, best, search),
        *bottleneck,
        *_on_headroom(result, best),
        *_cautions(result, best, search, by_name),
    ]


def _why_unmet(result: Result, search: SearchContext) -> str:
    reasons = dict.fromkeys(filter(None, (trial.failure or trial.excluded for trial in result.trials)))
    if (
        result.sweep
        and all(trial.failure or trial.excluded or not trial.max_rate_rps for trial in result.trials)
        and any(trial.failure or (trial.excluded and search.space.allows(trial.candidate)) for trial in result.trials)
    ):
        return f"Every config that might have met it failed or was ruled out: {'; '.join(reasons)}."
    if not result.question.objectives:
        return "Every config was overloaded or failed requests. Lower --rate, or add an SLO to have replicas counted."
    for objective in result.question.objectives:
        if (alone := objective.latencies_in(search.scale.idle).latency_ms["p50"] or 0.0) > objective.limit_ms:
            return (
                f"One request alone takes {figure(alone, 'ms')} against {objective}, and no batching setting shortens "
                "that. Raise the limit, send smaller inputs, or make the model faster: with a GPU, or by quantizing it."
            )
    return (
        f"One request alone takes {figure(result.idle_latency_ms, 'ms')} at the median, and no run under load met the "
        "SLO. Raise the limit, give other values to try, or make the model faster."
    )


def _why_unconfirmed(result: Result) -> Iterator[str]:
    if result.outcome is not Outcome.UNCONFIRMED or result.confirmation is None:
        return
    runs, objectives = result.confirmation.runs, result.question.objectives
    if not runs:
        yield "The budget ran out before a confirming run. Raise --budget."
    elif runs[-1].errors:
        yield f"The confirming run failed {counted(runs[-1].errors, 'request')}: {next(iter(runs[-1].error_messages))}"
    elif not within_limits(runs[-1], objectives):
        rates = ", ".join(figure(run.rate) for run in runs if not within_limits(run, objectives))
        fault = "was overloaded" if runs[-1].overloaded else "missed the SLO"
        yield f"Confirming {fault} at {rates} requests/s, and time ran out. Use a quiet machine, or raise --budget."
    elif runs[-1].drift_ms:
        early, late = (figure(each, "ms") for each in runs[-1].drift_ms)
        yield f"Latency drifted from {early} to {late} in the confirming run. Use a quiet machine, or raise --budget."
    elif not objectives or not has_enough_samples(runs[-1], objectives):
        yield f"The confirming run held, but {runs[-1].samples:,} requests are too few samples. Raise --budget."


def _why_it_won(result: Result, best: Best, search: SearchContext) -> Iterator[str]:
    sweep = result.sweep
    others = [point for point in sweep.points if point.trial != best.trial and point.samples] if sweep else []
    if sweep is None or not others:
        yield f"Nothing was tuned: only one config was measured. {_why_alone(result, search)}"
        return
    if not result.question.wants_lowest_latency:
        carries = search.limit_needed and best.replicas == 1
        measure = "carries the most within the SLO" if result.question.objectives else "answers the most"
        claim = "is the cheapest that carries the rate, by cores and then instances" if carries else measure
    else:
        claim = "has the lowest p95"
    tied, failing = sum(point.tied and not _fails(point) for point in others), sum(map(_fails, others))
    parts = [f"Of the {len(others) + 1} configs in the sweep, the winner {claim}."]
    if failing:
        parts.append(f"{failing} could not carry the rate{' within the SLO' if result.question.objectives else ''}.")
    if tied:
        parts.append(f"{tied} tied with it within the noise, and of equals the simplest wins.")
    own = next((point for point in sweep.points if point.trial == best.trial), None)
    if (
        own
        and any(not (point.tied or _fails(point)) and (point.p95_ms or 0) < (own.p95_ms or 0) for point in others)
        and sweep.rate
    ):
        parts.append("Another shows a lower p95 here, but by all the runs together its limit is not clearly higher.")
    yield " ".join(parts)
    simulator = search.estimator.simulator
    for name, setting in best.settings.items() if simulator else ():
        table = simulator and simulator.table(name, setting.threads)
        is_chosen = len(best.settings) == 1 or setting != search.space.own.settings[name]  # Not an idle step's own.
        if (
            table
            and setting.batching
            and is_chosen
            and (sizes := sorted({setting.max_batch_size, *setting.preferred} & set(table.fast_sizes)))
        ):
            costs = table.costs(sizes[-1] + 1)
            steps = "; ".join(
                f"{size} rows take {figure(costs[size], 'ms')} and {size + 1} take {figure(costs[size + 1], 'ms')}"
                for size in sizes
            )
            yield f"The batch sizes of {name} follow its costs: {steps}."


def _fails(point: SweepPoint) -> bool:
    return point.overloaded or point.meets_slo is False or bool(point.errors)


def _why_alone(result: Result, search: SearchContext) -> str:
    if isinstance(search.space, EngineSpace) and search.space.own_limits is None:
        return "An engine's limits are tried for a vLLM or LLM API model, on a server that analyze starts itself."
    return "Raise --budget." if result.sweep and result.sweep.skipped else "No other was allowed, or could be loaded."


def _stream_limit(result: Result, best: Best) -> Iterator[str]:
    run = best.run
    if objectives := result.question.objectives:
        nearest = max(objectives, key=lambda each: (each.latency_in(run) or 0.0) / each.limit_ms)
        latency = figure(nearest.latency_in(run), "ms")
        yield f"The nearest limit is {nearest}, at {latency}. {_STREAM_ADVICE[nearest.metric]}"
    in_flight = run.rate * (run.latency_ms["mean"] or 0.0) / 1e3
    yield f"At this rate, {figure(in_flight)} answers are under way at a time on average."
    yield from (doubt for doubt in run.inconclusive if not doubt.startswith("Too few samples"))


def _bottleneck(result: Result, best: Best, search: SearchContext, models: Mapping[str, Model]) -> Iterator[str]:
    run = best.run
    busy = busy_shares(run, search.space.instances(Candidate(best.settings)))
    if run.generator.is_bottleneck:
        yield (
            "The bottleneck is the load generator, so the server may hold more than this. "
            "Measure from a machine with more cores, or send more rows in each request with --batch-size."
        )
    elif not busy:
        yield "The server counted no batches, so the bottleneck is unknown. A response cache may have answered."
    elif not result.question.wants_lowest_latency:
        name = max(busy, key=busy.__getitem__)
        yield _limit_of(name, busy[name], result, best, search, models[name])


def _limit_of(name: str, busy: float, result: Result, best: Best, search: SearchContext, model: Model) -> str:
    run, simulator = best.run, search.estimator.simulator
    side, load = run.server[name], f"its instances are busy {busy:.0%} of the time"
    if (outside := _share_outside(run, best)) > 1 / 2:
        where = (
            "Repeat it with --target triton, whose front end is native. " if result.setup.target == "embedded" else ""
        )
        return (
            f"The bottleneck is the handling of requests, and not the model: {outside:.0%} of the latency is spent "
            f"outside it. {where}Send more rows in each request, use shared memory for large tensors, or add servers."
        )
    shapes = len(set(simulator.traffic.shape_keys.get(name, ()))) if simulator else 1
    is_hardly_batched = (side.mean_batch_size or 0) < _HARDLY_BATCHED * result.setup.rows_per_request
    if (
        model.config.max_batch_size
        and shapes > 1
        and is_hardly_batched
        and not any(each.allow_ragged_batch for each in model.config.input)
    ):
        return (
            f"The bottleneck is that requests to {name} seldom share a batch: they come in {shapes} shapes, only those "
            f"of one shape can, and the mean batch has {figure(side.mean_batch_size)} rows. "
            "Pad them to a few fixed lengths; or for an ONNX text encoder, try --variant auto."
        )
    if side.input_ms + side.output_ms > side.compute_ms:
        return (
            f"The bottleneck is moving tensors in and out of {name}: {load}, and copying takes longer than computing. "
            "Send smaller types, or return fewer outputs."
        )
    if busy < 1 / 2:
        return (
            f"The bottleneck is the time of one batch of {name} ({figure(side.compute_ms, 'ms')}), which leaves little "
            f"room to queue: {load}. A looser limit or a faster model would raise the rate steeply."
        )
    if model.spec.runs_script:
        step = "Profile its model.py, or move the work to a native backend."
    elif result.setup.device == "gpu":
        has_fp8 = result.setup.target != "remote" and all(
            gpu.compute_capability >= _FIRST_WITH_FP8 for gpu in visible_gpus()
        )
        step = f"Try `repotool build-engine --{'fp8' if has_fp8 else 'fp16'}`, and compare the engine with --variant."
    else:
        step = "Try a GPU, more cores, or a smaller model."
    is_onnx = any(each.signature and each.signature.format is ModelFormat.ONNX for each in model.versions)
    if is_onnx and "--variant auto" not in (result.command or ""):
        step += " --variant auto looks for a faster build."
    return f"The bottleneck is computing {name}: {load}. {step}"


def _share_outside(run: Measurement, best: Best) -> float:
    sides = [side for name, side in run.server.items() if name in best.settings]
    inside = sum(side.queue_ms + side.input_ms + side.compute_ms + side.output_ms for side in sides)
    return 1 - inside / (run.latency_ms["mean"] or inside or 1.0)


def _on_headroom(result: Result, best: Best) -> Iterator[str]:
    record = result.confirmation
    if record is None or record.headroom is None or record.asked_headroom is None or not record.runs:
        return
    if round(record.headroom, 2) > record.asked_headroom:
        swing = (
            f"batches took {record.batch_time_swing:.0%} longer in slow spells"
            if record.batch_time_swing
            else "its runs disagreed"
        )
        yield (
            f"This machine's speed swung during the analysis ({swing}), so the headroom is {record.headroom:.0%} "
            f"and not {record.asked_headroom:.0%}. A steadier machine would be given a higher rate."
        )
    if len(record.runs) > 1 and result.outcome is Outcome.CONFIRMED:
        lower = 1 - best.max_rate_rps / record.runs[0].rate
        yield f"The rate was lowered by another {lower:.0%}, since a long run above it missed the SLO, or nearly."


def _cautions(result: Result, best: Best, search: SearchContext, models: Mapping[str, Model]) -> Iterator[str]:
    run = best.run
    for name, model in search.space.models.items() if isinstance(search.space, BatchingSpace) else ():
        if not model.own.max_batch_size:
            help = (
                "Have its code take a batch axis"
                if models[name].spec.runs_script
                else "Export it with a dynamic first axis"
            )
            yield f"{name} has max_batch_size 0, so it can't batch. {help} to allow that."
        elif (size := best.settings[name].max_batch_size) < (own := model.own.max_batch_size):
            yield (
                f"max_batch_size of {name} falls from {own} to {size}, so larger requests will be refused. "
                f"If clients send those, run again with --max-batch-sizes {own}."
            )
    if result.sweep and result.sweep.skipped:
        yield f"The budget left no time for {counted(len(result.sweep.skipped), 'more config')}."
    crowded = (run.machine_cpu_share or 0) > _CROWDED_MACHINE and result.setup.target != "remote"
    generator_share = run.generator.cpu_share * run.generator.processes / result.setup.hardware.cores
    if crowded and generator_share > _NOTABLE_GENERATOR:
        yield f"The load generator took {generator_share:.0%} of this machine's CPU; a server alone would hold more."
    if result.setup.target == "embedded":
        engine = " with the engine that server.log names" if run.stream else ""
        yield f"This was measured on the embedded server{engine}. To provision, repeat it with --target triton."

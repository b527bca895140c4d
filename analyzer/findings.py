"""What limits the winner, and what to try next."""

from collections.abc import Iterator, Mapping

from analyzer.result import Best, Outcome, Result
from analyzer.search.setting import Tunable
from perf.figures import figure
from perf.measurement import Measurement
from perf.slo import has_enough_samples

_BUSY = 0.5
_MOSTLY = 0.5
_HARDLY_BATCHED = 1.5
_CROWDED_MACHINE = 0.85
_NOTABLE_GENERATOR = 0.05


def explain(result: Result, tunables: Mapping[str, Tunable], shapes_vary: bool) -> list[str]:
    if result.best is None:
        return [_why_unmet(result)]
    best = result.best
    return [
        _bottleneck(best.run, _busy_shares(best, tunables), tunables),
        *_on_batching(result, best, tunables, shapes_vary),
        *_cautions(result, best, tunables),
    ]


def _why_unmet(result: Result) -> str:
    limit, idle = result.question.tightest_limit_ms, result.idle_latency_ms
    if limit and idle and idle > limit:
        return (
            f"One request alone takes {figure(idle, 'ms')}, and no batching setting shortens that. "
            "Raise the limit, send smaller inputs, or make the model faster: with a GPU, or with `repotool quantize`."
        )
    reasons = dict.fromkeys(filter(None, (trial.failure or trial.excluded for trial in result.trials)))
    if any(trial.max_rate_rps for trial in result.trials) or all(trial.failure for trial in result.trials):
        return f"Every config that might have met it failed or was ruled out: {'; '.join(reasons)}."
    return (
        f"One request alone takes {figure(idle, 'ms')} at the median, which leaves too little room for slow requests "
        "and for a queue. Raise the limit, or make the model faster."
    )


def _busy_shares(best: Best, tunables: Mapping[str, Tunable]) -> dict[str, float]:
    run = best.run
    return {
        name: sum(cost.executions * cost.mean_ms for cost in run.server[name].batches.values())
        / (1e3 * run.elapsed_s * tunables[name].total_instances(setting))
        for name, setting in best.settings.items()
        if name in run.server
    }


def _bottleneck(run: Measurement, busy: Mapping[str, float], tunables: Mapping[str, Tunable]) -> str:
    if run.generator.is_bottleneck:
        return (
            "The bottleneck is the load generator, so the server may hold more than this. "
            "Measure from a machine with more cores, or send more rows in each request with --batch-size."
        )
    if not busy:
        return "The server gives no statistics, so the bottleneck is unknown."
    name = max(busy, key=busy.__getitem__)
    side, latency = run.server[name], run.latency_ms["mean"] or 0.0
    inside = sum(
        each.queue_ms + each.input_ms + each.compute_ms + each.output_ms for each in map(run.server.__getitem__, busy)
    )
    load = f"its instances are busy {min(busy[name], 1):.0%} of the time"
    if inside < _MOSTLY * latency:
        return (
            f"The bottleneck is the handling of requests, and not the model: {1 - inside / latency:.0%} of the latency "
            "is spent outside it. Send more rows in each request, use shared memory for large tensors, or add servers."
        )
    if side.input_ms + side.output_ms > side.compute_ms:
        return (
            f"The bottleneck is moving tensors in and out of {name}: {load}, and copying takes longer than computing. "
            "Send smaller types, or return fewer outputs."
        )
    if busy[name] < _BUSY:
        return (
            f"The bottleneck is the time of one batch of {name} ({figure(side.compute_ms, 'ms')}), which leaves little "
            f"room to queue: {load}. A looser limit or a faster model would raise the rate steeply."
        )
    if tunables[name].on_gpu:
        step = "Try `repotool build-engine --fp8`, and compare the engine with --variant."
    else:
        step = "Try a GPU, more cores, or a smaller model."
    return f"The bottleneck is computing {name}: {load}. {step}"


def _on_batching(result: Result, best: Best, tunables: Mapping[str, Tunable], shapes_vary: bool) -> Iterator[str]:
    for name, setting in best.settings.items():
        side = best.run.server.get(name)
        if not tunables[name].served.max_batch_size:
            is_script = tunables[name].model.backend == "python"
            help = "Have its code take a batch axis" if is_script else "Export it with a dynamic first axis"
            yield f"{name} has max_batch_size 0, so it can't batch. {help} to allow that."
        elif shapes_vary and side and (side.mean_batch_size or 0) < _HARDLY_BATCHED:
            yield (
                f"The batches of {name} hold {figure(side.mean_batch_size)} rows on average: only requests of one "
                "shape can share a batch, and these vary. Pad them to a few fixed lengths."
            )
        elif not (setting.batching or result.question.rate_rps) and any(
            trial.score and trial.settings[name].batching for trial in result.trials
        ):
            yield f"Batching gains {name} nothing here: no trial with it did clearly better."


def _cautions(result: Result, best: Best, tunables: Mapping[str, Tunable]) -> Iterator[str]:
    run = best.run
    if result.outcome is Outcome.UNCONFIRMED:
        cause = "missed the limit" if has_enough_samples(run, result.question.objectives) else "had too few samples"
        yield f"The rate is from a short run: longer ones {cause}, or time ran out. Raise --budget, on a quiet machine."
    for name, setting in best.settings.items():
        if setting.max_batch_size < (own := tunables[name].own.max_batch_size):
            yield (
                f"max_batch_size of {name} falls from {own} to {setting.max_batch_size}, so larger requests will be "
                f"refused. If clients send those, run again with --max-batch-sizes {own}."
            )
    crowded = (run.machine_cpu_share or 0) > _CROWDED_MACHINE and result.setup.target != "remote"
    generator_share = run.generator.cpu_share * run.generator.processes / result.setup.hardware.cores
    if crowded and generator_share > _NOTABLE_GENERATOR:
        yield f"The load generator took {generator_share:.0%} of this machine's CPU; a server alone would hold more."
    if result.setup.target == "embedded":
        yield "This was measured on the embedded server. Before you provision, repeat it with --target triton or a URL."

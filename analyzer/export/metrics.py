"""What Triton's metrics don't show. An alert or an autoscaler that would be blind is left out, with a note."""

from collections.abc import Iterator, Sequence

from analyzer.export.plan import DeploymentPlan
from perf.slo import Metric, Objective
from repotool.repository import Model


def is_timed(model: Model) -> bool:
    """Triton counts a Python model's request when `execute` returns, and never sees the queue inside an engine."""
    return not (model.engine or (model.spec.runs_script and model.config.model_transaction_policy.decoupled))


def has_percentiles(model: Model) -> bool:
    return is_timed(model) and not model.config.response_cache.enable


def metric_notes(plan: DeploymentPlan, models: Sequence[Model], objectives: Sequence[Objective]) -> Iterator[str]:
    if on_tokens := " or ".join(str(each) for each in objectives if each.metric is not Metric.LATENCY):
        yield f"There is no alert on {on_tokens}, since Triton's own metrics have no such percentile."
    elif not objectives and any(map(has_percentiles, models)):
        yield "With no SLO there is no alert on latency; --slo-p95 gives one."
    if untimed := ", ".join(repr(model.name) for model in models if not is_timed(model)):
        scaling = "The autoscaler watches only the others." if plan.autoscales else "There is no autoscaler on it."
        yield (
            f"Triton's metrics miss what {untimed} does once it has taken a request, so it gets no alert on latency, "
            f"queue time or failures. {scaling} Watch it at the gateway, or by the engine's own metrics."
        )
    for name in sorted(
        {each.model for each in objectives} & {m.name for m in models if m.config.response_cache.enable}
    ):
        yield f"There is no alert on the latency of {name!r}: with response_cache, Triton has no percentiles."
    members = {name for model in models for name in model.member_names}  # An ensemble counts its members' errors.
    if scripts := [m.name for m in models if m.spec.runs_script and is_timed(m) and m.name not in members]:
        yield (
            f"Triton counts an error response from {', '.join(map(repr, scripts))} as a success. TritonRequestsFailing "
            "sees it only if `execute` raises, or if clients call the model through an ensemble."
        )

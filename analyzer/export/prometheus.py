"""Alerts on Triton's metrics, how an operator loads them, and the rule that gives the autoscaler its queue time."""

import json
import re
from collections.abc import Iterator, Sequence

from analyzer.export import kubernetes
from analyzer.export.kubernetes import Manifest
from analyzer.export.plan import DeploymentPlan
from analyzer.export.text import as_comment, as_yaml
from perf.percentiles import QUANTILES

_MOST_FAILING = 0.01
_NEAR_CAPACITY = 0.9


def alerts(plan: DeploymentPlan) -> str:
    advice = f"A Prometheus rule file, for a scrape job named {plan.name}. Latencies leave out the network."
    return as_comment([advice]) + as_yaml(_groups(plan))


def monitoring(plan: DeploymentPlan) -> str:
    """A ServiceMonitor's job is named after the Service, as the alerts expect."""
    scraping = {"selector": kubernetes.selector(plan), "endpoints": [{"port": "metrics", "interval": "15s"}]}
    advice = "For the Prometheus Operator. Add the labels that your Prometheus selects monitors and rules by."
    return as_comment([advice]) + as_yaml(
        kubernetes.manifest(plan, "monitoring.coreos.com/v1", "ServiceMonitor", scraping),
        kubernetes.manifest(plan, "monitoring.coreos.com/v1", "PrometheusRule", _groups(plan)),
    )


def adapter(plan: DeploymentPlan) -> str:
    rule = {
        "seriesQuery": 'nv_inference_queue_duration_us{namespace!="",pod!=""}',
        "resources": {"overrides": {"namespace": {"resource": "namespace"}, "pod": {"resource": "pod"}}},
        "name": {"matches": "^nv_inference_queue_duration_us$", "as": kubernetes.queue_metric(plan)},
        "metricsQuery": _queue_time(plan, "<<.LabelMatchers>>", "<<.GroupBy>>", "1m"),
    }
    advice = "Values for prometheus-adapter's Helm chart. Helm replaces a list, so merge this with the rules you have."
    return as_comment([advice]) + as_yaml({"rules": {"custom": [rule] if plan.has_queue else []}})


def _groups(plan: DeploymentPlan) -> Manifest:
    return {"groups": [{"name": f"triton-{plan.name}", "rules": list(_rules(plan))}]}


def _rules(plan: DeploymentPlan) -> Iterator[Manifest]:
    """A model's name reaches a summary only as a label's value, since annotations are templates."""
    ours = f'job="{plan.name}"' + (f',namespace="{plan.namespace}"' if plan.namespace else "")
    yield _rule("TritonDown", f"absent(up{{{ours}}} == 1)", "2m", "critical", f"No replica of {plan.name} is up.")
    for each in plan.objectives:
        series = f'{ours},model={_literal(each.model)},quantile="{QUANTILES[each.percentile]:g}"'
        yield _rule(
            f"TritonLatency{each.percentile.upper()}AboveSlo",
            f"nv_inference_request_summary_us{{{series}}} / 1000 > {each.limit_ms:g}",
            "5m",
            "critical",
            f"{each.percentile} of {{{{ $labels.model }}}} on {{{{ $labels.instance }}}} is "
            f"{{{{ $value | humanize }}}} ms, and the SLO is {each.limit_ms:g} ms.",
        )
    failed, succeeded = (
        f"sum by (model) (rate(nv_inference_request_{x}{{{ours}}}[5m]))" for x in ("failure", "success")
    )
    if plan.counts_failures:
        yield _rule(
            "TritonRequestsFailing",
            f"{failed} / ({failed} + {succeeded}) > {_MOST_FAILING}",
            "5m",
            "critical",
            "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail.",
        )
    if plan.has_queue:
        yield _rule(
            "TritonQueueTimeHigh",
            f"{_queue_time(plan, ours, 'instance', '5m')} > {2 * plan.size.queue_target_us}",
            "15m",
            "warning",
            "Requests wait {{ $value | humanize }} microseconds on {{ $labels.instance }}: it needs more replicas.",
        )
    if capacity := plan.size.capacity_rps:
        served = (
            f"sum by (instance) (rate(nv_inference_request_success{{{ours},model=~{_any(plan.measured_models)}}}[5m]))"
        )
        yield _rule(
            "TritonNearCapacity",
            f"{served} > {_NEAR_CAPACITY * capacity:.4g}",
            "15m",
            "warning",
            f"{{{{ $labels.instance }}}} serves {{{{ $value | humanize }}}} requests/s of a measured {capacity:.4g}.",
        )


def _rule(name: str, expression: str, duration: str, severity: str, summary: str) -> Manifest:
    labels, annotations = {"severity": severity}, {"summary": summary}
    return {"alert": name, "expr": expression, "for": duration, "labels": labels, "annotations": annotations}


def _queue_time(plan: DeploymentPlan, matchers: str, by: str, window: str) -> str:
    """The mean wait in microseconds: 0 when idle, not NaN. Models with no queue to see would dilute it."""
    others = [name for name, has_queue in plan.queues.items() if not has_queue]
    matchers += f",model!~{_any(others)}" if others else ""
    waited, served = (
        f"sum by ({by}) (rate(nv_inference_{name}{{{matchers}}}[{window}]))"
        for name in ("queue_duration_us", "request_success")
    )
    return f"{waited} / clamp_min({served}, 0.001)"


def _literal(text: str) -> str:
    """`<` is escaped too, since the adapter's templates open with two of them."""
    return json.dumps(text, ensure_ascii=False).replace("<", "\\u003c")


def _any(names: Sequence[str]) -> str:
    return _literal("|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", name) for name in names))

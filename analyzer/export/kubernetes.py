"""A Deployment, with its Service, autoscaler and disruption budget."""

import posixpath
from collections.abc import Iterator
from math import ceil
from typing import Any

from analyzer.export.plan import (
    DRAIN_SECONDS,
    GRPC_PORT,
    HTTP_PORT,
    METRICS_PORT,
    SHARED_MEMORY_MIB,
    DeploymentPlan,
    Volume,
)
from analyzer.export.text import as_comment, as_yaml, without_variables
from repotool.cloud.urls import CloudUrl

Manifest = dict[str, Any]
NAME_LABEL = "app.kubernetes.io/name"
GPU = "nvidia.com/gpu"
UNROUTING_SECONDS = 10  # A pod that is told to stop is still sent requests, until every node has heard of it.
GRACE_SECONDS = UNROUTING_SECONDS + DRAIN_SECONDS + 5
PULL_SECONDS = 900  # The image is many gigabytes.
SHARED_MEMORY_VOLUME = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_MIB}Mi"}}
SHARED_MEMORY_MOUNT = {"name": "shm", "mountPath": "/dev/shm"}
OPEN_CONTROL_ADVICE = "Triton serves part of a repository only in explicit mode, where any client can load models."
_PORTS = {"http": HTTP_PORT, "grpc": GRPC_PORT, "metrics": METRICS_PORT}
_PROBE_SECONDS = 10


def kubernetes(plan: DeploymentPlan) -> str:
    documents = [_deployment(plan), _service(plan)]
    documents += [_autoscaler(plan)] if plan.autoscales else []
    documents += [_disruption_budget(plan)] if plan.size.max_replicas > 1 else []
    return as_comment(_advice(plan)) + as_yaml(*documents)


def queue_metric(plan: DeploymentPlan) -> str:
    return f"{plan.name.replace('-', '_')}_queue_microseconds"


def manifest(plan: DeploymentPlan, api_version: str, kind: str, spec: Manifest, **metadata: Any) -> Manifest:
    names = {"name": plan.name, "namespace": plan.namespace, "labels": {NAME_LABEL: plan.name}, **metadata}
    return {"apiVersion": api_version, "kind": kind, "metadata": names, "spec": spec}


def selector(plan: DeploymentPlan) -> Manifest:
    return {"matchLabels": {NAME_LABEL: plan.name}}


def requests(plan: DeploymentPlan) -> Manifest:
    return {"cpu": f"{plan.size.cores:g}", "memory": f"{plan.size.memory_mib}Mi", GPU: plan.size.gpus or None}


def probes(plan: DeploymentPlan, port: int) -> Manifest:
    def probe(state: str, failures: int) -> Manifest:
        get = {"path": f"/v2/health/{state}", "port": port}
        return {"httpGet": get, "periodSeconds": _PROBE_SECONDS, "timeoutSeconds": 5, "failureThreshold": failures}

    return {
        "startupProbe": probe("ready", ceil(plan.size.load_seconds / _PROBE_SECONDS)),
        "readinessProbe": probe("ready", 3),
        "livenessProbe": probe("live", 6),
    }


def _placement(plan: DeploymentPlan) -> Manifest:
    """GPU memory can't be requested. The nearest thing is the label of NVIDIA's GPU Feature Discovery."""
    if not plan.size.gpus:
        return {}
    fields: Manifest = {"tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]}
    if plan.size.gpu_memory_mib:
        each_mib = ceil(plan.size.gpu_memory_mib / plan.size.gpus)
        enough = {"key": f"{GPU}.memory", "operator": "Gt", "values": [str(each_mib)]}
        unlabelled = {"key": f"{GPU}.memory", "operator": "DoesNotExist"}
        either = {"nodeSelectorTerms": [{"matchExpressions": [term]} for term in (enough, unlabelled)]}
        fields["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": either}}
    return fields


def _advice(plan: DeploymentPlan) -> Iterator[str]:
    if plan.autoscales:
        yield (
            f"The autoscaler keeps {plan.size.replicas} to {plan.size.max_replicas} replicas. The Deployment states no "
            "count, which each apply would restore. To scale up, it needs prometheus-adapter with the adapter rule."
        )
    if isinstance(plan.storage, CloudUrl):
        yield f"The store's credentials go in the Secret {plan.name}-storage, as Triton's environment variables."
        if plan.only:
            yield OPEN_CONTROL_ADVICE
    elif plan.size.max_replicas > 1:
        yield f"Replicas on several nodes need {plan.storage.claim} to be ReadOnlyMany or ReadWriteMany."


def _deployment(plan: DeploymentPlan) -> Manifest:
    volumes: list[Manifest] = [SHARED_MEMORY_VOLUME] if plan.uses_shared_memory else []
    if isinstance(plan.storage, Volume):
        volumes.append({"name": "models", "persistentVolumeClaim": {"claimName": plan.storage.claim, "readOnly": True}})
    pod = {
        "containers": [_container(plan)],
        "volumes": volumes or None,
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT to a URL.
        **_placement(plan),
    }
    scraping = {"prometheus.io/scrape": "true", "prometheus.io/port": str(METRICS_PORT)}
    spec = {
        "replicas": None if plan.autoscales else plan.size.replicas,
        "selector": selector(plan),
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "progressDeadlineSeconds": plan.size.load_seconds + PULL_SECONDS,
        "template": {"metadata": {"labels": {NAME_LABEL: plan.name}, "annotations": scraping}, "spec": pod},
    }
    return manifest(plan, "apps/v1", "Deployment", spec)


def _container(plan: DeploymentPlan) -> Manifest:
    url = plan.storage if isinstance(plan.storage, CloudUrl) else None
    mounts: list[Manifest] = [SHARED_MEMORY_MOUNT] if plan.uses_shared_memory else []
    if isinstance(plan.storage, Volume):
        for folder, target in plan.mounts():
            within = posixpath.join(plan.storage.path, folder).strip("/")
            mounts.append({"name": "models", "mountPath": target, "subPath": within or None, "readOnly": True})
    return {
        "name": "triton",
        "image": plan.image,
        "args": list(map(without_variables, plan.command(url))),
        "ports": [{"name": name, "containerPort": port} for name, port in _PORTS.items()],
        "envFrom": [{"secretRef": {"name": f"{plan.name}-storage", "optional": True}}] if url else None,
        # No limit on CPU, since throttling is what a tail latency is made of, nor on memory that was only estimated.
        "resources": {"requests": requests(plan), "limits": {GPU: plan.size.gpus} if plan.size.gpus else None},
        **probes(plan, HTTP_PORT),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(UNROUTING_SECONDS)]}}},
        "securityContext": {"allowPrivilegeEscalation": False},
        "volumeMounts": mounts or None,
    }


def _service(plan: DeploymentPlan) -> Manifest:
    spec = {
        "selector": {NAME_LABEL: plan.name},
        "sessionAffinity": "ClientIP" if plan.has_sequences else None,
        "ports": [{"name": name, "port": port, "targetPort": name} for name, port in _PORTS.items()],
    }
    return manifest(plan, "v1", "Service", spec)


def _autoscaler(plan: DeploymentPlan) -> Manifest:
    target = {"type": "AverageValue", "averageValue": str(plan.size.queue_target_us)}
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": plan.name},
        "minReplicas": plan.size.replicas,
        "maxReplicas": plan.size.max_replicas,
        "metrics": [{"type": "Pods", "pods": {"metric": {"name": queue_metric(plan)}, "target": target}}],
        # Queue time is far from proportional to load, which the autoscaler assumes: it must move in small steps.
        "behavior": {
            "scaleUp": {"policies": [{"type": "Percent", "value": 50, "periodSeconds": 60}]},
            "scaleDown": {
                "stabilizationWindowSeconds": 600,
                "policies": [{"type": "Pods", "value": 1, "periodSeconds": 300}],
            },
        },
    }
    return manifest(plan, "autoscaling/v2", "HorizontalPodAutoscaler", spec)


def _disruption_budget(plan: DeploymentPlan) -> Manifest:
    return manifest(plan, "policy/v1", "PodDisruptionBudget", {"maxUnavailable": 1, "selector": selector(plan)})

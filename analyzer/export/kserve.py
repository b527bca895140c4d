"""An InferenceService, with a runtime of its own, since the one that KServe installs pins an old Triton."""

from collections.abc import Iterator

from analyzer.export import kubernetes
from analyzer.export.kubernetes import Manifest
from analyzer.export.plan import METRICS_PORT, DeploymentPlan, Volume
from analyzer.export.text import as_comment, as_yaml, without_variables
from repotool.cloud.urls import CloudUrl

_MOUNT = "/mnt/models"
_HTTP_PORT, _GRPC_PORT = 8080, 9000
_FORMAT = {"name": "triton", "version": "2"}


def kserve(plan: DeploymentPlan) -> str:
    return as_comment(_advice(plan)) + as_yaml(_runtime(plan), _inference_service(plan))


def _advice(plan: DeploymentPlan) -> Iterator[str]:
    yield "In place of the Kubernetes manifests, not beside them. KServe routes one port, here HTTP."
    if plan.only:
        yield kubernetes.OPEN_CONTROL_ADVICE
    if isinstance(plan.storage, CloudUrl):
        endpoint = (
            f", and the endpoint {plan.storage.host}," if plan.storage.scheme == "s3" and plan.storage.host else ""
        )
        yield f"Give the store's credentials{endpoint} to the predictor's service account, as KServe describes."
    if plan.size.gpus:
        yield (
            "There are no tolerations and no affinity, which Knative refuses by default. If your GPU nodes need them, "
            "enable kubernetes.podspec-tolerations and kubernetes.podspec-affinity in its config-features, and copy "
            "them from the Deployment to the predictor."
        )


def _runtime(plan: DeploymentPlan) -> Manifest:
    command = [*plan.command(_MOUNT), f"--http-port={_HTTP_PORT}", f"--grpc-port={_GRPC_PORT}"]
    container = {
        "name": "kserve-container",
        "image": plan.image,
        # KServe runs a container's fields through Go's templates.
        "args": [without_variables(word).replace("{{", "{{`{{`}}") for word in command],
        "ports": [{"containerPort": _HTTP_PORT, "protocol": "TCP"}],
        **kubernetes.probes(plan, _HTTP_PORT),
        "volumeMounts": [kubernetes.SHARED_MEMORY_MOUNT] if plan.uses_shared_memory else None,
    }
    spec = {
        "annotations": {"prometheus.kserve.io/port": str(METRICS_PORT), "prometheus.kserve.io/path": "/metrics"},
        "supportedModelFormats": [{**_FORMAT, "autoSelect": False}],
        "protocolVersions": ["v2"],
        "containers": [container],
        "volumes": [kubernetes.SHARED_MEMORY_VOLUME] if plan.uses_shared_memory else None,
    }
    return kubernetes.manifest(plan, "serving.kserve.io/v1alpha1", "ServingRuntime", spec)


def _inference_service(plan: DeploymentPlan) -> Manifest:
    size = plan.size
    # A limit that is left out gets KServe's default, which may be less than the request.
    limits = {"cpu": f"{2 * size.cores:g}", "memory": f"{2 * size.memory_mib}Mi", kubernetes.GPU: size.gpus or None}
    predictor = {
        "minReplicas": size.replicas,
        "maxReplicas": size.max_replicas,
        "model": {
            "modelFormat": _FORMAT,
            "runtime": plan.name,
            "protocolVersion": "v2",
            "storageUri": _storage_uri(plan.storage),
            "resources": {"requests": kubernetes.requests(plan), "limits": limits},
        },
    }
    annotations = {
        "serving.kserve.io/enable-prometheus-scraping": "true",
        "serving.knative.dev/progress-deadline": f"{size.load_seconds + kubernetes.PULL_SECONDS}s",
    }
    if size.capacity_rps:  # As annotations, which a KServe without Knative ignores. It would refuse them as fields.
        target = f"{max(size.capacity_rps, 0.01):.2f}"
        annotations |= {"autoscaling.knative.dev/metric": "rps", "autoscaling.knative.dev/target": target}
    spec = {"predictor": predictor}
    return kubernetes.manifest(plan, "serving.kserve.io/v1beta1", "InferenceService", spec, annotations=annotations)


def _storage_uri(storage: Volume | CloudUrl) -> str:
    if isinstance(storage, Volume):
        return str(storage)
    if storage.scheme != "as":
        return (
            f"{storage.scheme}://{storage.key}/"  # Without the slash, KServe also downloads models-old beside models.
        )
    host = storage.host if "." in str(storage.host) else f"{storage.host}.blob.core.windows.net"
    return f"https://{host}/{storage.key}"

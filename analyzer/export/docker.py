"""One replica on one machine: a `docker run` line, and a Compose file."""

import csv
import io
import posixpath
import shlex
from typing import Any

from analyzer.export.plan import DRAIN_SECONDS, GRPC_PORT, HTTP_PORT, METRICS_PORT, SHARED_MEMORY_MIB, DeploymentPlan
from analyzer.export.text import as_comment, as_yaml, without_variables
from repotool.cloud.urls import CloudUrl

_PORTS = [f"127.0.0.1:{port}:{port}" for port in (HTTP_PORT, GRPC_PORT, METRICS_PORT)]
_STOP_SECONDS = DRAIN_SECONDS + 5
_CREDENTIALS = {
    "s3": ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION"],
    "as": ["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY"],
    "gs": [],
}


def docker_run(plan: DeploymentPlan) -> str:
    options = [["docker", "run", "--rm", f"--name={plan.name}", f"--stop-timeout={_STOP_SECONDS}"]]
    if plan.size.gpus:
        options.append([f"--gpus={plan.size.gpus}"])
    if plan.uses_shared_memory:
        options.append([f"--shm-size={SHARED_MEMORY_MIB}m"])
    options.append([word for port in _PORTS for word in ("-p", port)])
    options += [["--env", name] for name in _variables(plan)]
    options += [["--mount", _mount_option(*bind)] for bind in _binds(plan)]
    lines = map(shlex.join, [*options, [plan.image], _command(plan)])
    return _advice(plan) + " \\\n  ".join(lines) + "\n"


def compose(plan: DeploymentPlan) -> str:
    gpus = {"driver": "nvidia", "count": plan.size.gpus, "capabilities": ["gpu"]}
    volumes = [
        {"type": "bind", "source": without_variables(source), "target": without_variables(target), "read_only": True}
        for source, target in _binds(plan)
    ]
    service: dict[str, Any] = {
        "image": plan.image,
        "command": list(map(without_variables, _command(plan))),
        "ports": _PORTS,
        "environment": _variables(plan) or None,
        "volumes": volumes or None,
        "shm_size": f"{SHARED_MEMORY_MIB}m" if plan.uses_shared_memory else None,
        "deploy": {"resources": {"reservations": {"devices": [gpus]}}} if plan.size.gpus else None,
        "healthcheck": {
            "test": ["CMD", "curl", "--fail", "--silent", f"http://localhost:{HTTP_PORT}/v2/health/ready"],
            "interval": "10s",
            "timeout": "5s",
            "start_period": f"{plan.size.load_seconds}s",
        },
        "restart": "unless-stopped",
        "stop_grace_period": f"{_STOP_SECONDS}s",
    }
    return _advice(plan) + as_yaml({"name": plan.name, "services": {"triton": service}})


def _advice(plan: DeploymentPlan) -> str:
    advice = ["One replica. The ports are open on 127.0.0.1 alone, since Triton has no authentication."]
    if isinstance(plan.source, CloudUrl) and plan.source.scheme == "gs":
        advice.append("Outside Google's cloud, mount a key file and name it in GOOGLE_APPLICATION_CREDENTIALS.")
    return as_comment(advice)


def _command(plan: DeploymentPlan) -> list[str]:
    return plan.command(plan.source if isinstance(plan.source, CloudUrl) else None)


def _variables(plan: DeploymentPlan) -> list[str]:
    """Passed on by name, so that no secret is written down."""
    return _CREDENTIALS[plan.source.scheme] if isinstance(plan.source, CloudUrl) else []


def _binds(plan: DeploymentPlan) -> list[tuple[str, str]]:
    outside = [(path, path) for path in plan.outside_paths if posixpath.exists(path)]  # Else the image may hold it.
    if isinstance(plan.source, CloudUrl):
        return outside
    own = [(posixpath.normpath(posixpath.join(plan.source, folder)), target) for folder, target in plan.mounts()]
    return own + outside


def _mount_option(source: str, target: str) -> str:
    """Docker reads it as a line of CSV. Its other form, -v, can't take a path that has a colon."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    return line.getvalue()
